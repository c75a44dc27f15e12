"""Stacking every S-th pixel along the channels, and then a KxK Conv, is one Conv of S*K taps with stride S.

A strided Slice is a window like any other, so the spelling with Slices and a Concat needs no rule of its own.
"""

from collections.abc import Sequence

import numpy as np

from dbb_onnx.algebra import Array, Axis, Filter, Kind, Lazy, Wiring, guess
from dbb_onnx.algebra.term import channels_first
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks import across_slices
from dbb_onnx.passes.helpers.activation import reshaped_transpose

WIDEST = 1024  # channels after stacking; the kernel has their square


def space_to_depth(node: Node, output: Tensor) -> LinearOp | None:
    is_dcr = node.attributes.get("mode", "DCR") == "DCR"
    return _stacking(node.inputs[0], node.attributes["blocksize"], (3, 5, 1) if is_dcr else (1, 3, 5), [node])


def unshuffle(node: Node, output: Tensor) -> LinearOp | None:
    """Reshape, Transpose, Reshape, as `pixel_unshuffle` exports."""
    if not (nodes := reshaped_transpose(node)):
        return None
    data, parts, perm = nodes[0].inputs[0], nodes[0].outputs[0].fact.dims, nodes[1].attributes["perm"]
    if (len(data.fact.dims), len(parts), len(perm)) != (4, 6, 6) or guess(parts[3]) < 1:
        return None
    batch, channels, height, width = data.fact.dims
    size = guess(parts[3])
    fits = parts == (batch, channels, height // size, size, width // size, size) and (perm[0], *perm[4:]) == (0, 2, 4)
    stacked = (batch, channels * size**2, parts[2], parts[4])
    return _stacking(data, size, perm[1:4], nodes) if fits and output.fact.dims == stacked else None


def _stacking(data: Tensor, size: int, order: Sequence[int], nodes: list[Node]) -> LinearOp | None:
    """`order` is that of the new channels: 1 for the old channel, 3 and 5 for the row and column in a block."""
    channels = guess(data.fact.dims[1])
    stacked = channels * size**2
    if stacked > WIDEST:
        raise Refusal(f"it stacks more than {WIDEST:,} channels, which is too many to fold into weights")

    def weight() -> Array:
        ones = np.eye(stacked).reshape(stacked, *(channels if axis == 1 else size for axis in order))
        return ones.transpose(0, *(1 + np.argsort(order)))

    axis = Axis.padded(0, 0, size, stride=size)
    picking = Filter(Kind.PICK, Wiring(range(channels), range(stacked)), (axis, axis), Lazy(weight))
    return LinearOp([data], lambda form: form.through(picking), channels_first(4), nodes=nodes)


PASS = Pass(
    "space-to-depth",
    "Turn strided Slices or SpaceToDepth, with the Conv after them, into one strided Conv",
    "space-to-depth folded into its Conv",
    rules={
        "Slice": lambda node, output: across_slices.slice_(node, output, strided=True),
        "SpaceToDepth": space_to_depth,
        "Reshape": unshuffle,
    },
    beyond_blocks=True,
)
