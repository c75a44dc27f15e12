"""Why what is left of a graph was left. Worked out after a round that changed nothing."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, takewhile
from typing import NamedTuple

from dbb_onnx.algebra import Form, Kind, Move, Term, cost
from dbb_onnx.algebra.form import BorderRefusal
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.branches import has_weights, unmerged_branches, way_back
from dbb_onnx.graph import FILTER_OPS, Graph, Node, Tensor
from dbb_onnx.linear.planner import Planner
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.report.record import NearMiss

BORDER_REMEDY = "in the network, pad the input of the 1x1 instead, or use --with border-term"
DISPUTED = Refusal("ONNX and onnxruntime may give its result different sizes, so the sizes round it stay computed")
LONGEST_BRANCH = 8


class _Miss(NamedTuple):
    node: Node | None
    reason: str
    remedy: str = ""
    detail: str = ""


def near_misses(
    graph: Graph, planner: Planner | None, refusals: Mapping[Node, Refusal], added: Container[str]
) -> list[NearMiss]:
    """In the graph's order, one for a node at most. `added` names the nodes that rewrites made."""
    obstacles = {node: node.obstacle or DISPUTED for node in graph.nodes if node.obstacle or node.is_disputed}
    misses = [_Miss(node, why.reason, why.remedy) for node, why in {**refusals, **obstacles}.items() if why.reason]
    if planner:
        misses = [*_refused(planner), *misses, *_shared(planner), *_weighed(planner)]
        misses += [*_kept(graph, planner), *_not_linear(planner, added)]
        unexplained = unmerged_branches(graph, planner.linear, {miss.node for miss in misses})
        misses += [_Miss(node, reason) for node, reason in unexplained.items()]
    first = {miss.node: miss for miss in reversed(misses)}
    found = ((node, first[node]) for node in graph.nodes if node in first)
    return [NearMiss(node.label, miss.reason, miss.remedy, miss.detail, node.kind) for node, miss in found]


def _what_if(
    planner: Planner, pinned: set[Tensor], unbias: Callable[[Form], Form] | None = None
) -> dict[Tensor, tuple[Form, list[Node]]]:
    linear = copy.copy(planner.linear)
    linear.pinned, linear.refusals = pinned, {}
    other = Planner(linear, planner.moves, planner, unbias)
    return {tensor: (option.form, other.nodes(option)) for tensor, option in other.plan().items()}


def _readers(node: Node) -> list[Node]:
    return [reader for tensor in node.outputs for reader in tensor.readers]


def _is_by_a_filter(node: Node) -> bool:
    """By a layer that has weights to fold into, which the products in attention have not."""
    near = [node, *(tensor.producer for tensor in node.inputs), *_readers(node)]
    near += [tensor.producer for other in near if other and other.op in AFFINE_OPS for tensor in other.inputs]
    near += [reader for tensor in node.inputs if tensor.is_data for reader in tensor.readers[:LONGEST_BRANCH]]
    return any(other and has_weights(other) for other in near)


def _is_routine(node: Node) -> bool:
    """The centring in a LayerNorm, and a Slice at computed positions: nobody expects these to merge."""
    if node.op == "Slice":
        return any(tensor.name and not tensor.fact.constant for tensor in node.inputs[1:])
    return node.op == "Sub" and any(tensor.producer and tensor.producer.op == "ReduceMean" for tensor in node.inputs)


def _refused(planner: Planner) -> Iterator[_Miss]:
    """A border gets its remedy only where mending it would merge something."""
    refusals = planner.linear.refusals
    borders = {node for node, why in refusals.items() if isinstance(why, BorderRefusal) and why.with_zeros}
    merges = _what_if(planner, planner.linear.pinned, lambda form: replace(form, biased=0)) if borders else {}
    mendable = borders & {node for form, nodes in merges.values() if Move.COMPOSE in form.moves for node in nodes}
    for node, why in refusals.items():
        if why.reason and (why.remedy or (_is_by_a_filter(node) and not _is_routine(node))):
            yield _Miss(node, why.reason, BORDER_REMEDY if node in mendable else why.remedy)


def _shared(planner: Planner) -> Iterator[_Miss]:
    """Tensors that would merge away, if only linear nodes read them."""
    linear, pinned = planner.linear.ops, planner.linear.pinned
    shared = {tensor for op in linear.values() for tensor in op.inputs if tensor in pinned and tensor in linear}
    # A residual sum is meant to be read twice.
    shared = {tensor for tensor in shared if tensor.protected or sum(t.is_data for t in linear[tensor].inputs) < 2}
    merges = _what_if(planner, pinned - shared) if shared else {}
    for root, (_, nodes) in merges.items():
        for tensor in (tensor for node in nodes for tensor in node.outputs if tensor in shared and tensor is not root):
            node, other = tensor.producer, next((r for r in tensor.readers if r.outputs[0] not in linear), None)
            if tensor.protected or other is None:
                yield _Miss(node, "its result is an output, or is kept by name, and merging would remove that tensor")
            else:
                reason = "another node needs its result, which merging would remove"
                yield _Miss(node, reason, detail=f"read by {other.op}")


def _weighed(planner: Planner) -> Iterator[_Miss]:
    """Merges that the algebra considered."""
    seen = set()
    for tensor, options in planner.options.items():
        for option in options:
            terms = option.form.terms
            if len(option.parts) == 1 and planner.linear.ops[tensor].is_filter and Move.COMPOSE in option.form.moves:
                apart = planner.ledger.recipes[tensor].price.cost + sum(map(cost.term, option.parts[0].form.terms))
                if (times := sum(map(cost.term, terms)) / apart) > 1:
                    yield _dearer(tensor.producer, "it with the layer before it", times)
            for a, b in combinations(terms if len(option.parts) > 1 else (), 2):
                key = (a.source, a.filter[:3], b.filter[:3])
                if a.source == b.source and max(a.filter.kind, b.filter.kind) > Kind.SCALE and key not in seen:
                    seen.add(key)
                    yield _apart(tensor.producer, a, b)


def _dearer(node: Node | None, what: str, times: float) -> _Miss:
    return _Miss(node, f"merging {what} would be exact, but slower", detail=f"about {times:.1f} times the work")


def _apart(node: Node | None, a: Term, b: Term) -> _Miss:
    """Why two branches on one tensor did not join."""
    if both := a.filter.plus(b.filter, a.source.lengths):
        times = cost.term(Term(a.source, both)) / (cost.term(a) + cost.term(b) + cost.joining(a, b))
        return _dearer(node, "its branches", times)
    pairs = list(zip(a.filter.window, b.filter.window, strict=True))
    if any(p.stride != q.stride for p, q in pairs):
        return _Miss(node, "its branches have different strides, and one Conv has only one")
    if any(axis.mode.startswith("SAME") for pair in pairs for axis in pair):
        remedy = "export with explicit pads, or use --fix-shape"
        return _Miss(node, "with SAME padding, how its branches line up depends on the input size", remedy)
    return _Miss(node, "the kernels of its branches cannot be laid over one another as one kernel")


def _kept(graph: Graph, planner: Planner) -> Iterator[_Miss]:
    """Single nodes that a user might expect to fold."""
    linear = planner.linear
    for node in graph.nodes:
        if node in linear.fused and node.op in AFFINE_OPS and any(tensor.fact.constant for tensor in node.inputs):
            if any(reader.op in FILTER_OPS for reader in _readers(node)):
                yield _Miss(node, "it is kept on purpose, as part of an activation or LayerNorm that runtimes fuse")
        elif node.op in AFFINE_OPS and (default := next((t for t in node.inputs if t.is_overridable), None)):
            refusal = default.not_constant()
            yield _Miss(node, refusal.reason, refusal.remedy)
        elif node.op == "QuantizeLinear" and node.inputs[0] in linear.ops:
            yield _Miss(node, "it rounds the tensor, and nothing merges across rounding", "merge before you quantize")
        elif node.op == "Pad" and any(reader.op == "MaxPool" for reader in _readers(node)):
            yield _Miss(node, "the MaxPool after it can pick a padded value, which its own pads never allow")


def _not_linear(planner: Planner, added: Container[str]) -> Iterator[_Miss]:
    """Sums with a branch that starts where a filtered one does, and passes through something that is not linear."""
    for tensor, options in planner.options.items():
        is_partly_merged = tensor.producer and tensor.producer.label in added
        for option in (option for option in options if len(option.parts) > 1):
            filtered = {term.source.tensor for term in option.form.terms if term.filter.kind > Kind.SCALE}
            for source in option.sources:
                if not (node := source.producer) or source in planner.linear.ops or node in planner.linear.refusals:
                    continue
                way = way_back(source, LONGEST_BRANCH)
                if not filtered.isdisjoint(way) and (is_partly_merged or not _is_between_layers(source, way, filtered)):
                    reason = f"one of its branches passes through {node.op}, which no Conv can absorb"
                    yield _Miss(tensor.producer, reason)


def _is_between_layers(source: Tensor, way: list[Tensor], filtered: Container[object]) -> bool:
    """As the activation in an ordinary residual block is."""
    before = takewhile(lambda tensor: tensor not in filtered, way)
    return source in filtered and any(tensor.producer and tensor.producer.op in FILTER_OPS for tensor in before)
