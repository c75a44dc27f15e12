"""Stacking every S-th pixel along the channels, and then a KxK Conv, is one Conv of S*K taps with stride S.

A strided Slice is a window like any other, so the spelling with Slices and a Concat needs no rule of its own.
"""

import numpy as np

from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.term import Filter, Kind, channels_first
from dbb_onnx.algebra.window import Axis
from dbb_onnx.algebra.wiring import Wiring
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.passes import slicing
from dbb_onnx.passes.base import Link, Pass

WIDEST = 1024  # channels after stacking; the kernel has their square


def space_to_depth(node: Node, output: Tensor) -> Link | None:
    size, stacked = node.attributes["blocksize"], output.fact.dims[1]
    if not isinstance(stacked, int) or stacked > WIDEST or node.attributes.get("mode", "DCR") != "DCR":
        return None

    def weight(channels: int) -> Array:
        return np.eye(stacked).reshape(stacked, size, size, channels).transpose(0, 3, 1, 2)

    def apply(form: Form) -> Form:
        axis = Axis.padded(0, 0, size, stride=size)
        wiring = Wiring(range(form.channels), range(stacked))
        return form.through(Filter(Kind.PICK, wiring, (axis, axis), Lazy(weight, form.channels)))

    return Link(node.operands, apply, channels_first(4))


PASS = Pass(
    "space-to-depth",
    "Turn strided Slices or SpaceToDepth, with the Conv after them, into one strided Conv",
    rules={"Slice": lambda node, output: slicing.slice_(node, output, strided=True), "SpaceToDepth": space_to_depth},
    beyond_blocks=True,
)
