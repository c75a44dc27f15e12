"""`slice(f(conv(x; W))) = f(conv(x; some rows of W))`: channels that are sliced away need not be computed."""

from dbb_onnx.algebra import Move
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks import across_slices
from dbb_onnx.passes.helpers.activation import choosing_channels_first

PASS = Pass(
    "prune-channels",
    "Do not compute channels that are then sliced away",
    "unused channels dropped",
    move=Move.DROP_CHANNELS,
    rewriters=choosing_channels_first(across_slices.PASS.rules),
    beyond_blocks=True,
)
