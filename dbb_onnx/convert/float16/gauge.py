"""Measure a float32 model on the verification's inputs: how large its tensors get, and what rounding them does."""

from collections.abc import Collection, Iterable, Sequence
from math import inf

import numpy as np
from onnx import ModelProto

from dbb_onnx.checks import cuts
from dbb_onnx.checks.compare import Verdict, compare, worst
from dbb_onnx.checks.feeds import Feeds, Range, Trial
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Runner, Values, random_names
from dbb_onnx.checks.rounding import with_rounding
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.checks.trials import Trials
from dbb_onnx.convert.float16.probes import PEAK, with_probes
from dbb_onnx.explain.census import count
from dbb_onnx.graph import FILTER_OPS, REALS, Graph
from dbb_onnx.graph.flat import all_nodes
from dbb_onnx.runtime import RunError

DRIVEN = {Range.PIXELS: 16, Range.IMPLIED: 4}  # times what unit noise gives in the first layers
LOADING = 32  # multiply-adds that take as long as loading and rounding a weight
NORMALIZING = 8  # a first scale that shrinks the input this much shows that the model takes raw values


class Gauge(Harness):
    """For the view of a flat model. Raises `RunError` or `Refusal` if that does not run.

    It leaves the `feeds` narrowed to what the model seems made for.
    """

    room = 4  # it loads the model many times, and stages would copy the weights each time

    def __init__(self, graph: Graph, feeds: Feeds, settings: Settings) -> None:
        super().__init__("cpu", settings.custom_ops, (), random_names(graph.context.model), settings.seconds)
        self.graph, self.feeds, self.seconds = graph, feeds, settings.seconds
        self._counts = count(graph)
        self.work = 1 + self._counts.multiply_adds + LOADING * self._counts.parameters  # of one measurement
        self._model, self._storage = graph.context.model, graph.context.storage
        self._samples: list[Feed] = []
        self._expected: list[Values] = []

    def peaks(self, names: Collection[str]) -> dict[str, float]:
        """The largest magnitude in each tensor, on inputs of the ranges that the model seems made for."""
        with Runner(self, self._model, self._storage) as runner:
            trials = [sample.trial for sample in Trials(self.feeds, runner, self._counts).samples]
        with Runner(self, with_probes(self._model, names), self._storage) as runner:

            def measured(feeds: Sequence[Feed]) -> list[dict[str, float]]:
                outcomes = _checked(runner(feeds, self.seconds))
                return [{name: float(each[name + PEAK]) for name in names if name + PEAK in each} for each in outcomes]

            self._samples = list(map(self.feeds.make, trials))
            found = measured(self._samples)
            too_wide = self._too_wide(trials, found)
            self.feeds.left_out = {*self.feeds.left_out, *too_wide}
            for at in (at for at, trial in enumerate(trials) if trial.values in too_wide):
                self._samples[at] = self.feeds.make(trials[at])
                (found[at],) = measured([self._samples[at]])
        self._freeze_decisions()
        return {name: float(np.max([each[name] for each in found])) for name in found[0]}

    def _too_wide(self, trials: Sequence[Trial], peaks: Sequence[dict[str, float]]) -> set[Range]:
        """A model for raw values shrinks them, by a scale before its first layers or within their weights."""
        if any(np.max(uses.spread) >= NORMALIZING for uses in self.feeds.uses.values()):
            return set()
        names = _first_layers(self.graph)
        first = [max((each.get(name, 0) for name in names), default=0) for each in peaks]
        driven = zip(trials, first, strict=True)
        return {trial.values for trial, peak in driven if peak > DRIVEN.get(trial.values, inf) * max(first[0], 1)}

    def _freeze_decisions(self) -> None:
        """Any rounding can tip a tie. So what an ArgMax or the like reads is judged, and what it picks is given."""
        nodes = [node for node in self.graph.nodes if cuts.is_decision(node.proto)]
        read = {node: [t for t in node.inputs if t.is_data and t.fact.dtype in REALS] for node in nodes}
        picks = {t.name: t.fact.dtype for node in nodes if read[node] for t in node.outputs if t.fact.dtype and t.name}
        judged = cuts.exposing(self._model, [tensor.name for each in read.values() for tensor in each])
        outputs = {value.name for value in judged.graph.output} - picks.keys()
        outcomes = _checked(self._run(cuts.exposing(judged, picks), range(len(self._samples))))
        for feed, values in zip(self._samples, outcomes, strict=True):
            feed.update({name: values[name] for name in picks})
            self._expected.append({name: values[name] for name in sorted(outputs)})
        self._model = cuts.cut_open(judged, picks)

    def _run(self, model: ModelProto, samples: Iterable[int]) -> list[Values | RunError]:
        with Runner(self, model, self._storage) as runner:
            return runner([self._samples[at] for at in samples], self.seconds)

    def verdicts(self, rounded: Collection[str], tolerance: Tolerance, samples: Sequence[int] = ()) -> list[Verdict]:
        """With these tensors rounded, for these samples or for all."""
        samples = samples or range(len(self._samples))
        return [
            worst([compare(value, found[name], tolerance) for name, value in self._expected[at].items()])
            if isinstance(found, dict)
            else Verdict(inf, str(found))
            for at, found in zip(samples, self._run(with_rounding(self._model, rounded), samples), strict=True)
        ]

    def effect(self, rounded: Collection[str], samples: Sequence[int]) -> float:
        """The square of the mean error, in which the effects of several tensors roughly add up."""
        return sum(each.mean**2 for each in self.verdicts(rounded, Tolerance(0, 0), samples) if each.problem)


def _first_layers(graph: Graph) -> set[str]:
    """The results of the first Convs and products that the real inputs meet."""
    raw = {value.name for value in graph.proto.input if graph.tensors[value.name].fact.dtype in REALS}
    found = set[str]()
    for node in all_nodes(graph):
        if any(tensor.name in raw and tensor.is_data for tensor in node.operands):
            (found if node.op in FILTER_OPS else raw).update(tensor.name for tensor in node.outputs)
    return found


def _checked(outcomes: Sequence[Values | RunError]) -> list[Values]:
    for error in (each for each in outcomes if isinstance(each, RunError)):
        raise error
    return [each for each in outcomes if isinstance(each, dict)]
