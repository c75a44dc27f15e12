"""`transpose(f(a, b)) = f(transpose(a), transpose(b))` for any elementwise `f`.

So a patch of such nodes can work in whichever order of axes needs the fewest Transposes round it.
"""

from collections import Counter
from typing import TypeAlias

import numpy as np

from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Tensor, Way, match, walk
from dbb_onnx.graph.patches import Patch
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.writer import Writer

Perm: TypeAlias = tuple[int, ...]


def _seen(graph: Graph) -> set[Node]:
    return set()


def cancel(turn: Node, graph: Graph) -> Rewrite | None:
    for node in (turn.inputs[0].producer, *turn.outputs[0].readers):
        if node and node not in graph.memo(_seen) and _can_turn(node):
            patch = walk(node.outputs[0], Way.BOTH, _can_turn)
            graph.memo(_seen).update(patch.nodes)
            if rewrite := _turned(patch, graph):
                return rewrite
    return None


def _can_turn(node: Node) -> bool:
    if (node.op not in ELEMENTWISE and node.op != "Concat") or not (result := node.outputs[0]).is_data:
        return False
    rank = len(result.fact.shape or ())
    fits = rank > 1 and all(t.fact.constant or not t.name or len(t.fact.shape or ()) == rank for t in node.inputs)
    return fits and not match(node.context.target.fusions.unturned, result)


def _perm(node: Node | None) -> Perm:
    return tuple(node.attributes.get("perm", ())) if node and node.op == "Transpose" else ()


def _inverse(perm: Perm) -> Perm:
    return tuple(np.argsort(perm).tolist())


def _turned(patch: Patch, graph: Graph) -> Rewrite | None:
    makers = filter(None, (tensor.producer for tensor in patch.entries))
    before = [node for node in makers if _perm(node) and node.inputs[0].producer not in patch.links]
    after = [reader for node in patch.nodes for reader in dict.fromkeys(node.outputs[0].readers) if _perm(reader)]
    votes = Counter([*(_inverse(_perm(node)) for node in before), *map(_perm, after)]).most_common(1)
    if not votes or votes[0][1] < 2:
        return None
    perm = votes[0][0]
    before = [node for node in before if _perm(node) == _inverse(perm)]
    after = [node for node in after if _perm(node) == perm and patch.links.keys().isdisjoint(node.outputs[0].readers)]
    build = Builder(graph, patch.nodes[-1].outputs[0], [*before, *patch.nodes, *after])
    return (
        _Turner(build, patch.nodes, perm).write()
        if any(tensor.producer in patch.links for tensor in patch.exits)
        else None
    )


class _Turner(Writer[str]):
    def __init__(self, build: Builder, nodes: list[Node], perm: Perm) -> None:
        super().__init__(build, nodes)
        self.perm, self.replaced = perm, set(build.replaced)

    def enter(self, tensor: Tensor) -> str:
        if tensor.producer and tensor.producer in self.replaced:
            return tensor.producer.inputs[0].name
        if not tensor.name or (tensor.scalar is not None and len(tensor.fact.dims) < len(self.perm)):
            return tensor.name
        if not tensor.fact.constant:
            return self.build.node("Transpose", tensor.name, perm=self.perm)
        full = tensor.value().reshape((1,) * (len(self.perm) - len(tensor.fact.dims)) + tensor.value().shape)
        return self.build.constant("turned", full.transpose(self.perm))

    def step(self, node: Node) -> str:
        moved = {"axis": self.perm.index(node.attributes["axis"] % len(self.perm))} if node.op == "Concat" else {}
        return self.build.node(node.op, *(self[tensor] for tensor in node.inputs), **node.attributes | moved)

    def hand_on(self, tensor: Tensor) -> dict[Tensor, str]:
        turns = [reader for reader in tensor.readers if reader in self.replaced and reader.op == "Transpose"]
        is_needed = tensor.protected or not self.replaced.issuperset(tensor.readers)
        return {turn.outputs[0]: self[tensor] for turn in turns} | ({tensor: self.whole(tensor)} if is_needed else {})

    def leave(self, tensor: Tensor) -> str:
        return self.build.node("Transpose", self[tensor], perm=_inverse(self.perm))


PASS = Pass(
    "cancel-transposes",
    "Cancel Transposes across elementwise operators",
    "Transposes cancelled",
    rewriters={"Transpose": cancel},
    tidies=True,
    beyond_blocks=True,
)
