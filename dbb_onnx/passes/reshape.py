"""A Reshape that keeps each channel together commutes with a scale and shift: `bn(reshape(x)) = reshape(bn(x))`.

Transformers normalise this way: they flatten batch and tokens for a BatchNormalization, then restore them.
Keras runs each 1-D Conv as a 2-D one between an Unsqueeze and a Squeeze, so sums are moved back too.
"""

from collections.abc import Iterator

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.size import Shape, is_static, volume
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import FILTER_OPS, Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.carry import LONGEST_CARRY, Carrier, carry_affines
from dbb_onnx.passes.base import Pass


def across_reshape(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis is None:
        return affine
    old, new = given.fact.dims, wanted.fact.dims
    channels, outer, inner = old[affine.axis], old[: affine.axis], old[len(old) + affine.axis + 1 :]
    for axis, size in enumerate(new):
        if size == channels and (_same_volume(outer, new[:axis]) or _same_volume(inner, new[axis + 1 :])):
            return affine._replace(axis=axis - len(new))
    if (
        new
        and isinstance(size := new[-1], int)
        and is_static((channels, *inner))
        and size % volume((channels, *inner)) == 0
    ):
        return affine.flattened(volume(inner), size)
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


def _sum_before_reshape(graph: Graph, node: Node) -> Rewrite | None:
    """Branches that each end in the same Reshape are added first. A skip joins them if it is reshaped already."""
    shape = node.outputs[0].fact.shape
    ends = [t.producer for t in node.inputs if t.only_reader and t.producer and t.producer.op in RESHAPES]
    maker = ends[0].inputs[0].producer if ends else None
    if not (shape and maker and maker.op in (*FILTER_OPS, "Transpose") and (inner := ends[0].inputs[0].fact.shape)):
        return None
    views, operands = [], []
    for tensor in node.inputs:
        # Only a Reshape that opens the branch is sure to come before this node.
        view = tensor.producer if tensor.producer in ends else _opening(maker, tensor)
        operand = view and (view.inputs[0] if view in ends else view.outputs[0])
        if not (view and operand and tensor.is_data and (tensor.fact.shape, operand.fact.shape) == (shape, inner)):
            return None
        views.append(view)
        operands.append(operand.name)
    build = Builder(graph, node.outputs[0], [*dict.fromkeys(views), node])
    build.repeat(ends[:1], ends[0].inputs[0], build.node(node.op, *operands))
    return build.finish()


def _opening(node: Node | None, tensor: Tensor) -> Node | None:
    """The Reshape of `tensor` that leads to this node through Convs and Transposes."""
    for _ in range(LONGEST_CARRY):
        if node and node.op in (*FILTER_OPS, "Transpose"):
            node = node.inputs[0].producer
    return node if node and node.op in RESHAPES and node.inputs[0] is tensor else None


def through_reshapes(graph: Graph) -> Iterator[Rewrite]:
    yield from carry_affines(graph, CARRIERS, forward=False)
    yield from filter(
        None, (_sum_before_reshape(graph, node) for node in graph.nodes if node.op in ("Add", "Sub", "Sum"))
    )


CARRIERS: dict[str, Carrier] = {**dict.fromkeys(RESHAPES, across_reshape), "Transpose": across_transpose}

PASS = Pass(
    "reshape",
    "Move a scale, shift or sum back through a Reshape, to the Convs or MatMuls that take it in",
    propose=through_reshapes,
)
