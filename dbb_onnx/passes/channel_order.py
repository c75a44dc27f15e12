"""Picking or reordering channels is a 1x1 Conv of zeros and ones, so it folds into the dense Conv on either side."""

import numpy as np

from dbb_onnx import limits
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import guess, is_static, volume
from dbb_onnx.algebra.term import Filter, Kind
from dbb_onnx.algebra.window import POINT
from dbb_onnx.algebra.wiring import Wiring
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import slices
from dbb_onnx.merge.activation import choose_channels_first
from dbb_onnx.passes.base import Link, Pass, Rule


def gather(node: Node, output: Tensor) -> Link | None:
    data, indices = node.operands
    if indices.fact.constant is None or len(indices.fact.dims) != 1:
        return None
    return _picking(data, node.attributes.get("axis", 0), indices.value())


def stepped_slice(node: Node, output: Tensor) -> Link | None:
    """Such as BGR to RGB."""
    dims = node.inputs[0].fact.dims
    (axis, (start, end, step)), *others = slices(len(dims), *node.parameters(), **node.attributes).items()
    if others or step == 1 or not isinstance(length := dims[axis], int) or length > limits.FOLDED_ELEMENTS:
        return None
    link = _picking(node.inputs[0], axis, np.arange(length)[max(start, -length) : end : step])
    return link if axis == 1 or step < 0 else None  # a forward step on another axis is a stride in space


def reshaped_transpose(last: Node) -> list[Node]:
    """The Reshape and Transpose that lead to this Reshape, and itself; or nothing."""
    turn = last.inputs[0].producer
    split = turn.inputs[0].producer if turn and turn.op == "Transpose" else None
    if turn and split and split.op == "Reshape" and not (turn.inputs[0].protected or last.inputs[0].protected):
        return [split, turn, last]
    return []


def shuffle(node: Node, output: Tensor) -> Link | None:
    """Reshape, Transpose, Reshape, where only the parts of one axis change places."""
    if not (nodes := reshaped_transpose(node)):
        return None
    split, turn, _ = nodes
    data, parts, perm = split.inputs[0], turn.inputs[0].fact.dims, turn.attributes["perm"]
    moved = [axis for axis, source in enumerate(perm) if axis != source]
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


def _picking(data: Tensor, axis: int, order: Array, nodes: list[Node] | None = None) -> Link:
    def matrix(channels: int, axes: int) -> Array:
        chosen = order[:, None] % channels == np.arange(channels)
        return np.asarray(chosen, float).reshape(*chosen.shape, *(1,) * axes)

    def apply(form: Form) -> Form:
        channels, axes = form.channels, len(form.lengths)
        if axis % len(form.layout) != form.layout[1]:
            raise Refusal("it picks along another axis than the channels")
        if (
            not 0 < len(order) * channels <= limits.FOLDED_ELEMENTS
            or not -channels <= order.min() <= order.max() < channels
        ):
            raise Refusal("it picks too many channels, or ones that do not exist")
        wiring = Wiring(range(channels), range(len(order)))
        return form.through(Filter(Kind.PICK, wiring, (POINT,) * axes, Lazy(matrix, channels, axes)))

    return Link([data], apply, nodes=nodes or ())


RULES: dict[str, Rule] = {"Gather": gather, "Slice": stepped_slice, "Reshape": shuffle}

PASS = Pass(
    "channel-order",
    "Fold a shuffle or Gather of channels into the weights next to it",
    rules=RULES,
    propose=lambda graph: choose_channels_first(graph, RULES),
    beyond_blocks=True,
)
