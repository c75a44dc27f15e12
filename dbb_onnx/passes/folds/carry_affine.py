"""A scale and shift commutes with moves and averages; a positive one with a maximum; a positive scale with ReLU.

So it can be carried across them, forward or backward, to a Conv or Gemm that takes it in.
"""

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Affine
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import VIEWS, Graph, Node, Rewrite, Way
from dbb_onnx.graph.operators import RESIZES
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.passes.folds.resample import AVERAGE_POOLS, keeps_constants
from dbb_onnx.passes.helpers.carry import Carry

CUTS = ("Slice", "Concat")
AVERAGES = (*AVERAGE_POOLS, *RESIZES, "ReduceMean")
MAXIMA = ("MaxPool", "GlobalMaxPool", "ReduceMax")
RELUS = ("Relu", "LeakyRelu", "PRelu")
CROSSED = frozenset({*VIEWS, *CUTS, *AVERAGES, *MAXIMA, *RELUS, "Pad"})


def check(node: Node, affine: Affine, way: Way) -> None:
    scale = np.ones(1) if affine.scale is None else affine.scale
    shifts = affine.shift is not None and affine.shift.any()
    if node.op in RELUS and shifts:
        raise Refusal("it adds a shift, which cannot be moved across the activation between it and the nearest layer")
    if node.op in (*RELUS, *MAXIMA) and scale.min() <= 0:
        raise Refusal("only a positive scale can be moved across the activation or maximum before the nearest layer")
    if node.op in AVERAGES and not keeps_constants(node) and (shifts or node.op in RESIZES):
        raise Refusal("a pool or Resize on the way to the nearest layer averages in zeros, which must not be shifted")
    if node.op == "Pad" and node.attributes.get("mode", "constant") == "constant":
        raise Refusal("a Pad on the way to the nearest layer adds values that must not be scaled or shifted")
    hides_peaks = node.op in (*AVERAGES, "LeakyRelu", "PRelu")
    if hides_peaks and way is Way.UP and np.abs(scale).max() > 1 and node.inputs[0].fact.dtype == TensorProto.FLOAT16:
        raise Refusal(f"its scale could overflow float16 before the {node.op}")


def carry(node: Node, graph: Graph) -> Rewrite | None:
    """Backward where that reaches a filter, and otherwise forward."""
    carrying = Carry(node, graph, CROSSED, check)
    try:
        rewrite = carrying.back()
    except Refusal:
        if rewrite := carrying.forward():
            return rewrite
        raise
    # Views alone are crossed backward by `reshape`, and cuts alone by the algebra.
    if rewrite and _crossed(rewrite) <= set(VIEWS):
        return None
    rewrite = rewrite or carrying.forward()
    return rewrite if rewrite and not _crossed(rewrite) <= set(CUTS) else None


def _crossed(rewrite: Rewrite) -> frozenset[str]:
    return CROSSED & {node.op for node in rewrite.replaced}


PASS = Pass(
    "carry-affine",
    "Carry a scale and shift through pools, ReLU, Reshapes and rolls to a Conv or Gemm that takes it in",
    "scale or shift moved into a layer further on",
    rewriters=dict.fromkeys(AFFINE_OPS, carry),
    beyond_blocks=True,
)
