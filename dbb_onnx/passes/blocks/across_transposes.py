"""A Transpose changes where the channels are and nothing else, so blocks merge through it."""

from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.axes import permutation
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def transpose(node: Node, output: Tensor) -> LinearOp:
    perm = permutation(node)
    return LinearOp(node.operands, lambda form: form.transposed(perm), perm=perm)


PASS = Pass(
    "transpose",
    "Merge through the Transposes of a channels-last graph",
    "folded across a Transpose",
    rules={"Transpose": transpose},
)
