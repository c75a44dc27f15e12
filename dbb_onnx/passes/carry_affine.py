"""A scale and shift commutes with averages and resizes; a positive one with MaxPool; a positive scale with ReLU.

So it can be carried across them, forward or backward, to a Conv or Gemm that takes it in.
"""

from collections.abc import Iterator

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import margins
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.carry import Carrier, carry_affines
from dbb_onnx.passes import reshape
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.resample import POOLS, RESIZES, is_spatial_resize, keeps_constants, reduced_axes


def across_average(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis not in (None, 1 - len(given.fact.dims)) or (node.op in RESIZES and not is_spatial_resize(node)):
        raise Refusal("it mixes values that have different scales")
    if affine.shift is not None and not keeps_constants(node):
        raise Refusal("it averages zeros in, which a shift does not reach")
    return affine


def across_reduction(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    rank = len(node.inputs[0].fact.dims)
    axes = reduced_axes(node)
    affine = _positive(affine) if node.op == "ReduceMax" else affine
    # For each axis of the result, the input's.
    kept = [axis for axis in range(rank) if axis not in axes or node.attributes.get("keepdims", 1)]
    if affine.axis is None:
        return affine
    own = affine.axis + rank if given is node.inputs[0] else kept[affine.axis]
    if own in axes or not axes:
        raise Refusal("it mixes values that have different scales")
    return affine._replace(axis=kept.index(own) - len(kept) if given is node.inputs[0] else own - rank)


def across_maximum(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if len(node.outputs) > 1:
        raise Refusal("it gives indices too")
    return across_average(node, _positive(affine), given, wanted)


def across_mirror(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    amounts = margins(len(given.fact.dims), *node.parameters(), **node.attributes)
    if node.attributes.get("mode", "constant") == "constant" or (affine.axis and any(amounts[affine.axis])):
        raise Refusal("it pads with something other than each channel's own values")
    return affine


def across_relu(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.shift is not None and affine.shift.any():
        raise Refusal("a shift does not commute with it")
    return _positive(affine)


def _positive(affine: Affine) -> Affine:
    if affine.scale is not None and affine.scale.min() <= 0:
        raise Refusal("only a positive scale keeps the order of values")
    return affine


CARRIERS: dict[str, Carrier] = {
    **reshape.CARRIERS,
    **dict.fromkeys((*POOLS, *RESIZES), across_average),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), across_maximum),
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu"), across_relu),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), across_reduction),
    "Pad": across_mirror,
}


def carry(graph: Graph) -> Iterator[Rewrite]:
    for rewrite in carry_affines(graph, CARRIERS, forward=True):
        if any(node.op not in reshape.CARRIERS for node in rewrite.replaced[:-1]):  # else it is that pass's
            yield rewrite


PASS = Pass(
    "carry-affine",
    "Carry a scale and shift through pools, ReLU and Flatten to a Conv or Gemm that takes it in",
    propose=carry,
    beyond_blocks=True,
)
