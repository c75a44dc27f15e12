"""`slice(f(conv(x; W))) = f(conv(x; some rows of W))`: channels that are sliced away need not be computed."""

from dbb_onnx.algebra.form import PRUNE_CHANNELS
from dbb_onnx.merge.activation import choose_channels_first
from dbb_onnx.passes import slicing
from dbb_onnx.passes.base import Pass

PASS = Pass(
    PRUNE_CHANNELS,
    "Do not compute channels that are then sliced away",
    propose=lambda graph: choose_channels_first(graph, slicing.PASS.rules),
    beyond_blocks=True,
)
