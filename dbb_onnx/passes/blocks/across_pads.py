"""A Pad with a constant widens the window of the Conv next to it: `conv(pad(x, p); pads=q) = conv(x; pads=p+q)`."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from dbb_onnx.algebra import Array, Axis, Form, Move
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.axes import pad_amounts
from dbb_onnx.graph.numpy_ops import pad_value
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def pad(node: Node, output: Tensor) -> LinearOp | None:
    fill = np.array(pad_value(*node.parameters(), **node.attributes))
    return LinearOp(node.inputs[:1], surround(pad_amounts(node), fill))


def surround(amounts: Sequence[tuple[int, int]], fill: Array) -> Callable[[Form], Form]:
    """Puts a ring of `fill` round a form. There is a pair of amounts for every axis of the tensor."""

    def apply(form: Form) -> Form:
        batch, channels, *sides = (amounts[axis] for axis in form.layout)
        if any(batch) or min(channels) < 0 or (any(channels) and fill.size > 1):
            raise Refusal("it pads the batch or crops the channels, which no Conv does")
        form = form.padded(tuple(Axis.padded(*side) for side in sides), form.per_channel(fill))
        before, after = ([form.constant(fill.item(), count)] if count else [] for count in channels)
        return reduce(Form.concat, [*before, form, *after])

    return apply


PASS = Pass(
    "padding",
    "Move a Pad into a Conv's own padding, or share it among branches",
    "Pad absorbed",
    rules={"Pad": pad},
    move=Move.SHARE_PAD,
)
