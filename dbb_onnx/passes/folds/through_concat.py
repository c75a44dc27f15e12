"""`concat(a, concat(b, c)) = concat(a, b, c)`, and a scale and shift of a Concat is a scale and shift of each part.

The algebra does the second by itself, where the parts are Convs that nothing else reads.
"""

from dbb_onnx.algebra import Move
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.passes.base import Pass


def _axis(node: Node | None) -> int | None:
    if node is None or node.op != "Concat" or not node.outputs[0].is_data or not node.outputs[0].fact.shape:
        return None
    return int(node.attributes.get("axis", 0) % len(node.outputs[0].fact.dims))


def flatten(node: Node, graph: Graph) -> Rewrite | None:
    """An inner Concat that has other readers is copied anyway, so it stays."""
    if (axis := _axis(node)) is None or _axis(node.outputs[0].only_reader) == axis:
        return None
    replaced, operands, pending = [node], [], node.operands[::-1]
    while pending:
        tensor = pending.pop()
        if tensor.only_reader and tensor.producer and _axis(tensor.producer) == axis:
            replaced.append(tensor.producer)
            pending += tensor.producer.operands[::-1]
        else:
            operands.append(tensor.name)
    if len(replaced) == 1:
        return None
    build = Builder(graph, node.outputs[0], replaced[::-1])
    build.node("Concat", *operands, axis=axis)
    return build.finish(channel_axis=1)


PASS = Pass(
    "through-concat",
    "Flatten a Concat of Concats, and push a scale and shift through a Concat into its Convs",
    "Concat simplified",
    move=Move.THROUGH_CONCAT,
    rewriters={"Concat": flatten},
    beyond_blocks=True,
)
