"""`transpose(f(a, b)) = f(transpose(a), transpose(b))` for any elementwise `f`.

So a patch of such nodes can work in whichever order of axes needs the fewest Transposes round it.
"""

from collections import Counter
from typing import TypeAlias

import numpy as np

from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.operators import COMPARISONS, POINTWISE
from dbb_onnx.graph.ordering import producers_first
from dbb_onnx.linear.fused import fused_nodes
from dbb_onnx.passes.base import Pass

ELEMENTWISE = (
    POINTWISE
    | COMPARISONS
    | {"Sum", "Neg", "Sqrt", "Log", "Reciprocal", "Sin", "Cos", "Floor", "Ceil", "Sign", "Not", "And", "Or", "Where"}
)
Perm: TypeAlias = tuple[int, ...]


def _seen(graph: Graph) -> set[Node]:
    return set()


def cancel(turn: Node, graph: Graph) -> Rewrite | None:
    for node in (turn.inputs[0].producer, *turn.outputs[0].readers):
        if node and node not in graph.memo(_seen) and _is_elementwise(node, graph):
            patch = _patch(node, graph)
            graph.memo(_seen).update(patch)
            if rewrite := _turned(patch, graph):
                return rewrite
    return None


def _is_elementwise(node: Node, graph: Graph) -> bool:
    if (
        (node.op not in ELEMENTWISE and node.op != "Concat")
        or node.obstacle
        or node.in_call
        or not node.outputs[0].is_data
    ):
        return False
    rank = len(node.outputs[0].fact.shape or ())
    # Runtimes fuse a MatMul with its bias, and the steps of a LayerNorm, only as they are.
    makers = {tensor.producer.op for tensor in node.inputs if tensor.producer}
    if (node.op == "Add" and "MatMul" in makers) or ("Sqrt" in makers and node in graph.memo(fused_nodes)):
        return False
    return rank > 1 and all(t.fact.constant or not t.name or len(t.fact.shape or ()) == rank for t in node.inputs)


def _patch(start: Node, graph: Graph) -> list[Node]:
    """The elementwise nodes that are connected to this one, producers first."""
    found, pending = {start: None}, [start]
    while pending:
        node = pending.pop()
        for other in (*(tensor.producer for tensor in node.inputs), *node.outputs[0].readers):
            if other and other not in found and _is_elementwise(other, graph):
                found[other] = None
                pending.append(other)
    return producers_first(found)


def _perm(node: Node | None) -> Perm | None:
    is_turn = node and node.op == "Transpose" and not node.obstacle and not node.in_call
    return tuple(node.attributes.get("perm", ())) or None if node and is_turn else None


def _inverse(perm: Perm) -> Perm:
    return tuple(np.argsort(perm).tolist())


def _turned(patch: list[Node], graph: Graph) -> Rewrite | None:
    inside, made = set(patch), [node.outputs[0] for node in patch]
    given = [t for t in dict.fromkeys(t for node in patch for t in node.inputs) if t.name and t.producer not in inside]
    entries = {
        t: t.producer
        for t in given
        if t.producer and _perm(t.producer) and t.producer.inputs[0].producer not in inside and not t.fact.constant
    }
    exits = [reader for tensor in made for reader in dict.fromkeys(tensor.readers) if _perm(reader)]
    votes = Counter(
        [*(_inverse(_perm(node) or ()) for node in entries.values()), *(_perm(node) or () for node in exits)]
    )
    if not votes or votes.most_common(1)[0][1] < 2:
        return None
    perm = votes.most_common(1)[0][0]
    entries = {tensor: node for tensor, node in entries.items() if _perm(node) == _inverse(perm)}
    exits = [node for node in exits if _perm(node) == perm and inside.isdisjoint(node.outputs[0].readers)]

    build, names = Builder(graph, made[-1], [*entries.values(), *patch, *exits]), {"": ""}
    for tensor in given:
        if tensor in entries:
            names[tensor.name] = entries[tensor].inputs[0].name
        elif not tensor.fact.constant:
            names[tensor.name] = build.node("Transpose", tensor.name, perm=perm)
        elif tensor.fact.elements == 1 and len(tensor.fact.dims) < len(perm):
            names[tensor.name] = tensor.name
        else:
            full = tensor.value().reshape((1,) * (len(perm) - len(tensor.fact.dims)) + tensor.value().shape)
            names[tensor.name] = build.constant("turned", full.transpose(perm))
    for node in patch:
        moved = {"axis": perm.index(node.attributes["axis"] % len(perm))} if node.op == "Concat" else node.attributes
        names[node.outputs[0].name] = build.node(node.op, *(names[tensor.name] for tensor in node.inputs), **moved)
    results = {node.outputs[0]: names[node.inputs[0].name] for node in exits}
    inside.update(exits)
    for tensor in (tensor for tensor in made if tensor.protected or not inside.issuperset(tensor.readers)):
        results[tensor] = build.node("Transpose", names[tensor.name], perm=_inverse(perm))
    return build.finish(results, channel_axis=None) if results else None


PASS = Pass(
    "cancel-transposes",
    "Cancel Transposes across elementwise operators",
    rewriters={"Transpose": cancel},
    tidies=True,
    beyond_blocks=True,
)
