"""Find inputs on which the original runs: the usual ones first, and then others that could take another path."""

from collections.abc import Iterable
from itertools import cycle, islice
from math import inf, isnan
from typing import NamedTuple

import numpy as np

from dbb_onnx import runtime
from dbb_onnx.checks.compare import arrays_in
from dbb_onnx.checks.feeds import Feeds, Range, Trial
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Runner, Values
from dbb_onnx.checks.input_sizes import Sizes, once
from dbb_onnx.errors import Refusal
from dbb_onnx.report.record import Counts
from dbb_onnx.report.wording import some

MOST_RETRIES = 24  # sizes tried for each variation
MOST_COUNTERS = 8
MOST_DRAWS, SPARE_WORK = 48, 300_000_000  # multiply-adds
BLOW_UP = 1e12  # times its usual outputs
RESERVE = 3  # runs of the usual length that each trial must leave time for: the other model's, and a second look


class Sample(NamedTuple):
    trial: Trial
    feed: Feed
    expected: Values


class Trials:
    def __init__(self, feeds: Feeds, original: Runner, counts: Counts) -> None:
        self.feeds, self.original, self.harness = feeds, original, original.harness
        self._fill_caches()
        self.samples = [usual := self._usual()]
        self.seconds = original.last_seconds
        self._usual_peak = peak = _peak(usual.expected)
        self._base = usual.trial  # that the others vary
        for given in range(1, len(feeds.given)):
            self._add_given(usual.trial._replace(given=given))
        if feeds.facts:
            if peak > BLOW_UP and self._try([usual.trial._replace(values=Range.QUIET)]):
                self._usual_peak = min(peak, _peak(self.samples[-1].expected))
                if BLOW_UP * max(self._usual_peak, 1) < peak < inf:  # it was made for smaller numbers
                    self._base = self.samples[-1].trial
            self._vary()
            self._repeat(counts)
            open_sized = (name for name, fact in feeds.facts.items() if 0 not in fact.dims)
            if empty := [name for name in open_sized if not any(sample.feed[name].size for sample in self.samples)]:
                self.harness.miss(f"{some(empty)}, as the original ran only with no elements there")

    def _fill_caches(self) -> None:
        """A decoder amplifies rounding far more with noise for its cache than with anything that it could have made."""
        feeds = self.feeds
        outputs = {name: uses.grows_into for name, uses in feeds.uses.items() if uses.grows_into}
        empty = feeds.sizes.emptied(dim for name in outputs for dim in feeds.facts[name].shape or ())
        if 0 in empty.values() and not feeds.caches:
            (found,) = self.original([feeds.make(Trial(empty))], self.harness.seconds_left / 4)
            made = {name: found[output] for name, output in outputs.items()} if isinstance(found, dict) else {}
            feeds.caches = {name: array for name, array in made.items() if array.dtype.kind == "f" and array.any()}

    def _usual(self) -> Sample:
        """Past the time limit, smaller inputs are tried."""
        sizes, problem = self.feeds.sizes, None
        searches = (
            Trial(each, setting=setting) for setting in range(len(self.feeds.settings)) for each in sizes.search()
        )
        for trial in searches:
            while True:
                smaller = sizes.smaller(trial.sizes)
                feed = self.feeds.make(trial)
                (outcome,) = self.original([feed], self.harness.seconds_left / (2 if smaller == trial.sizes else 4))
                if isinstance(outcome, dict):
                    return Sample(trial, feed, outcome)
                if not isinstance(outcome, runtime.TimeLimit):
                    break
                if smaller == trial.sizes:
                    raise Refusal(f"{outcome}; smaller --inputs or more --verify-seconds may help")
                self.harness.note("smaller inputs were used, to keep to the time limit")
                trial = trial._replace(sizes=smaller)
            problem = problem or outcome
        raise Refusal(f"the original does not run: {problem}; --input-shape, --inputs or --custom-ops may help")

    def _add_given(self, trial: Trial) -> None:
        feed = self.feeds.make(trial)
        (outcome,) = self.original([feed], self.harness.seconds_left / 2)
        if isinstance(outcome, dict):
            self.samples.append(Sample(trial, feed, outcome))
        else:
            self.harness.miss(f"sample {trial.given + 1}, on which the original does not run: {outcome}")

    def _vary(self) -> None:
        """Lengths and batch vary apart, so that a model that insists on one is still tried on the other."""
        usual, sizes = self._base, self.feeds.sizes
        others = [*islice((each for each in sizes.others(usual.sizes) if each != usual.sizes), MOST_RETRIES)]
        is_quiet = usual.values is Range.QUIET
        resized = self._add(usual if is_quiet else usual._replace(values=Range.PIXELS), others, "other sizes")
        smallest = min(usual.sizes, resized, key=lambda each: sum(each.values()))
        batched = [each for each in [sizes.batched(smallest)] if each != smallest]
        self._add(Trial(smallest, Range.IMPLIED, usual.setting), batched, "a larger batch")
        for setting in range(usual.setting + 1, len(self.feeds.settings)):
            self._try(
                Trial(each, usual.values, setting)
                for each in islice(once([usual.sizes, *sizes.search()]), MOST_RETRIES)
            )
        for name in self.feeds.counters[:MOST_COUNTERS]:
            self._try([usual._replace(sizes=smallest, large=name)])

    def _repeat(self, counts: Counts) -> None:
        """A small model has few outputs, and which of its units are awake changes from draw to draw."""
        work = 1 + counts.multiply_adds + counts.parameters * 8 + counts.nodes * (20_000 + counts.largest_tensor)
        trials = [sample.trial for sample in self.samples]
        usual_and_each = cycle([each for trial in trials for each in (trial, trials[0])])
        for draw in range(1, min(MOST_DRAWS, SPARE_WORK // work) + 1):
            if draw * self.seconds > 1:  # it has work that was not counted, such as a Loop's
                break
            self._try([next(usual_and_each)._replace(draw=draw)])

    def _add(self, trial: Trial, wanted: list[Sizes], what: str) -> Sizes:
        """The trial's values at the first of these sizes that works. If none does, each is tried without the other."""
        if self._try(trial._replace(sizes=sizes) for sizes in wanted):
            return self.samples[-1].trial.sizes
        with_usual_values = (trial._replace(sizes=sizes, values=self._base.values) for sizes in wanted)
        if not self._try([trial]) and self._try(with_usual_values):
            return self.samples[-1].trial.sizes
        if wanted and self._has_time():
            self.harness.note(f"the original did not run at {what}")
        return trial.sizes

    def _has_time(self) -> bool:
        if self.harness.seconds_left > (len(self.samples) + 1 + RESERVE) * self.seconds:
            return True
        self.harness.miss("other ranges and sizes, for which the time limit left no room")
        return False

    def _try(self, trials: Iterable[Trial]) -> bool:
        """Keep the first on which the original runs. One that blows it up is outside what it was made for."""
        for trial in trials:
            if not self._has_time():
                break
            try:
                feed = self.feeds.make(trial)
            except Refusal:
                continue
            (outcome,) = self.original([feed], min(self.harness.seconds_left / 4, 1 + 8 * self.seconds))
            if isinstance(outcome, dict) and _peak(outcome) <= BLOW_UP * max(self._usual_peak, 1):
                self.samples.append(Sample(trial, feed, outcome))
                return True
            if isinstance(outcome, runtime.TimeLimit) and not trial.large:
                self.harness.miss("a sample on which the original passed the time limit")
            if isinstance(outcome, dict | runtime.TimeLimit):
                break
        return False


def one_of_each_size(samples: list[Sample]) -> list[Sample]:
    """And of each setting. All of them, if the first gives no numbers to compare."""
    usual = samples[0].expected
    if _peak(usual) == inf or not all(array.size for array in arrays_in([*usual.values()])):
        return samples
    kinds = [(sample.trial.sizes, sample.trial.setting, sample.trial.given) for sample in samples]
    return [sample for at, sample in enumerate(samples) if kinds[at] not in kinds[:at]]


def _peak(values: Values) -> float:
    """The largest magnitude, where NaN counts as infinite."""
    reals = (array for array in arrays_in(list(values.values())) if array.dtype.kind == "f")
    peaks = (float(np.abs(array).max(initial=0)) for array in reals)
    return max((inf if isnan(peak) else peak for peak in peaks), default=0.0)
