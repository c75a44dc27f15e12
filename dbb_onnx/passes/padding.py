"""A Pad with a constant widens the window of the Conv next to it: `conv(pad(x, p); pads=q) = conv(x; pads=p+q)`."""

from collections.abc import Callable, Sequence

import numpy as np

from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.window import Axis
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import margins, pad_value
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def pad(node: Node, output: Tensor) -> LinearOp | None:
    parameters = node.parameters()
    fill = np.array(pad_value(*parameters, **node.attributes))
    amounts = margins(len(node.inputs[0].fact.dims), *parameters, **node.attributes)
    return LinearOp(node.inputs[:1], surround(amounts, fill))


def surround(amounts: Sequence[tuple[int, int]], fill: Array) -> Callable[[Form], Form]:
    """Puts a ring of `fill` round a form. There is a pair of amounts for every axis of the tensor."""

    def apply(form: Form) -> Form:
        batch, channels, *sides = (amounts[axis] for axis in form.layout)
        if any(batch + channels):
            raise Refusal("it pads the batch or the channels, and a Conv pads only its spatial axes")
        return form.padded(tuple(Axis.padded(*side) for side in sides), form.per_channel(fill))

    return apply


PASS = Pass("padding", "Move a Pad into a Conv's own padding", rules={"Pad": pad})
