"""Compare two whole models on the same inputs. `docs/verification.md` states the rule."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter

import numpy as np
from onnx import ModelProto, TensorProto

from dbb_onnx import runtime
from dbb_onnx.checks import cuts
from dbb_onnx.checks.baseline import Baseline, check_size
from dbb_onnx.checks.compare import Verdict, arrays_in, compare, worst
from dbb_onnx.checks.control import SLACK, STEPS, TELLING, Control
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.harness import Outcome, Runner, Subject, Values
from dbb_onnx.checks.rounding import as_on_a_gpu
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.checks.stretches import Stretches
from dbb_onnx.checks.trials import Sample, one_of_each_size
from dbb_onnx.errors import Refusal
from dbb_onnx.report.record import Comparison, Mismatch

STAGE_SHARE = 1 / 4  # of the float32 tolerance: many stages must not each use all of it
Verdicts = dict[str, Verdict]


def compare_models(
    first: Subject,
    second: Subject,
    settings: Settings,
    feeds: Feeds,
    handed: Sequence[str] | None = None,
    early: Baseline | None = None,
) -> list[Comparison]:
    """With `handed`, the second model is a part of the first, which computes these inputs for it."""
    feeds.aim_at_differences(second.model, second.storage, first.storage)
    comparisons = [Comparison(provider) for provider in settings.providers]
    for comparison, provider in zip(comparisons, settings.providers, strict=True):
        comparison.mismatches += _interface_mismatches(first.model, second.model, provider) if handed is None else ()
        if comparison.mismatches:
            continue
        try:
            check_size(second.model, second.counts.largest_tensor)
            is_ready = early and early.fits(second, provider)
            with early if early and is_ready else Baseline(first, feeds, settings, provider, second) as baseline:
                comparison.notes, comparison.gaps = baseline.notes, baseline.gaps
                _Comparer(baseline, second, settings, comparison).compare(handed or ())
        except (Refusal, MemoryError) as error:
            reason = str(error) or "there is not enough memory"
            comparison.not_compared = {value.name: reason for value in second.model.graph.output}
    return comparisons


def _interface_mismatches(first: ModelProto, second: ModelProto, provider: str) -> Iterator[Mismatch]:
    for kind, ours, theirs in (
        ("input", required_inputs(first), required_inputs(second)),
        ("output", first.graph.output, second.graph.output),
    ):
        for name in sorted({value.name for value in ours} ^ {value.name for value in theirs}):
            yield Mismatch(name, provider, inf, f"is an {kind} of only one of the models")


class _Comparer:
    """One comparison on one provider. Only one of the models is loaded at a time."""

    def __init__(self, baseline: Baseline, second: Subject, settings: Settings, comparison: Comparison) -> None:
        self.harness, self.first, self.second = baseline, baseline.first, second
        self.settings, self.comparison = settings, comparison
        # The model under test has no say in these.
        types, as_run = self.first.counts.output_types, {TensorProto.FLOAT} if baseline.widened else set()
        self.tolerances = {name: settings.tolerance(own | as_run) for name, own in types.items()}

    def compare(self, handed: Sequence[str]) -> None:
        values_matter = not _has_same_arithmetic(self.first, self.second)
        samples = self.harness.samples() if values_matter else one_of_each_size(self.harness.samples())
        for sample in samples:
            sample.feed.update({name: sample.expected.pop(name) for name in handed})
        found = self._run(self.second, [sample.feed for sample in samples])
        if self._rounds_less_than_a_gpu() and not any(isinstance(each, runtime.RunError) for each in found):
            samples, found = self._with_gpu_rounding(samples, found)
        for op in sorted(self.harness.on_cpu - self.harness.own_on_cpu):
            detail = "runs on the CPU, where the original has no such operator"
            self.comparison.mismatches.append(Mismatch(op, self.comparison.provider, inf, detail))
        if late := [each for each in found if isinstance(each, runtime.TimeLimit)]:
            if len(late) == len(found):
                raise Refusal(f"{late[0]}; smaller --inputs or more --verify-seconds may help")
            self.harness.miss(f"{len(late)} of {len(found)} samples, on which the second model passed the time limit")
        pairs = [pair for pair in zip(samples, found, strict=True) if pair[1] not in late]
        verdicts = [self._judge(sample.expected, outcome) for sample, outcome in pairs]
        if doubted := [at for at, each in enumerate(verdicts) if _differs(each) and isinstance(pairs[at][1], dict)]:
            verdicts = self._excused([sample for sample, _ in pairs], verdicts, doubted)
        for name in samples[0].expected:
            verdict = worst([each[name] for each in verdicts])
            has_agreed = verdict.is_evidence and not verdict.problem
            if self.harness.feeds.facts and values_matter and has_agreed and self._is_stuck(name, samples):
                verdict = self._behind_saturation(name, samples)
            self._record(name, verdict)

    def _rounds_less_than_a_gpu(self) -> bool:
        is_half = TensorProto.FLOAT16 in self.second.counts.types - self.first.counts.types
        return is_half and self.comparison.provider == "cpu"

    def _with_gpu_rounding(self, samples: list[Sample], found: list[Outcome]) -> tuple[list[Sample], list[Outcome]]:
        """Each sample once more. From now on, the second model is the one that rounds so."""
        rounding = self.second._replace(model=as_on_a_gpu(self.second.model, self.second.storage))
        again = self._run(rounding, [sample.feed for sample in samples])
        if errors := [each for each in again if type(each) is runtime.RunError]:
            self.harness.miss(f"the rounding of a GPU, as the model does not run with it: {errors[0]}")
            return samples, found
        self.second = rounding
        self.harness.note("float16 was also rounded after every node, as on a GPU")
        return samples * 2, found + again

    def _run(self, subject: Subject, feeds: Sequence[Feed], model: ModelProto | None = None) -> list[Outcome]:
        with Runner(self.harness, model or subject.model, subject.storage, subject.tf32) as runner:
            return runner.outcomes(feeds)

    def _judge(self, expected: Values, found: Outcome, tolerance: Tolerance | None = None) -> Verdicts:
        if isinstance(found, runtime.RunError):
            return dict.fromkeys(expected, Verdict(inf, f"cannot be computed: {found}"))
        return {
            name: compare(value, found[name], tolerance or self.tolerances[name]) for name, value in expected.items()
        }

    def _record(self, name: str, verdict: Verdict) -> None:
        comparison = self.comparison
        comparison.error = max(comparison.error, verdict.error)
        comparison.tolerance = max(comparison.tolerance, self.tolerances[name].rtol)
        if not verdict.is_evidence:
            why = verdict.problem or "it has no finite value on these inputs"
            comparison.not_compared[name] = f"{why}; give real ones with --inputs"
        elif verdict.problem:
            comparison.mismatches.append(Mismatch(name, comparison.provider, verdict.error, verdict.detail))
        else:
            comparison.compared.append(name)

    def _coarser_type(self) -> int | None:
        """In which the second model computes some output, and the first does not. TF32 rounds as float16 does."""
        ours, theirs = self.first.counts.output_types, self.second.counts.output_types
        new = {dtype for name in theirs for dtype in theirs[name] - ours[name]}
        return max(new | ({TensorProto.FLOAT16} if self.second.tf32 else set()), key=STEPS.__getitem__, default=None)

    def _excused(self, samples: list[Sample], verdicts: list[Verdicts], doubted: list[int]) -> list[Verdicts]:
        """The same verdicts, unless rounding explains every difference."""
        with Control(self.harness, self.first, self.second, self._coarser_type()) as control:
            allowed = {}
            for at in reversed(doubted):  # later samples are mostly smaller
                if (move := control.movement(samples[at].feed, samples[at].expected, verdicts[at])) is None:
                    return [each if index not in allowed else _pardoned(each) for index, each in enumerate(verdicts)]
                allowed[at] = SLACK * move
        telling = {at: wide for at, wide in allowed.items() if wide <= TELLING and self.settings.rtol is None}
        if not self._agree_in_stages([samples[at] for at in allowed if at not in telling]):
            return verdicts
        if telling:
            self.comparison.tolerance = max(telling.values())
            self.harness.note(f"the tolerance is {SLACK} times as far as rounding moves the original")
        return [_pardoned(each) if at in allowed else each for at, each in enumerate(verdicts)]

    def _agree_in_stages(self, samples: list[Sample]) -> bool:
        coarser = self._coarser_type()
        tolerance = max(*self.tolerances.values(), self.settings.tolerance([coarser or TensorProto.DOUBLE]))
        ways: dict[cuts.Way, Tolerance] = {cuts.before_abrupt_nodes: tolerance}
        if self.settings.rtol is None:
            is_plain = tolerance == self.settings.tolerance([TensorProto.FLOAT])
            ways[cuts.after_changed_nodes] = tolerance._replace(rtol=tolerance.rtol * (STAGE_SHARE if is_plain else 1))
        for way, tolerance in ways.items() if samples else ():
            with Stretches(self.harness, self.first, self.second, way, tolerance, coarser) as stretches:
                if all(map(stretches.agree, samples)):
                    self.harness.note(
                        "rounding moves the original about as far, so its outputs say nothing, and "
                        f"the models were compared in stages, cut {cuts.WORDS[way]}, to {stretches.widest:.1e}"
                    )
                    return True
        return not samples

    def _is_stuck(self, name: str, samples: list[Sample]) -> bool:
        """Whether an output that depends on the data was the same whatever the data."""
        if name in self.first.counts.fixed_outputs:
            return False
        values = [list(arrays_in(sample.expected[name])) for sample in samples]
        is_flat = len({value for each in values for array in each for value in array.flat[:1]}) < 2
        if is_flat and all((array == array.flat[0]).all() for each in values for array in each if array.size):
            return True
        return len(values) > 1 and all(
            len(each) == len(values[0]) and all(map(np.array_equal, each, values[0])) for each in values
        )

    def _behind_saturation(self, name: str, samples: list[Sample]) -> Verdict:
        """Such an output shows nothing, but what it is made from may."""
        stuck = Verdict(problem="it is constant on the generated inputs", is_evidence=False)
        if not (cut := cuts.behind_saturation(self.first.model, self.second.model, name)):
            return stuck
        feeds = [sample.feed for sample in samples]
        ours = self._run(self.first, feeds, cuts.exposing(self.first.model, [cut.first]))
        theirs = self._run(self.second, feeds, cuts.exposing(self.second.model, [cut.second]))
        pairs = [
            (a[cut.first], b[cut.second])
            for a, b in zip(ours, theirs, strict=True)
            if isinstance(a, dict) and isinstance(b, dict)
        ]
        if len({value for a, _ in pairs for value in (a.min(initial=0), a.max(initial=0), a.sum())} - {0}) < 2:
            return stuck
        self.harness.note(f"'{name}' is constant on the generated inputs, so '{cut.first}' was compared too")
        return worst([compare(a, b, self.tolerances[name]) for a, b in pairs])


def _has_same_arithmetic(first: Subject, second: Subject) -> bool:
    """Then only the shapes that they declare can differ."""
    parts = attrgetter("opset_import", "graph.node", "functions", "graph.initializer", "graph.sparse_initializer")
    return first.storage is second.storage and not second.tf32 and parts(first.model) == parts(second.model)


def _pardoned(verdicts: Verdicts) -> Verdicts:
    """Each keeps its true error. For integers, that is the share that differs."""
    return {
        name: Verdict(each.error if each.error < inf else each.mean) if each.problem else each
        for name, each in verdicts.items()
    }


def _differs(verdicts: Verdicts) -> bool:
    return any(verdict.problem for verdict in verdicts.values())
