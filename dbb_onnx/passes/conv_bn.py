"""Transform I: `scale * (conv(x; W) + b) + shift = conv(x; scale * W) + (scale * b + shift)`.

BatchNormalization, and Add, Sub, Mul, Div and Neg with a per-channel constant, are all a scale and a shift.
"""

import numpy as np

from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.kernel import widened
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.term import Layout, channels_first
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.passes.base import Link, Pass

MINUS_ONE = np.array(-1.0)


def batch_norm(node: Node, output: Tensor) -> Link | None:
    if node.attributes.get("training_mode") or sum(bool(tensor.name) for tensor in node.outputs) > 1:
        raise Refusal("it normalises with the statistics of the batch", "export the model in eval mode")
    if not node.attributes.get("spatial", 1):
        raise Refusal("it has statistics for each pixel")
    rank = len(output.fact.dims)
    gamma, beta, mean, variance = (widened(t.value()).reshape(-1, *(1,) * (rank - 2)) for t in node.operands[1:])
    scale = gamma / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return _affine(node.inputs[0], scale, beta - mean * scale, channels_first(rank))


def arithmetic(node: Node, output: Tensor) -> Link | None:
    left, right = node.operands
    if (left.fact.constant is None) == (right.fact.constant is None):
        return None
    data, constant = (right, left) if left.fact.constant else (left, right)
    if node.op == "Div" and data is right:
        return None
    if constant.fact.elements != max(constant.fact.dims, default=1):  # type: ignore[type-var]
        raise Refusal("the constant varies along more than one axis")
    value = widened(constant.value())
    match node.op:
        case "Add":
            return _affine(data, None, value)
        case "Sub":
            return _affine(data, None, -value) if data is left else _affine(data, MINUS_ONE, value)
        case _:
            return _affine(data, value if node.op == "Mul" else 1 / value, None)


def _affine(data: Tensor, scale: Array | None, shift: Array | None, layout: Layout | None = None) -> Link:
    if not all(np.isfinite(part).all() for part in (scale, shift) if part is not None):
        raise Refusal("its scale or shift is not finite")

    def apply(form: Form) -> Form:
        if scale is not None:
            form = form.scaled(form.per_channel(scale))
        return form if shift is None else form.shifted(Lazy.of(form.per_channel(shift)))

    return Link([data], apply, layout)


PASS = Pass(
    "conv-bn",
    "Fold BatchNormalization and per-channel arithmetic into the Conv before it (transform I)",
    rules={
        "BatchNormalization": batch_norm,
        "Neg": lambda node, _: _affine(node.inputs[0], MINUS_ONE, None),
        **dict.fromkeys(("Add", "Sub", "Mul", "Div"), arithmetic),
    },
)
