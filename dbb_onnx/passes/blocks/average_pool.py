"""Transform V: an average over K taps is a depthwise Conv whose weights are all 1/K."""

import numpy as np

from dbb_onnx.algebra import Filter, Kind, Lazy, Window, Wiring
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.term import channels_first
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.windows import read_window
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def average_pool(node: Node, output: Tensor) -> LinearOp | None:
    window, lengths = read_window(node, honour_ceil_mode=False), node.inputs[0].fact.dims[2:]
    if node.attributes.get("ceil_mode") and windows.outputs(window, lengths) != output.fact.dims[2:]:
        raise Refusal("ceil_mode can add a last window that averages fewer pixels, which no Conv can do")
    if any(isinstance(size, int) and size < 1 for size in windows.outputs(window, lengths)):
        raise Refusal("its window is larger than its input, which no Conv allows")
    if any(axis.dilation > 1 for axis in window) and node.attributes.get("auto_pad", "").startswith("SAME"):
        raise Refusal("runtimes disagree on SAME padding with dilation", "export with explicit pads")
    padded = any(any(axis.overhangs(length)) for axis, length in zip(window, lengths, strict=True))
    if padded and not node.attributes.get("count_include_pad"):
        raise Refusal("with count_include_pad=0 it averages fewer pixels along the border, which no Conv can do")
    layout = channels_first(len(window) + 2)
    return LinearOp(node.operands, lambda form: form.through(_mean(form.channels, window)), layout, is_filter=True)


def _mean(channels: int, window: Window) -> Filter:
    weight = Lazy(np.full, (channels, 1, *(axis.taps for axis in window)), 1 / windows.taps(window))
    return Filter(Kind.POOL, Wiring.diagonal(channels), window, weight)


PASS = Pass(
    "average-pool",
    "Treat an AveragePool as a Conv (transform V)",
    "average pool as a Conv",
    transform="V",
    rules={"AveragePool": average_pool},
)
