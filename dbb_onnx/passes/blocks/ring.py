"""Nodes that only put a constant ring round a tensor are a Pad with one value for each channel.

Exporters spell this in many ways, so they are recognised by what they compute: they are run on a tensor of
distinct markers, and the result must be those markers inside a ring.
"""

from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks.across_pads import surround
from dbb_onnx.passes.helpers.ring_tracing import FILLERS, MOVERS, Tracer

LONGEST_PATH = 64


def ring(node: Node, end: Tensor) -> LinearOp | None:
    refusal = None
    for start in _starts(end):
        try:
            tracer = Tracer(start, end)
            return LinearOp([start], surround(*tracer.ring()), sweeps=tracer.copies, nodes=tracer.nodes)
        except Refusal as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def _starts(end: Tensor) -> list[Tensor]:
    """Follow the data back from `end`. The ring's inside is what enters the first node that can grow it."""
    path, first_growing, filled = [end], 0, False
    while len(path) < LONGEST_PATH and (node := path[-1].producer) and node.op in MOVERS:
        data = [tensor for tensor in node.operands if tensor.is_data]
        if node.op == "Add" and any(sum(dim != 1 for dim in t.fact.shape or ()) < 2 for t in node.inputs):
            break  # a plain shift, which the algebra takes
        if len(data) != 1 or data[0].fact.dtype != end.fact.dtype:
            break
        filled |= node.op in FILLERS
        first_growing = len(path) if node.op in FILLERS or node.op == "Pad" else first_growing
        path += data
        if data[0].protected:
            break
    dims = end.fact.dims
    starts = path[first_growing : first_growing + 4] if filled else []
    starts = [start for start in starts if len(start.fact.shape or ()) == len(dims) and start.fact.shape != dims]
    if filled and not starts and len(path) == LONGEST_PATH:
        raise Refusal(f"it may be hand-built padding, but of {LONGEST_PATH} steps or more, which is not traced")
    return starts


PASS = Pass(
    "ring",
    "See a ring filled with each channel's bias, however it is spelled, as padding",
    "hand-built border read as padding",
    rules=dict.fromkeys(sorted(MOVERS - {"Pad"}), ring),
)
