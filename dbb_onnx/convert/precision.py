"""Choose the nodes that can work in float16, by running the float32 model on the verification's inputs."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from time import perf_counter

import numpy as np
from onnx import ModelProto, TensorProto, helper

from dbb_onnx.checks import cuts
from dbb_onnx.checks.compare import compare
from dbb_onnx.checks.feeds import Feeds, Range
from dbb_onnx.checks.harness import Harness, Outcome, Runner
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.trials import Trials
from dbb_onnx.convert.float16 import Half, as_half, computes_floats, converted
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.explain.census import count
from dbb_onnx.graph import Graph, Node
from dbb_onnx.runtime import RunError

LARGEST = 65504 / 2  # leaves room for inputs that were not tried
SMALLEST = 2.0**-14  # below it, float16 loses digits
SHARE = 1 / 2  # of the tolerance, since other inputs and providers round differently
DRIVEN = 4  # times the values inside the model that unit noise gives
MOST_TRIES = 32
TOO_LARGE, TOO_SMALL = "values that could overflow", "values too small for float16"
LOSSY, UNSUPPORTED = "the accuracy of the result", "operators, subgraphs or functions that are not converted"
log = logging.getLogger("dbb_onnx")


def to_float16(graph: Graph, feeds: Feeds, settings: Settings) -> tuple[ModelProto, list[str], set[Range]]:
    """The model, sentences on what stayed float32, and the ranges of inputs that it was not made for."""
    nodes = list(filter(computes_floats, graph.nodes))
    possible = [half for node in nodes if (half := as_half(node, graph.context.opset))]
    kept, chosen, too_wide = dict.fromkeys(nodes, UNSUPPORTED), list[Half](), set[Range]()
    if possible:
        log.info("Measuring for float16")
        with Harness("cpu", settings.custom_ops, (), set(graph.tensors), settings.seconds) as harness:
            try:
                gauge = _Gauge(graph, feeds, settings, harness)
                peaks = gauge.peaks(possible)
            except (RunError, Refusal) as error:
                raise InputError(f"The model has to run to be measured for float16, but {error}.") from error
            kept |= {half.node: _risk([peaks[tensor.name] for tensor in half.tensors]) for half in possible}
            chosen, too_wide = gauge.harmless([half for half in possible if kept[half.node] == LOSSY]), gauge.too_wide
    for half in chosen:
        del kept[half.node]
    sentences = [f"Converted {len(chosen):,} of {len(nodes):,} float32 nodes to float16."]
    for reason in (TOO_LARGE, TOO_SMALL, LOSSY, UNSUPPORTED):
        if own := [node for node in kept if kept[node] == reason]:
            sentences.append(f"Kept in float32 for {reason}: {_listed(own)}.")
    if feeds.facts and 4 * sum(reason in (TOO_LARGE, LOSSY) for reason in kept.values()) > len(nodes):
        sentences.append("That was measured on generated inputs, up to 255; real ones with --inputs may allow more.")
    if too_wide:
        sentences.append(
            "Inputs far larger than the model is made for were used to find overflow, and not to judge accuracy."
        )
    return converted(graph, chosen), sentences, too_wide


def _risk(peaks: Sequence[float]) -> str:
    if not all(peak <= LARGEST for peak in peaks):
        return TOO_LARGE
    return TOO_SMALL if any(0 < peak < SMALLEST for peak in peaks) else LOSSY


def _listed(nodes: Sequence[Node]) -> str:
    if len(nodes) <= 3:
        return ", ".join(f"{node.kind} '{node.label}'" for node in nodes)
    counts = Counter(node.kind for node in nodes).most_common()
    words = [f"{number} {op}" for op, number in counts[:5]]
    if others := sum(number for _, number in counts[5:]):
        words.append(f"{others} more")
    return f"{', '.join(words)}, starting at '{nodes[0].label}'"


class _Gauge:
    def __init__(self, graph: Graph, feeds: Feeds, settings: Settings, harness: Harness) -> None:
        self.graph, self.settings, self.too_wide = graph, settings, set[Range]()
        self.harness, self.model, self.storage = harness, graph.context.model, graph.context.storage
        tolerance = settings.tolerance([TensorProto.FLOAT16])
        self.tolerance = tolerance._replace(rtol=SHARE * tolerance.rtol, atol=SHARE * tolerance.atol)
        with Runner(harness, self.model, self.storage) as runner:
            self.samples = Trials(feeds, runner, count(graph)).samples

    def _run(self, model: ModelProto) -> list[Outcome]:
        with Runner(self.harness, model, self.storage) as runner:
            return runner([sample.feed for sample in self.samples], self.settings.seconds)

    def peaks(self, halves: Sequence[Half]) -> dict[str, float]:
        """The largest magnitude in each tensor. The model reduces them itself, so that they need not all be kept."""
        tensors, fresh = dict.fromkeys(t for half in halves for t in half.tensors), self.graph.context.fresh_name
        peaks = {t.name: float(np.abs(t.value()).max(initial=0)) for t in tensors if t.fact.constant}
        probes = {tensor.name: fresh("peak") for tensor in tensors if tensor.name not in peaks}
        model = cuts.exposing(self.model, probes.values())
        nodes = list(model.graph.node)
        places = {name: index for index, node in enumerate(nodes) for name in node.output}
        placed = [(float(index), node) for index, node in enumerate(nodes)]
        for name, probe in probes.items():
            size, place = fresh("magnitude"), places.get(name, -1) + 0.5
            placed.append((place, helper.make_node("Abs", [name], [size])))
            placed.append((place, helper.make_node("ReduceMax", [size], [probe], keepdims=0)))
        del model.graph.node[:]
        model.graph.node.extend(node for _, node in sorted(placed, key=lambda pair: pair[0]))
        typical = []
        for outcome in self._run(model):
            if isinstance(outcome, RunError):
                raise outcome
            typical.append(np.median([outcome[probe] for probe in probes.values()] or [0]))
            for name, probe in probes.items():
                peaks[name] = float(np.maximum(peaks.get(name, 0), outcome[probe]))
        # Inputs far larger than a model was made for must not overflow it, but say nothing of its accuracy.
        pairs, limit = zip(self.samples, typical, strict=True), DRIVEN * max(typical[0], 1)
        self.too_wide = {sample.trial.values for sample, peak in pairs if peak > limit} - {Range.UNIT}
        self.samples = [sample for sample in self.samples if sample.trial.values not in self.too_wide]
        return peaks

    def harmless(self, halves: list[Half]) -> list[Half]:
        """All if they keep the result. Otherwise each half of them in turn, and so on while tries and time last."""
        chosen: list[Half] = []
        pending, deadline = deque([halves] if halves else []), perf_counter() + self.settings.seconds
        for _ in range(MOST_TRIES):
            if not pending or perf_counter() > deadline:
                break
            group = pending.popleft()
            if all(self._agrees(converted(self.graph, chosen + group, is_simulated)) for is_simulated in (True, False)):
                chosen += group
            elif middle := len(group) // 2:
                pending += [group[:middle], group[middle:]]
        return chosen

    def _agrees(self, model: ModelProto) -> bool:
        try:
            outcomes = self._run(model)
        except RunError:
            return False
        return all(
            isinstance(found, dict) and not compare(value, found[name], self.tolerance).problem
            for sample, found in zip(self.samples, outcomes, strict=True)
            for name, value in sample.expected.items()
        )
