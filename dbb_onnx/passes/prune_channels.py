"""`slice(f(conv(x; W))) = f(conv(x; some rows of W))`: channels that are sliced away need not be computed."""

from dbb_onnx.algebra.form import Move
from dbb_onnx.passes import slicing
from dbb_onnx.passes.activation import choosing_channels_first
from dbb_onnx.passes.base import Pass

PASS = Pass(
    "prune-channels",
    "Do not compute channels that are then sliced away",
    move=Move.DROP_CHANNELS,
    rewriters=choosing_channels_first(slicing.PASS.rules),
    beyond_blocks=True,
)
