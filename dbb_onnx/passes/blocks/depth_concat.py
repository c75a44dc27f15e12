"""Transform IV: `concat(conv(x; A), conv(x; B)) = conv(x; concat(A, B))` along the channels."""

from dbb_onnx.algebra import Form
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def concat(node: Node, output: Tensor) -> LinearOp | None:
    if node.arity < 2 or not all(tensor.is_data or tensor.uniform is not None for tensor in node.operands):
        return None
    axis = node.attributes["axis"] % len(output.fact.dims)

    def apply(left: Form, right: Form) -> Form:
        if axis != left.layout[1]:
            raise Refusal("it joins along another axis than the channels, and kernels can be stacked only along those")
        return left.concat(right)

    return LinearOp(node.operands, apply)


PASS = Pass(
    "depth-concat",
    "Stack the kernels of branches that meet in a Concat on channels (transform IV)",
    "branches concatenated",
    transform="IV",
    rules={"Concat": concat},
)
