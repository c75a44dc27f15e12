"""A scale and shift commutes with averages and resizes; a positive one with MaxPool; a positive scale with ReLU.

So it can be carried across them, forward or backward, to a Conv or Gemm that takes it in.
"""

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.numpy_ops import margins
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks import across_reshapes as reshape
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.passes.folds.resample import POOLS, RESIZES, is_spatial_resize, keeps_constants, reduced_axes
from dbb_onnx.passes.helpers.carry import Carrier, carry_back, carry_forward


def across_average(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis not in (None, 1 - len(given.fact.dims)) or (node.op in RESIZES and not is_spatial_resize(node)):
        raise Refusal(
            "a pool, reduction or Resize on the way to the nearest layer mixes values that it scales differently"
        )
    if affine.shift is not None and not keeps_constants(node):
        raise Refusal("a pool or Resize on the way to the nearest layer averages in zeros, which must not be shifted")
    return affine if "Max" in node.op else _in_range(node, affine, wanted)


def across_reduction(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    rank = len(node.inputs[0].fact.dims)
    axes = reduced_axes(node)
    affine = _positive(affine) if node.op == "ReduceMax" else _in_range(node, affine, wanted)
    # For each axis of the result, the input's.
    kept = [axis for axis in range(rank) if axis not in axes or node.attributes.get("keepdims", 1)]
    if affine.axis is None:
        return affine
    own = affine.axis + rank if given is node.inputs[0] else kept[affine.axis]
    if own in axes or not axes:
        raise Refusal(
            "a pool, reduction or Resize on the way to the nearest layer mixes values that it scales differently"
        )
    return affine._replace(axis=kept.index(own) - len(kept) if given is node.inputs[0] else own - rank)


def across_maximum(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if len(node.outputs) > 1:
        raise Refusal("a MaxPool on the way to the nearest layer also gives indices, which folding could change")
    return across_average(node, _positive(affine), given, wanted)


def across_mirror(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    amounts = margins(len(given.fact.dims), *node.parameters(), **node.attributes)
    if node.attributes.get("mode", "constant") == "constant" or (affine.axis and any(amounts[affine.axis])):
        raise Refusal("a Pad on the way to the nearest layer adds values that must not be scaled or shifted")
    return affine


def across_relu(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.shift is not None and affine.shift.any():
        raise Refusal("it adds a shift, which cannot be moved across the activation between it and the nearest layer")
    return _positive(affine if node.op == "Relu" else _in_range(node, affine, wanted))


def _in_range(node: Node, affine: Affine, wanted: Tensor) -> Affine:
    """For a node whose input can peak far above its result."""
    goes_back, enlarges = wanted is node.inputs[0], affine.scale is not None and np.abs(affine.scale).max() > 1
    if goes_back and enlarges and wanted.fact.dtype == TensorProto.FLOAT16:
        raise Refusal(f"its scale could overflow float16 before the {node.op}")
    return affine


def _positive(affine: Affine) -> Affine:
    if affine.scale is not None and affine.scale.min() <= 0:
        raise Refusal(
            "only a positive scale can be moved across the activation or maximum between it and the nearest layer"
        )
    return affine


CARRIERS: dict[str, Carrier] = {
    **reshape.CARRIERS,
    **dict.fromkeys((*POOLS, *RESIZES), across_average),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), across_maximum),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), across_relu),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), across_reduction),
    "Pad": across_mirror,
}


def carry(node: Node, graph: Graph) -> Rewrite | None:
    """Backward where that reaches a filter, and otherwise forward."""
    try:
        rewrite = carry_back(CARRIERS, node, graph)
    except Refusal:
        if rewrite := carry_forward(CARRIERS, node, graph):
            return rewrite
        raise
    if rewrite and all(each.op in reshape.CARRIERS for each in rewrite.replaced if each.op in CARRIERS):
        return None  # it is that pass's
    return rewrite or carry_forward(CARRIERS, node, graph)


PASS = Pass(
    "carry-affine",
    "Carry a scale and shift through pools, ReLU and Flatten to a Conv or Gemm that takes it in",
    rewriters=dict.fromkeys(AFFINE_OPS, carry),
    beyond_blocks=True,
)
