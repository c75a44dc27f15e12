"""A Reshape that keeps each channel together commutes with a scale and shift: `bn(reshape(x)) = reshape(bn(x))`.

Transformers normalise this way: they flatten batch and tokens for a BatchNormalization, then restore them.
"""

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.size import Shape, is_static, volume
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.merge.carry import Carrier, carry_affines
from dbb_onnx.passes.base import Pass


def across_reshape(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis is None:
        return affine
    old, new = given.fact.dims, wanted.fact.dims
    channels, outer, inner = old[affine.axis], old[: affine.axis], old[len(old) + affine.axis + 1 :]
    for axis, size in enumerate(new):
        if size == channels and (_same_volume(outer, new[:axis]) or _same_volume(inner, new[axis + 1 :])):
            return affine._replace(axis=axis - len(new))
    if is_static((channels, *inner)) and new and new[-1] == volume((channels, *inner)):  # flattened
        return affine.repeated(volume(inner), axis=-1)
    raise Refusal("the Reshape mixes channels")


def _same_volume(a: Shape, b: Shape) -> bool:
    return a == b or (is_static(a + b) and volume(a) == volume(b))


def across_transpose(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis is None:
        return affine
    rank = len(given.fact.dims)
    perm = node.attributes.get("perm") or list(range(rank))[::-1]
    axis = perm.index(affine.axis + rank) if given is node.inputs[0] else perm[affine.axis]
    return affine._replace(axis=axis - rank)


CARRIERS: dict[str, Carrier] = {**dict.fromkeys(RESHAPES, across_reshape), "Transpose": across_transpose}

PASS = Pass(
    "reshape",
    "Move a scale and shift back through a Reshape, to the Conv or MatMul that takes it in",
    propose=lambda graph: carry_affines(graph, CARRIERS, forward=False),
)
