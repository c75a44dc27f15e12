"""Choose what becomes float16, and say what stayed and why."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from time import perf_counter
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from dbb_onnx.checks.compare import worst
from dbb_onnx.checks.feeds import Feeds, Range
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.convert.float16.gauge import Gauge
from dbb_onnx.convert.float16.hazards import LARGEST, SMALLEST, Hazards
from dbb_onnx.convert.float16.ranking import fewest, ranked
from dbb_onnx.convert.float16.writing import Half, as_half, converted, may_store_as_half, stored_floats
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.graph import FILTER_OPS, Graph, Node
from dbb_onnx.graph.flat import all_nodes
from dbb_onnx.graph.operators import REARRANGING
from dbb_onnx.runtime import RunError

FEWEST_HALVINGS, MOST_HALVINGS, SEARCH_WORK = 8, 64, 80_000_000_000  # multiply-adds
RANKED_SAMPLES = 3
LAYER_COST, OTHER_COST = 1 / 4, 1 / 32  # of a node in float32, where an average weight costs one
TOO_LARGE, TOO_SMALL = "values that could overflow", "values too small for float16"
ASKED, LOSSY, UNSUPPORTED = "your request", "the accuracy of the result", "operators that are not converted"
log = logging.getLogger("dbb_onnx")


class Float16(NamedTuple):
    model: ModelProto
    sentences: list[str]
    wide: set[str]  # tensors that float16 cannot hold


def nodes_named(
    names: Collection[str], source: Graph, result: Graph, replacements: Mapping[str, Sequence[str]]
) -> set[str]:
    """These names of nodes and operators, with the nodes that rewrites have put in the place of such ones."""
    known = {word for graph in (source, result) for node in all_nodes(graph) for word in _words(node)}
    for name in (name for name in names if name not in known):
        hint = "".join(f"; did you mean '{match}'?" for match in get_close_matches(name, known, 1))
        raise InputError(f"The model has no node or operator named '{name}' to keep in float32{hint or '.'}")
    labels = [node.label for node in all_nodes(source) if not _words(node).isdisjoint(names)]
    return {*names, *labels, *(new for label in labels for new in replacements.get(label, ()))}


def _words(node: Node) -> set[str]:
    return {node.name, node.proto.op_type, *(tensor.name for tensor in node.outputs)} - {""}


def to_float16(graph: Graph, feeds: Feeds, settings: Settings, asked: Collection[str], share: float) -> Float16:
    """`graph` is of a flat model. Rounding may use up this `share` of the tolerance."""
    choice = _Choice(graph, set(asked))
    sentences = []
    if choice.rounded():
        log.info("Measuring for float16")
        with Gauge(graph, feeds, settings) as gauge:
            try:
                choice.avoid_extremes(gauge.peaks(choice.rounded() - choice.weights.keys()))
                sentences = choice.keep_accuracy(gauge, settings.tolerance([TensorProto.FLOAT16]), share)
            except (RunError, Refusal) as error:
                raise InputError(f"The model has to run to be measured for float16, but {error}.") from error
        if any(fact.dtype == TensorProto.FLOAT and name not in feeds.caches for name, fact in feeds.facts.items()):
            assumed = "normalized, as standard normal noise is" if Range.PIXELS in feeds.left_out else "as large as 255"
            sentences.append(f"Inputs were assumed to be {assumed}; give real ones with --inputs.")
    model = converted(graph, choice.halves(), choice.stored())
    return Float16(model, choice.sentences() + sentences, choice.out_of_range)


class _Choice:
    """A weight is rounded unless it is `wide`. So is a node, unless a rule keeps it or one of its tensors is wide."""

    def __init__(self, graph: Graph, asked: set[str]) -> None:
        hazards, self.weights = Hazards(graph), stored_floats(graph)
        nodes = [node for node in all_nodes(graph) if node.op != "Constant"]
        self.nodes = [node for node in nodes if any(t.fact.dtype == TensorProto.FLOAT for t in node.outputs)]
        self.kept = {node: hazard.value for node, hazard in hazards.nodes.items()}
        self.kept |= {node: ASKED for node in nodes if _words(node) & asked}
        self.possible = [half for node in self.nodes if node not in self.kept and (half := as_half(node))]
        self.out_of_range = hazards.exact | hazards.unsafe.keys()
        converts, exact = {half.node for half in self.possible}, hazards.exact | hazards.unfit
        for node in (node for node in nodes if node not in converts):
            is_whole = self.kept.get(node) == ASKED
            exact.update(t.name for t in node.operands if is_whole or not may_store_as_half(t, node))
        self.wide = dict.fromkeys(exact & self.weights.keys(), UNSUPPORTED)  # each with the reason

    def stored(self, wide: Collection[str] = ()) -> set[str]:
        return self.weights.keys() - {*self.wide, *wide}

    def halves(self, wide: Collection[str] = ()) -> list[Half]:
        """A weight that only another reader needs whole is cast for this one."""
        unfit = {name for name, reason in self.wide.items() if reason != UNSUPPORTED}.union(wide)
        return [half for half in self.possible if unfit.isdisjoint(half.names)]

    def rounded(self, wide: Collection[str] = ()) -> set[str]:
        return self.stored(wide).union(*(half.names for half in self.halves(wide))) - self.wide.keys()

    def avoid_extremes(self, peaks: dict[str, float]) -> None:
        self.wide |= {name: TOO_SMALL for name, peak in peaks.items() if 0 < peak < SMALLEST}
        self.wide |= {name: TOO_LARGE for name, peak in peaks.items() if not peak <= LARGEST}
        self.out_of_range |= self.wide.keys()

    def keep_accuracy(self, gauge: Gauge, whole: Tolerance, share: float) -> list[str]:
        """Keeps the tensors that do most harm for what they cost. Returns a sentence on what would convert them."""
        tolerance = Tolerance(share * whole.rtol, share * whole.atol)
        verdicts = gauge.verdicts(self.rounded(), tolerance)
        if not (verdict := worst(verdicts)).problem and share:
            return []
        samples = sorted(range(len(verdicts)), key=lambda at: -verdicts[at].error)[:RANKED_SAMPLES]
        self.wide |= dict.fromkeys(self._harmful(gauge, samples, tolerance) if share else self.rounded(), LOSSY)
        if not (share and 0 < verdict.passing.rtol < 1):
            return []
        rtol, error = 1.06 * verdict.passing.rtol / share, verdict.error  # so that it is still enough once rounded
        return [f"--rtol {rtol:.1e} would convert the rest, with an error of {error:.1e} of the output's range."]

    def _harmful(self, gauge: Gauge, samples: Sequence[int], tolerance: Tolerance) -> set[str]:
        copies, total = self._copies(), max(1, sum(self.weights.values()))
        weights = sorted(self.stored(), key=lambda name: (self.weights[name], name))
        layers = {name for half in self.halves() if half.node.op in FILTER_OPS for name in half.names}
        at_layers = {first for first, names in copies.items() if not layers.isdisjoint(names)}
        costs = {name: self.weights[name] / total + OTHER_COST / len(weights) for name in weights}
        costs |= {first: (LAYER_COST if first in at_layers else OTHER_COST) / len(copies) for first in copies}

        def with_copies(names: Iterable[str]) -> set[str]:
            return {each for name in names for each in copies.get(name, [name])}

        halvings = max(FEWEST_HALVINGS, min(MOST_HALVINGS, SEARCH_WORK // gauge.work))
        deadline = perf_counter() + gauge.seconds / 2
        groups = ranked(
            [weights, *([first for first in copies if (first in at_layers) is side] for side in (True, False))],
            lambda names: gauge.effect(with_copies(names), samples),
            lambda names: sum(costs[name] for name in names),
            (perf_counter() < deadline for _ in range(halvings)),
        )
        return with_copies(
            fewest(groups, lambda wide: not worst(gauge.verdicts(self.rounded(with_copies(wide)), tolerance)).problem)
        )

    def _copies(self) -> dict[str, list[str]]:
        """Each computed tensor, with those that only rearrange it: to round any one of them is to round them all."""
        firsts: dict[str, str] = {}
        copies = defaultdict[str, list[str]](list)
        for half in self.halves():
            names = [name for name in half.names if name not in self.weights]
            for name in (name for name in names if name not in firsts):
                firsts[name] = firsts.get(names[0], name) if half.node.op in REARRANGING else name
                copies[firsts[name]].append(name)
        return dict(copies)

    def sentences(self) -> list[str]:
        reasons = {node: self.kept.get(node, UNSUPPORTED) for node in self.nodes if not node.has_bodies}
        for half in self.possible:
            causes = [self.wide[name] for name in half.names if self.wide.get(name, UNSUPPORTED) != UNSUPPORTED]
            reasons[half.node] = next(iter(causes), "")
        share = sum(self.weights[name] for name in self.stored()) / max(1, sum(self.weights.values()))
        sentences = [f"Converted {share:.1%} of the weights to float16." if self.weights else "Converted to float16."]
        sentences = sentences if self.nodes else ["Found nothing in float32 to convert to float16."]
        for reason in filter(None, dict.fromkeys(reasons.values())):
            sentences.append(f"Kept in float32 for {reason}: {_listed(n for n in reasons if reasons[n] == reason)}.")
        return sentences


def _listed(found: Iterable[Node]) -> str:
    if len(nodes := list(found)) <= 3:
        return ", ".join(f"{node.kind} '{node.label}'" for node in nodes)
    counts = Counter(node.kind for node in nodes).most_common()
    words = [f"{number} {op}" for op, number in counts[:5]]
    if others := sum(number for _, number in counts[5:]):
        words.append(f"{others} more")
    return f"{', '.join(words)}, starting at '{nodes[0].label}'"
