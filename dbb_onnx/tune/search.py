"""Time the alternatives on the target, and keep those that make the whole model faster."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod, sqrt
from time import perf_counter

from dbb_onnx.checks import timing
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.recorder import Recorder, chained
from dbb_onnx.graph import Graph
from dbb_onnx.graph.annotation import name_equal_sizes
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.pipeline.job import Job, Result
from dbb_onnx.report.record import Choice, Tuning
from dbb_onnx.runtime import RunError
from dbb_onnx.tune.channels import pad_channels
from dbb_onnx.tune.groups import widen_groups
from dbb_onnx.tune.height_one import HEIGHT_ONE
from dbb_onnx.tune.neighbours import NEIGHBOURS
from dbb_onnx.tune.one_pixel import ONE_PIXEL
from dbb_onnx.tune.options import TuneOptions
from dbb_onnx.tune.sections import Local
from dbb_onnx.tune.softmax import SOFTMAX
from dbb_onnx.tune.variants import where_it_pays
from dbb_onnx.tune.winograd import WINOGRAD

# Those that gain most where they apply come first, and each before any that it makes work for.
ALTERNATIVES: Sequence[Pass | Local] = (
    HEIGHT_ONE,
    NEIGHBOURS,
    WINOGRAD,
    *(for_block(block) for for_block in (widen_groups, pad_channels) for block in (16, 8)),  # AVX-512 and AVX2
    SOFTMAX,
    ONE_PIXEL,
)
LEAST_STEP = 1.01  # of one alternative
SECTION_SHARE = 0.6  # of the spare time, for the sections of one alternative
QUICK_WORK = 2e8  # multiply-adds, for each second of the budget
RACE_SHARE = 0.06  # of the budget, for one race of whole models
log = logging.getLogger("dbb_onnx")


class Search:
    """`best` is the default result with the choices of `tuning` applied. Nothing is verified here."""

    def __init__(self, job: Job, default: Result, tuning: Tuning, options: TuneOptions) -> None:
        self.job, self.default, self.tuning, seconds = job, default, tuning, options.seconds
        is_quick = default.report.after.multiply_adds < QUICK_WORK * seconds  # or a race may have just one turn
        self.stopwatch = timing.Stopwatch(options.provider, options.custom_ops, options.threads, plans_memory=is_quick)
        self._least_saving = 0 if is_quick else timing.NOISE / 2  # less would not show in a race
        self.seconds, self.deadline = seconds, perf_counter() + seconds
        self.best, self.winners = default, dict[str, Pass]()  # by the names of the choices
        self._view: Graph | None = None  # of the best model, kept until an alternative that loses has edited it
        self._trial_seconds = 0.0  # the least that it takes to judge another whole model

    def try_all(self) -> None:
        feeds, start = timing.generated(self._best_view(), self.job.given[0]), perf_counter()
        try:
            self._best_runner = self.stopwatch.runner(self.default.model, self.job.storage, feeds)
        except (RunError, Refusal) as error:
            self.tuning.notes.append(f"the model could not be timed: {error}")
            return
        self._feed = self.stopwatch.feed
        self._trial_seconds = perf_counter() - start + 2 * self.stopwatch.first_run_seconds
        for alternative in ALTERNATIVES:
            if (spare := self.deadline - perf_counter() - self._trial_seconds) < 0:
                self.tuning.notes.append("the time budget ran out before everything was tried")
                break
            if not isinstance(alternative, Local):
                self._try(alternative)
            elif chosen := where_it_pays(
                alternative, self._best_view(), self.stopwatch, spare * SECTION_SHARE, self._least_saving
            ):
                self._try(chosen)

        self.tuning.speedup = prod(choice.speedup for choice in self.tuning.choices)
        if self.winners and perf_counter() + 4 * self._trial_seconds < self.deadline:
            log.info("Tuning: timing the result")
            del self._best_runner  # new sessions, as the winner's may just have been lucky in where its memory lay
            again = self._speedup(self._runner(self.default), self._runner(self.best), races=2)
            self.tuning.speedup = sqrt(self.tuning.speedup * again) if again > 1 else again

    def _try(self, alternative: Pass) -> None:
        """Move on to the model with this alternative, if it beats the best so far."""
        graph, start = self._best_view(), perf_counter()
        if not (candidate := rewritten(self.best, alternative, lambda: graph, self.tuning.notes)):
            return
        log.info("Tuning: %s", alternative.name)
        self._view = None
        try:
            runner = self._runner(candidate)
        except RunError as error:
            self.tuning.notes.append(f"'{alternative.name}' does not run here: {error}")
            return
        self._trial_seconds = max(self._trial_seconds, perf_counter() - start + 2 * self.stopwatch.first_run_seconds)
        speedup = self._speedup(self._best_runner, runner)
        log.debug("Tuning: %s gives %.2fx", alternative.name, speedup)
        if speedup >= LEAST_STEP:
            self.best, self._best_runner, self._view = candidate, runner, graph
            self.winners[alternative.name] = alternative
            self.tuning.choices.append(Choice(alternative.name, speedup))

    def _best_view(self) -> Graph:
        self._view = self._view or self.job.view(self.best.model)
        return self._view

    def _runner(self, result: Result) -> Callable[[], None]:
        return self.stopwatch.runner(result.model, self.job.storage, [self._feed])

    def _speedup(self, old: Callable[[], None], new: Callable[[], None], races: int = 1) -> float:
        wanted = races * max(self.seconds * RACE_SHARE, self._trial_seconds)
        return timing.speedups([old, new], min(wanted, (self.deadline - perf_counter()) / 2))[0]


def rewritten(
    old: Result, alternative: Pass, read: Callable[[], Graph], notes: list[str], check: RegionCheck | None = None
) -> Result | None:
    """None if nothing changes. What tuning rewrites is in the report's replacements, and not among its changes."""
    recorder = Recorder([alternative])
    graph, own = Driver((), check, recorder, lowerings=[alternative]).run(read), recorder.report
    misses = [miss for miss in own.near_misses[:1] if miss not in old.report.near_misses]
    notes += [f"{alternative.name} left '{miss.node}': {miss.reason}" for miss in misses]
    if not own.changes:
        return None
    name_equal_sizes(graph, (model := graph.to_model()).graph)
    replacements = chained(old.report.replacements | own.replacements)
    return Result(model, replace(old.report, after=own.after, replacements=replacements))
