"""Remove nodes and weights that no output depends on. A custom operator may have side effects, so it stays."""

from dbb_onnx.graph import Graph, Node, Rewrite
from dbb_onnx.passes.base import ANY_NODE, INITIALIZER, Pass


def remove_dead(node: Node, graph: Graph) -> Rewrite | None:
    return None if node.is_custom or any(tensor.is_needed for tensor in node.outputs) else Rewrite({}, [node])


PASS = Pass(
    "remove-dead",
    "Remove nodes and weights that nothing reads",
    "unused nodes and weights removed",
    rewriters=dict.fromkeys((ANY_NODE, INITIALIZER), remove_dead),
    tidies=True,
)
