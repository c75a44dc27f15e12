"""Store what follows from constants and fixed sizes alone."""

from onnx import numpy_helper

from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.reshapes import constant_target
from dbb_onnx.passes.base import ANY_NODE, Pass

MOST_GROWTH = 1 << 20  # bytes; past this, a constant is not even computed


def fold(node: Node, graph: Graph) -> Rewrite | None:
    needed = [tensor for tensor in node.outputs if tensor.is_needed]
    if node.op == "Constant" or not needed or not all(tensor.fact.constant for tensor in needed):
        return None
    if not _is_storable(node):
        raise Refusal("storing its result would make the file larger")
    if any(tensor.name in graph.inner_names for tensor in needed):
        return None
    if any(tensor.protected for tensor in needed):  # not every runtime takes an initializer as an output
        build = Builder(graph, needed[0], [node])
        values = {tensor: numpy_helper.from_array(tensor.value()) for tensor in needed}
        return build.finish({tensor: build.node("Constant", value=value) for tensor, value in values.items()})
    readers = (reader for tensor in needed for reader in tensor.readers)
    if all(_is_storable(reader) and not any(t.name in graph.inner_names for t in reader.outputs) for reader in readers):
        return None  # only the last node of a constant subgraph is computed
    return Rewrite({tensor: graph.new_constant("", tensor.value()) for tensor in needed}, [node])


def _is_storable(node: Node) -> bool:
    if node.in_call or not all(tensor.fact.constant for tensor in node.outputs):
        return False
    made, read = (sum(t.fact.bytes for t in side if t.fact.constant) for side in (node.outputs, node.inputs))
    stays = any(each.outputs[0].is_data or each.has_bodies for tensor in node.inputs[:1] for each in tensor.readers)
    return made <= MOST_GROWTH or (made < read if stays else made <= read)


def fix_target(reshape: Node, graph: Graph) -> Rewrite | None:
    """A Reshape's symbolic sizes as 0, "the input's", or -1, "the rest". The Shape that gave them then pins nothing."""
    sizes, dims = reshape.inputs[1].fact.sizes, reshape.inputs[0].fact.shape or ()
    if sizes is None or not (target := constant_target(() if reshape.attributes.get("allowzero") else dims, [*sizes])):
        return None
    build = Builder(graph, reshape.outputs[0], [reshape])
    return build.with_operands(reshape, {1: build.indices("shape", target)})


PASS = Pass(
    "fold-constants",
    "Compute constants and fixed shapes, without storing a large tensor",
    "constants computed",
    rewriters={ANY_NODE: fold, "Reshape": fix_target},
    tidies=True,
)
