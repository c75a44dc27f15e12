"""Equal constants are stored once, and a node that repeats an earlier one gives way to it."""

from collections.abc import Hashable

from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import INITIALIZER, Pass


def share_constant(node: Node, graph: Graph) -> Rewrite | None:
    (constant,) = node.outputs
    if not constant.fact.constant or constant.protected or (first := graph.first_equal(constant)) is constant:
        return None
    return Rewrite({constant: first}, [node]) if graph.can_hand_over(constant, first) else None


def _firsts(graph: Graph) -> dict[Hashable, Node]:
    return {}


def share_work(node: Node, graph: Graph) -> Rewrite | None:
    if node.outputs[0].fact.shape is None:
        return None
    firsts, key = graph.memo(_firsts), (node.inputs[0], node.outputs[0].fact.shape)
    first = firsts[key] = firsts[key] if key in firsts and firsts[key].is_attached else node
    if first is node or not graph.can_hand_over(node.outputs[0], first.outputs[0]):
        return None
    return Rewrite({node.outputs[0]: first.outputs[0]}, [first, node])


PASS = Pass(
    "share",
    "Store equal constants once, and do equal work once",
    rewriters={INITIALIZER: share_constant, **dict.fromkeys(RESHAPES, share_work)},
    tidies=True,
)
