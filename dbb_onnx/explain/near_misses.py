"""Why what is left of a graph was left. Worked out after a round that changed nothing."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, takewhile

from dbb_onnx.algebra import Form, Kind, Move, Term, cost
from dbb_onnx.algebra.form import BorderRefusal
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.branches import has_weights, unmerged_branches
from dbb_onnx.graph import FILTER_OPS, Graph, Node, Tensor
from dbb_onnx.linear.ledger import Option
from dbb_onnx.linear.planner import Planner
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.report.record import NearMiss

BORDER_REMEDY = "in the network, pad the input of the 1x1 instead, or use --with border-term"
DISPUTED = Refusal("ONNX and onnxruntime may give its result different sizes, so the sizes round it stay computed")
LONGEST_BRANCH = 8
Found = Iterator[tuple[Node | None, NearMiss]]


def near_misses(
    graph: Graph, planner: Planner | None, refusals: Mapping[Node, Refusal], added: Container[str]
) -> list[NearMiss]:
    """In the graph's order, one for a node at most. `added` names the nodes that rewrites made."""
    found: dict[Node | None, NearMiss] = {}
    misses = list(_told(graph, refusals))
    if planner:
        misses = [
            *_refused(planner),
            *misses,
            *_shared(planner),
            *_weighed(planner),
            *_not_linear(graph, planner, added),
        ]
    for node, miss in misses:
        found.setdefault(node, miss)
    if planner:
        found.update(unmerged_branches(graph, planner.linear, found).items())
    return [replace(found[node], node=node.label, op=node.kind) for node in graph.nodes if node in found]


def _miss(reason: str, remedy: str = "", detail: str = "") -> NearMiss:
    return NearMiss("", reason, remedy, detail)


def _told(graph: Graph, refusals: Mapping[Node, Refusal]) -> Found:
    obstacles = {node: node.obstacle or DISPUTED for node in graph.nodes if node.obstacle or node.is_disputed}
    return ((node, _miss(why.reason, why.remedy)) for node, why in {**refusals, **obstacles}.items() if why.reason)


def _what_if(
    planner: Planner, pinned: set[Tensor], unbias: Callable[[Form], Form] | None = None
) -> dict[Tensor, tuple[Option, list[Node]]]:
    linear = copy.copy(planner.linear)
    linear.pinned, linear.refusals = pinned, {}
    other = Planner(linear, planner.moves, unbias)
    return {tensor: (option, other.nodes(option)) for tensor, option in other.plan().items()}


def _is_by_a_filter(node: Node) -> bool:
    """By a layer that has weights to fold into, which the products in attention have not."""
    near = [
        node,
        *(tensor.producer for tensor in node.inputs),
        *(reader for tensor in node.outputs for reader in tensor.readers),
    ]
    near += [tensor.producer for other in near if other and other.op in AFFINE_OPS for tensor in other.inputs]
    near += [reader for tensor in node.inputs if tensor.is_data for reader in tensor.readers[:LONGEST_BRANCH]]
    return any(other and has_weights(other) for other in near)


def _is_routine(node: Node) -> bool:
    """The centring in a LayerNorm, and a Slice at computed positions: nobody expects these to merge."""
    if node.op == "Slice":
        return any(tensor.name and not tensor.fact.constant for tensor in node.inputs[1:])
    return node.op == "Sub" and any(tensor.producer and tensor.producer.op == "ReduceMean" for tensor in node.inputs)


def _refused(planner: Planner) -> Found:
    """A border gets its remedy only where mending it would merge something."""
    refusals = planner.linear.refusals
    borders = {node for node, why in refusals.items() if isinstance(why, BorderRefusal) and why.with_zeros}
    merges = _what_if(planner, planner.linear.pinned, lambda form: replace(form, biased=0)).values() if borders else ()
    mendable = borders & {node for option, nodes in merges if Move.COMPOSE in option.form.moves for node in nodes}
    for node, why in refusals.items():
        if why.reason and (why.remedy or (_is_by_a_filter(node) and not _is_routine(node))):
            yield node, _miss(why.reason, BORDER_REMEDY if node in mendable else why.remedy)


def _shared(planner: Planner) -> Found:
    """Tensors that would merge away, if only linear nodes read them."""
    linear = planner.linear.ops
    shared = {
        tensor for op in linear.values() for tensor in op.inputs if tensor in planner.linear.pinned and tensor in linear
    }
    merges = _what_if(planner, planner.linear.pinned - shared) if shared else {}
    for root, (_, nodes) in merges.items():
        for tensor in (tensor for node in nodes for tensor in node.outputs if tensor in shared and tensor is not root):
            other = next((reader for reader in tensor.readers if reader.outputs[0] not in linear), None)
            if tensor.protected or other is None:
                yield (
                    tensor.producer,
                    _miss("its result is an output, or is kept by name, and merging would remove that tensor"),
                )
            elif sum(each.is_data for each in linear[tensor].inputs) < 2:  # a residual sum is meant to be read twice
                yield (
                    tensor.producer,
                    _miss("another node needs its result, which merging would remove", detail=f"read by {other.op}"),
                )


def _weighed(planner: Planner) -> Found:
    """Merges that the algebra considered."""
    seen = set()
    for tensor, options in planner.options.items():
        for option in options:
            terms = option.form.terms
            if len(option.parts) == 1 and planner.linear.ops[tensor].is_filter and Move.COMPOSE in option.form.moves:
                apart = planner.ledger.recipes[tensor].price.cost + sum(map(cost.term, option.parts[0].form.terms))
                if (times := sum(map(cost.term, terms)) / apart) > 1:
                    yield tensor.producer, _dearer("it with the layer before it", times)
            for a, b in combinations(terms if len(option.parts) > 1 else (), 2):
                key = (a.source, a.filter[:3], b.filter[:3])
                if a.source == b.source and max(a.filter.kind, b.filter.kind) > Kind.SCALE and key not in seen:
                    seen.add(key)
                    yield tensor.producer, _apart(a, b)


def _dearer(what: str, times: float) -> NearMiss:
    return _miss(f"merging {what} would be exact, but slower", detail=f"about {times:.1f} times the work")


def _apart(a: Term, b: Term) -> NearMiss:
    """Why two branches on one tensor did not join."""
    if both := a.filter.plus(b.filter, a.source.lengths):
        times = cost.term(Term(a.source, both)) / (cost.term(a) + cost.term(b) + cost.joining(a, b))
        return _dearer("its branches", times)
    pairs = list(zip(a.filter.window, b.filter.window, strict=True))
    if any(p.stride != q.stride for p, q in pairs):
        return _miss("its branches have different strides, and one Conv has only one")
    if any(axis.mode.startswith("SAME") for pair in pairs for axis in pair):
        return _miss(
            "with SAME padding, how its branches line up depends on the input size",
            "export with explicit pads, or use --fix-shape",
        )
    return _miss("the kernels of its branches cannot be laid over one another as one kernel")


def _not_linear(graph: Graph, planner: Planner, added: Container[str]) -> Found:
    linear = planner.linear
    for node in graph.nodes:
        readers = [reader for tensor in node.outputs for reader in tensor.readers]
        if node in linear.fused and node.op in AFFINE_OPS and any(tensor.fact.constant for tensor in node.inputs):
            if any(reader.op in FILTER_OPS for reader in readers):
                yield (
                    node,
                    _miss("it is kept on purpose, as part of an activation or LayerNorm that runtimes fuse"),
                )
        elif node.op in AFFINE_OPS and (default := next((t for t in node.inputs if t.is_overridable), None)):
            refusal = default.not_constant()
            yield node, _miss(refusal.reason, refusal.remedy)
        elif node.op == "QuantizeLinear" and node.inputs[0] in linear.ops:
            yield node, _miss("it rounds the tensor, and nothing merges across rounding", "merge before you quantize")
        elif node.op == "Pad" and any(reader.op == "MaxPool" for reader in readers):
            yield node, _miss("the MaxPool after it can pick a padded value, which its own pads never allow")
    for tensor, options in planner.options.items():
        is_partly_merged = tensor.producer and tensor.producer.label in added
        for option in (option for option in options if len(option.parts) > 1):
            filtered = {term.source.tensor for term in option.form.terms if term.filter.kind > Kind.SCALE}
            for source in (source for source in option.sources if source not in linear.ops and source.producer):
                if (
                    source.producer
                    and source.producer not in linear.refusals
                    and not filtered.isdisjoint(_ancestors(source))
                    and (is_partly_merged or not _is_between_layers(source, filtered))
                ):
                    yield (
                        tensor.producer,
                        _miss(f"one of its branches passes through {source.producer.op}, which no Conv can absorb"),
                    )


def _is_between_layers(source: Tensor, filtered: Container[object]) -> bool:
    """As the activation in an ordinary residual block is."""
    before = takewhile(lambda tensor: tensor not in filtered, _ancestors(source))
    return source in filtered and any(tensor.producer and tensor.producer.op in FILTER_OPS for tensor in before)


def _ancestors(tensor: Tensor) -> list[Tensor]:
    chain = [tensor]
    while len(chain) <= LONGEST_BRANCH and (node := chain[-1].producer) and node.inputs:
        chain.append(node.inputs[0])
    return chain[1:]
