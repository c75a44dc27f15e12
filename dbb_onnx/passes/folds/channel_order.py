"""Picking or reordering channels is a 1x1 Conv of zeros and ones, so it folds into the dense Conv on either side."""

from dataclasses import replace

import numpy as np

from dbb_onnx import limits
from dbb_onnx.algebra import POINT, Array, Filter, Form, Kind, Lazy, Wiring, guess, is_static, volume
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.axes import slice_bounds
from dbb_onnx.linear.op import LinearOp, Rule
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.activation import choosing_channels_first, reshaped_transpose


def gather(node: Node, output: Tensor) -> LinearOp | None:
    data, indices = node.operands
    if indices.fact.constant is None or len(indices.fact.dims) != 1:
        return None
    return _picking(data, node.attributes.get("axis", 0), indices.value())


def stepped_slice(node: Node, output: Tensor) -> LinearOp | None:
    """Such as BGR to RGB."""
    dims, bounds = node.inputs[0].fact.dims, slice_bounds(node)
    if len(bounds) != 1:
        return None
    ((axis, (start, end, step)),) = bounds.items()
    if step == 1 or not isinstance(length := dims[axis], int) or length > limits.FOLDED_ELEMENTS:
        return None
    if axis != 1 and step > 0:  # a stride in space
        return None
    return _picking(node.inputs[0], axis, np.arange(length)[max(start, -length) : end : step])


def shuffle(node: Node, output: Tensor) -> LinearOp | None:
    """Reshape, Transpose, Reshape, where only the parts of one axis change places."""
    if not (nodes := reshaped_transpose(node)):
        return None
    split, turn, _ = nodes
    data, parts, perm = split.inputs[0], turn.inputs[0].fact.dims, turn.attributes["perm"]
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    if not moved or moved[0] >= len(data.fact.dims):
        return None
    first, stop = moved[0], moved[-1] + 1
    sizes, dims = parts[first:stop], data.fact.dims
    if (
        dims != output.fact.dims
        or dims[:first] != parts[:first]
        or not is_static(sizes)
        or volume(sizes) != dims[first]
    ):
        return None
    order = (
        np.arange(volume(sizes)).reshape(list(map(guess, sizes))).transpose([axis - first for axis in perm[first:stop]])
    )
    return _picking(data, first, order.ravel(), nodes)


def _picking(data: Tensor, axis: int, order: Array, nodes: list[Node] | None = None) -> LinearOp:
    def matrix(channels: int, axes: int) -> Array:
        chosen = order[:, None] % channels == np.arange(channels)
        return np.asarray(chosen, float).reshape(*chosen.shape, *(1,) * axes)

    def apply(form: Form) -> Form:
        channels, axes = form.channels, len(form.lengths)
        if axis % len(form.layout) != form.layout[1]:
            raise Refusal("it picks along another axis than the channels, which reordering weights cannot do")
        if (
            not 0 < len(order) * channels <= limits.FOLDED_ELEMENTS
            or not -channels <= order.min() <= order.max() < channels
        ):
            raise Refusal("it picks too many channels to fold into weights, or ones that do not exist")
        wiring = Wiring(range(channels), range(len(order)))
        form = form.through(Filter(Kind.PICK, wiring, (POINT,) * axes, Lazy(matrix, channels, axes)))
        return replace(form, drops_channels=True) if len(set(order % channels)) < channels else form

    return LinearOp([data], apply, nodes=nodes or ())


RULES: dict[str, Rule] = {"Gather": gather, "Slice": stepped_slice, "Reshape": shuffle}

PASS = Pass(
    "channel-order",
    "Fold a shuffle or Gather of channels into the weights next to it",
    "channel shuffle folded",
    rules=RULES,
    rewriters=choosing_channels_first(RULES),
    beyond_blocks=True,
)
