"""Transform II: `conv(x; A) + conv(x; B) = conv(x; A + B)`. A bare `x` is a Conv whose weight is one."""

import numpy as np

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.kernel import widened
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def branches(node: Node, output: Tensor) -> LinearOp | None:
    data = [tensor for tensor in node.operands if tensor.fact.constant is None]
    if len(data) < 2:
        return None
    affines = [Affine.of(None, widened(tensor.value())) for tensor in node.operands if tensor.fact.constant]
    if node.op == "Mean":
        affines.append(Affine.of(np.array(1 / node.arity), None))
    return LinearOp(data, _minus if node.op == "Sub" else Form.plus, sweeps=node.arity - 1, afterwards=affines)


def _minus(left: Form, right: Form) -> Form:
    return left.plus(right.scaled(np.full(right.channels, -1.0)))


PASS = Pass(
    "branch-add",
    "Add the kernels of branches that meet in Add, Sub, Sum or Mean (transform II)",
    rules=dict.fromkeys(("Add", "Sub", "Sum", "Mean"), branches),
)
