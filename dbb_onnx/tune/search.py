"""Time the alternatives on the target, and keep those that make the whole model faster."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from dbb_onnx.checks.given import named
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.timing import Target, race
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.explain.census import multiply_adds
from dbb_onnx.explain.recorder import Recorder, chained
from dbb_onnx.graph.context import Context
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.pipeline.job import Job, Result
from dbb_onnx.report.record import Choice, Tuning, Verification
from dbb_onnx.report.wording import spelled_shapes
from dbb_onnx.runtime import RunError
from dbb_onnx.tune import winograd
from dbb_onnx.tune.channels import pad_channels
from dbb_onnx.tune.groups import widen_groups

LEAST_GAIN = 1.03  # of everything together
LEAST_STEP = 1.01  # of one alternative
LEAST_ALONE = 1.1  # of a run timed alone, where its weights stay in cache as they will not in the model
SURE_ALONE = 1.4  # below this, the whole model is timed without the run too
TF32_GROWTH = 2  # how many times the default output's error under TF32 a tuned model may have
BLOCKS = (8, 16)  # channels in a vector: AVX2 and AVX-512
FIXED_SHAPES = "dbb_onnx.fixed_input_shapes"
log = logging.getLogger("dbb_onnx")


class TuneOptions(NamedTuple):
    provider: str
    threads: int
    seconds: float

    @staticmethod
    def checked(tune: bool, providers: Sequence[str], threads: int, seconds: float) -> "TuneOptions | None":
        if tune and len(set(providers)) > 1:
            raise InputError("Tuning is for one provider; give just one.")
        if not tune and (threads, seconds) != (0, 60.0):
            raise InputError("Threads and a time budget are for tuning; add --tune or drop them.")
        return TuneOptions(providers[0] if providers else "cpu", threads, seconds) if tune else None


class Search:
    """Without `settings`, nothing is verified."""

    def __init__(self, job: Job, options: TuneOptions, settings: Settings | None) -> None:
        self.job, self.settings = job, settings
        self.target = Target(options.provider, options.threads, job.shapes, job.feed)
        # A region that fails is an alternative less, and no fault in the output.
        self.check = RegionCheck(settings, Verification()) if settings else None
        self.seconds, self.deadline = options.seconds, perf_counter() + options.seconds
        self.tuning = Tuning(self.target.provider, options.threads)
        self._slowest_race = 0.0

    def run(self, default: Result) -> Result:
        """`default` itself unless something is clearly faster and, where we verify, compares equal in full."""
        best = self._fastest(default)
        if self.check and (failure := Verification(faults=self.check.verification.faults).failure()):
            self.tuning.notes.append(f"an alternative was dropped. {failure.removesuffix('.')}")
        comparisons = self.job.compare(best, self.settings) if best is not default and self.settings else []
        if failure := Verification(comparisons).failure():
            self.tuning.notes.append(f"a faster model was dropped. {failure.removesuffix('.')}")
            best = default
        elif comparisons and (failure := self._failure_under_tf32(default, best)):
            self.tuning.notes.append(f"a faster model was dropped, as TF32 harms it. {failure.removesuffix('.')}")
            best = default
        if best is default:
            self.tuning = Tuning(self.target.provider, self.target.threads, notes=self.tuning.notes)
        elif best.report.verification:
            best.report.verification.comparisons = comparisons
        if best is not default and any(entry.key == FIXED_SHAPES for entry in best.model.metadata_props):
            self.tuning.fixed_shapes, best.report.assumed_shapes = best.report.assumed_shapes, {}
        best.report.tuning = self.tuning
        return best

    def _failure_under_tf32(self, default: Result, best: Result) -> str:
        """CUDA is timed and deployed with TF32, which rounds factors as float16 does. Winograd amplifies that."""
        job, settings = self.job, self.settings
        if not settings or self.target.provider != "cuda":
            return ""

        def compared(result: Result, rtol: float) -> Verification:
            return Verification(job.compare(result, replace(settings, rtol=rtol), tf32=True))

        types = default.report.before.types | default.report.after.types
        least, most = settings.tolerance(types).rtol, settings.tolerance({*types, TensorProto.FLOAT16}).rtol
        return compared(best, min(most, max(least, TF32_GROWTH * compared(default, most).error))).failure()

    def _fastest(self, default: Result) -> Result:
        try:
            baseline = self._runner(default.model)
        except (RunError, Refusal) as error:
            self.tuning.notes.append(f"the model could not be timed: {error}")
            return default
        self.best, self._best_runner = default, baseline
        self._try(self._winograd)
        self._try(partial(self._blocked, widen_groups))
        self._try(partial(self._blocked, pad_channels))
        if self.best is not default:
            log.info("Tuning: timing the result")
            # In new sessions: the winner's may just have been lucky in where its memory lay.
            del baseline, self._best_runner
            self.tuning.speedup = self._speedups(
                [self._runner(each.model) for each in (default, self.best)], self.seconds / 20
            )[0]
        return self.best if self.tuning.speedup >= LEAST_GAIN else default

    def _has_time(self) -> bool:
        """With room left for one race of whole models, and for the last."""
        has_time = perf_counter() + 2 * max(self._slowest_race, self.seconds / 20) < self.deadline
        if not has_time and not any("budget" in note for note in self.tuning.notes):
            self.tuning.notes.append("the time budget ran out before everything was tried")
        return has_time

    def _runner(self, model: ModelProto) -> Callable[[], None]:
        return self.target.runner(model, self.job.storage)

    @staticmethod
    def _speedups(runners: Sequence[Callable[[], None]], seconds: float) -> list[float]:
        """Of each over the first, turn by turn, which cancels drift."""
        times = race(runners, seconds, fewest_turns=5)
        speedups: list[float] = np.median(times[:, :1] / times[:, 1:], axis=0).tolist()
        return speedups

    def _try(self, alternatives: Callable[[], dict[str, Result]]) -> None:
        """Move on to the fastest of some alternatives, if it beats the best so far."""
        if not self._has_time():
            return
        candidates, start, runners = alternatives(), perf_counter(), {}
        for name, candidate in candidates.items():
            log.info("Tuning: %s", name)
            try:
                runners[name] = self._runner(candidate.model)
            except RunError as error:
                self.tuning.notes.append(f"'{name}' does not run here: {error}")
        if not runners:
            return
        speedup, name = max(
            zip(self._speedups([self._best_runner, *runners.values()], self.seconds / 30), runners, strict=True)
        )
        self._slowest_race = max(self._slowest_race, (perf_counter() - start) / len(runners))
        if speedup >= LEAST_STEP:
            self.best, self._best_runner = candidates[name], runners[name]
            self.tuning.choices.append(Choice(name, speedup))

    def _rewritten(self, model: ModelProto, alternative: Pass) -> Result | None:
        """What tuning rewrites is in the report's replacements, and not among its changes."""
        recorder, report = Recorder(), self.best.report
        graph = Driver([alternative], self.check, recorder).run(partial(self.job.view, model))
        self.tuning.notes += [
            f"{alternative.name} left '{miss.node}': {miss.reason}"
            for miss in recorder.report.near_misses[:1]
            if miss not in report.near_misses
        ]
        if not recorder.report.changes:
            return None
        replacements = chained(report.replacements | recorder.report.replacements)
        return Result(graph.to_model(), replace(report, after=recorder.report.after, replacements=replacements))

    def _blocked(self, for_block: Callable[[int], Pass]) -> dict[str, Result]:
        found = {each.name: self._rewritten(self.best.model, each) for each in map(for_block, BLOCKS)}
        return {name: result for name, result in found.items() if result}

    def _winograd(self) -> dict[str, Result]:
        model = _with_fixed_sizes(self.best.model, self.best.report.assumed_shapes)
        graph = self.job.view(model)
        alike = defaultdict(list)
        for run in winograd.runs(graph):
            alike[winograd.signature(run)].append(run)
        if alike and self.best.report.assumed_shapes.keys() - named(self.job.rewriting.input_shapes, model).keys():
            self.tuning.notes.append("Winograd was not tried, as it fixes sizes; give them with --input-shape")
            return {}
        winners = {}
        for key, (run, *_) in sorted(
            alike.items(), key=lambda item: -len(item[1]) * sum(map(multiply_adds, item[1][0]))
        ):
            if self._has_time() and (found := self._fastest_variant(graph, run))[0] >= LEAST_ALONE:
                winners[key] = found

        candidates = {}
        ranked = sorted(winners, key=winners.__getitem__)
        doubtful = min(2, sum(speedup < SURE_ALONE for speedup, _ in winners.values()))
        for chosen in (ranked[dropped:] for dropped in range(doubtful + 1) if not dropped or self._has_time()):
            variants = {key: winners[key][1] for key in chosen}
            if candidate := self._rewritten(model, _as_winograd(variants)):
                convs = self.best.report.after.convs - candidate.report.after.convs
                candidates[f"Winograd for {convs} Convs"] = candidate
        return candidates

    def _fastest_variant(self, graph: Graph, run: list[Node]) -> tuple[float, winograd.Variant]:
        log.info("Tuning: Winograd for %s", run[0].label)
        convs = [index for index, node in enumerate(run) if node.op == "Conv"]
        run = run[: convs[:4][-1] + 1]  # the rest are more of the same
        variants, alone = (
            winograd.variants(run),
            Excerpt.of(run, run[-1].outputs).standalone(graph.context.model.opset_import),
        )
        models = [alone]
        for variant in variants:
            read = partial(Graph, alone.graph, Context(alone, self.job.storage))
            models.append(Driver([_as_winograd({winograd.signature(run): variant})]).run(read).to_model())
        target = Target(self.target.provider, self.target.threads, {})
        speedups = self._speedups([target.runner(model, self.job.storage) for model in models], self.seconds / 200)
        return max(zip(speedups, variants, strict=True))


def _as_winograd(variants: dict[Hashable, winograd.Variant]) -> Pass:
    return winograd.as_pass(lambda run: variants.get(winograd.signature(run)))


def _with_fixed_sizes(model: ModelProto, shapes: dict[str, list[int]]) -> ModelProto:
    """The inputs declare these sizes, so that a runtime refuses any other and does not compute nonsense."""
    if not shapes:
        return model
    fixed = ModelProto()
    fixed.CopyFrom(model)
    for value in (value for value in fixed.graph.input if value.name in shapes):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name]))
    fixed.metadata_props.add(key=FIXED_SHAPES, value=" ".join(spelled_shapes(shapes)))
    return fixed
