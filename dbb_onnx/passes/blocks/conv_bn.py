"""Transform I: `scale * (conv(x; W) + b) + shift = conv(x; scale * W) + (scale * b + shift)`.

BatchNormalization, and Add, Sub, Mul, Div and Neg with a per-channel constant, are all a scale and a shift.
"""

import numpy as np

from dbb_onnx.algebra import Affine
from dbb_onnx.algebra.kernel import widened
from dbb_onnx.algebra.term import channels_first
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass

AFFINE_OPS = ("BatchNormalization", "Neg", "Add", "Sub", "Mul", "Div")
MINUS_ONE = np.array(-1.0)


def read_affine(node: Node) -> tuple[Tensor, Affine] | None:
    """The tensor that a node scales and shifts, and by what."""
    if node.op == "BatchNormalization":
        return node.inputs[0], _batch_norm(node)
    if node.op == "Neg":
        return node.inputs[0], Affine.of(MINUS_ONE, None)
    left, right = node.operands
    if (left.fact.constant is None) == (right.fact.constant is None) or (node.op == "Div" and left.fact.constant):
        return None
    data, constant = (right, left) if left.fact.constant else (left, right)
    if sum(size != 1 for size in constant.fact.dims) < 2:
        value = widened(constant.value())
    elif data.fact.shape == node.outputs[0].fact.shape and (fill := constant.uniform) is not None:
        value = np.array(fill)
    else:
        raise Refusal(
            "its constant varies along more than one axis, and a layer has one scale and bias for each channel"
        )
    match node.op:
        case "Add":
            return data, Affine.of(None, value)
        case "Sub":
            return data, Affine.of(None, -value) if data is left else Affine.of(MINUS_ONE, value)
        case _:
            return data, Affine.of(value if node.op == "Mul" else 1 / value, None)


def _batch_norm(node: Node) -> Affine:
    if node.attributes.get("training_mode") or sum(bool(tensor.name) for tensor in node.outputs) > 1:
        raise Refusal("it normalises with the statistics of the batch", "export the model in eval mode")
    if not node.attributes.get("spatial", 1):
        raise Refusal("it has statistics for each pixel, and a Conv has one scale and bias for each channel")
    trailing = (1,) * (len(node.inputs[0].fact.dims) - 2)
    gamma, beta, mean, variance = (widened(tensor.value()).reshape(-1, *trailing) for tensor in node.operands[1:])
    scale = gamma / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return Affine.of(scale, beta - mean * scale)


def scale_and_shift(node: Node, output: Tensor) -> LinearOp | None:
    if not (found := read_affine(node)):
        return None
    data, affine = found
    return LinearOp(
        [data], affine.on, channels_first(len(output.fact.dims)) if node.op == "BatchNormalization" else None
    )


PASS = Pass(
    "conv-bn",
    "Fold BatchNormalization and per-channel arithmetic into the Conv before it (transform I)",
    "BatchNorm or scale folded",
    transform="I",
    rules=dict.fromkeys(AFFINE_OPS, scale_and_shift),
)
