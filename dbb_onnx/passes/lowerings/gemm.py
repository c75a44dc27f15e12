"""MatMul and Add as one Gemm on a matrix of rows, which spares a pass over the result.

onnxruntime does this by itself only where all sizes are fixed.
"""

from dbb_onnx.graph import COMMON_REALS, ELEMENTWISE, RESHAPES, Builder, Graph, Node, Rewrite, Tensor, Way, walk
from dbb_onnx.graph.axes import works_on_rows
from dbb_onnx.graph.reshapes import constant_target
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.writer import Writer


def as_gemm(node: Node, graph: Graph) -> Rewrite | None:
    """With the activations and layers that follow, as in a transformer's MLP, so that they share two Reshapes."""
    data = node.inputs[0]
    if not _bias_of(node) or len(data.fact.shape or ()) < 3 or not _target(data) or graph.memo(_has_qkv):
        return None
    patch = walk(node.outputs[0], Way.DOWN, _can_follow, is_closed=True)
    before = [data.producer] if _is_view(data.producer) and data.producer else []
    after = [view for end in patch.exits if (view := end.only_reader) and _is_view(view) and view.inputs[0] is end]
    if not patch.exits or not all(map(_target, patch.exits)):
        return None
    build = Builder(graph, patch.exits[-1], [*before, node, *patch.nodes, *after])
    rewrite = _Rows(build, [node, *patch.nodes]).write()
    stays = bool(before) and not data.only_reader
    return rewrite if len(rewrite.nodes) + stays <= len(rewrite.replaced) else None


class _Rows(Writer[str]):
    def enter(self, tensor: Tensor) -> str:
        if not tensor.is_data:
            return tensor.name
        source = tensor.producer.inputs[0] if tensor.producer and tensor.producer in self.build.replaced else tensor
        width = self.nodes[0].inputs[1].fact.dims[0]
        return self.build.node("Reshape", source.name, self.build.indices("shape", [-1, width]))

    def step(self, node: Node) -> str:
        if node.op == "MatMul" and (bias := _bias_of(node)):
            return self.build.node("Gemm", self[node.inputs[0]], node.inputs[1].name, bias.name)
        for product in (
            each for each in node.inputs if each in self and each.producer and each.producer.op == "MatMul"
        ):
            return self[product]  # this is its bias
        return self.build.again(node, {tensor.name: self[tensor] for tensor in node.inputs})

    def hand_on(self, tensor: Tensor) -> dict[Tensor, str]:
        view = tensor.only_reader
        result = view.outputs[0] if view and view in self.build.replaced else tensor
        return {result: self.build.node("Reshape", self[tensor], self.build.indices("shape", _target(result)))}


def _bias_of(product: Node) -> Tensor | None:
    """Of a MatMul by a stored matrix, whose result goes to an Add of a vector and nowhere else."""
    weight, result = product.inputs[1].fact, product.outputs[0]
    is_real = weight.dtype in COMMON_REALS
    if not (weight.constant and is_real and len(weight.dims) == 2 and weight.elements and result.is_data):
        return None
    operands = add.inputs if (add := result.only_reader) and add.op == "Add" else ()
    return next((each for each in operands if each.fact.constant and each.fact.shape == weight.dims[1:]), None)


def _can_follow(node: Node) -> bool:
    return bool(_bias_of(node) if node.op == "MatMul" else node.op in ELEMENTWISE) and works_on_rows(node)


def _is_view(node: Node | None) -> bool:
    return bool(node and node.op in RESHAPES and _target(node.outputs[0]))


def _target(tensor: Tensor) -> list[int] | None:
    """That gives its shape back to the rows, if it has one symbolic size."""
    target = None if tensor.fact.shape is None else constant_target((), tensor.fact.shape)
    return target if target and -1 in target else None


def _has_qkv(graph: Graph) -> bool:
    """onnxruntime fuses attention with three separate projections, but only if its layers are MatMuls."""
    inputs = {node.inputs[0] for node in graph.nodes if node.op == "MatMul"}
    return any(sum(reader.op == "MatMul" for reader in tensor.readers) >= 3 for tensor in inputs)


PASS = Pass(
    "gemm",
    "Write MatMul and Add as one Gemm, where that takes no more nodes",
    "MatMuls and Adds joined",
    rewriters={"MatMul": as_gemm},
    tidies=True,
    beyond_blocks=True,
)
