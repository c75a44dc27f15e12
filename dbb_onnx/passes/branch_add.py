"""Transform II: `conv(x; A) + conv(x; B) = conv(x; A + B)`. A bare `x` is a Conv whose weight is one."""

import numpy as np

from dbb_onnx.algebra.form import Form
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.passes.base import Link, Pass


def branches(node: Node, output: Tensor) -> Link | None:
    if node.arity < 2 or any(tensor.fact.constant for tensor in node.operands):
        return None
    return Link(node.operands, _minus if node.op == "Sub" else Form.plus, sweeps=node.arity - 1)


def _minus(left: Form, right: Form) -> Form:
    return left.plus(right.scaled(np.full(right.channels, -1.0)))


PASS = Pass(
    "branch-add",
    "Add the kernels of branches that meet in Add, Sub or Sum (transform II)",
    rules=dict.fromkeys(("Add", "Sub", "Sum"), branches),
)
