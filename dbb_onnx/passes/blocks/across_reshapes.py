"""A Reshape that keeps each channel together commutes with a scale and shift: `bn(reshape(x)) = reshape(bn(x))`.

Transformers normalise this way: they flatten batch and tokens for a BatchNormalization, then restore them.
Keras runs each 1-D Conv as a 2-D one between an Unsqueeze and a Squeeze, so sums are moved back too.
"""

from functools import reduce

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.size import Shape, is_static, volume
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.operators import FILTER_OPS
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_op
from dbb_onnx.linear.op import source_form
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks.across_transposes import permutation, transpose
from dbb_onnx.passes.blocks.branch_add import branches
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.passes.cleanup.share import share_work
from dbb_onnx.passes.helpers.carry import Carrier, carry_back


def across_reshape(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis is None:
        return affine
    old, new = given.fact.dims, wanted.fact.dims
    channels, outer, inner = old[affine.axis], old[: affine.axis], old[len(old) + affine.axis + 1 :]
    for axis, size in enumerate(new):
        if size == channels and (_same_volume(outer, new[:axis]) or _same_volume(inner, new[axis + 1 :])):
            return affine._replace(axis=axis - len(new))
    last = max((axis for axis, size in enumerate(new) if size != 1), default=None)  # a 1x1 Conv's result ends in ones
    if (
        last is not None
        and isinstance(size := new[last], int)
        and is_static((channels, *inner))
        and size % volume((channels, *inner)) == 0
    ):
        return affine.flattened(volume(inner), size)._replace(axis=last - len(new))
    raise Refusal("a Reshape between it and the nearest layer mixes the channels that it treats differently")


def _same_volume(a: Shape, b: Shape) -> bool:
    return a == b or (is_static(a + b) and volume(a) == volume(b))


def across_transpose(node: Node, affine: Affine, given: Tensor, wanted: Tensor) -> Affine:
    if affine.axis is None:
        return affine
    rank = len(given.fact.dims)
    perm = permutation(node)
    axis = perm.index(affine.axis + rank) if given is node.inputs[0] else perm[affine.axis]
    return affine._replace(axis=axis - rank)


def sum_before_reshape(node: Node, graph: Graph) -> Rewrite | None:
    """Branches that each end in the same Reshape are added first. A skip joins them if it is reshaped already."""
    ends = [t.producer for t in node.inputs if t.only_reader and t.producer and t.producer.op in RESHAPES]
    if not (ends and (branch := _branch(ends[0].inputs[0]))):
        return None
    opening, inner = branch[0].inputs[0].producer, ends[0].inputs[0]
    views, operands = [], []
    for tensor in node.inputs:
        if tensor.producer in ends:
            views.append(tensor.producer)
            operands.append(tensor.producer.inputs[0])
        elif opening and opening.op in RESHAPES and opening.inputs[0] is tensor:
            views.insert(0, opening)
            operands.append(opening.outputs[0])
        else:
            return None
        if not tensor.is_data or (tensor.fact.dims, operands[-1].fact.dims) != (
            node.outputs[0].fact.dims,
            inner.fact.dims,
        ):
            return None
    if len(ends) > 1:
        build = Builder(graph, node.outputs[0], [*dict.fromkeys(views), node])
        total = build.node(node.op, *(operand.name for operand in operands))
    elif form := _with_skip(branch, node, operands):
        build = Builder(graph, node.outputs[0], [views[0], *branch, ends[0], node])
        total = emit(form, build)
    else:
        return None
    build.repeat(ends[:1], inner, total)
    return build.finish()


def _branch(tensor: Tensor) -> list[Node]:
    """The Convs and Transposes that lead to a tensor."""
    nodes: list[Node] = []
    while (node := tensor.producer) and node.op in (*FILTER_OPS, "Transpose"):
        nodes.insert(0, node)
        tensor = node.inputs[0]
    return nodes


def _with_skip(branch: list[Node], total: Node, operands: list[Tensor]) -> Form | None:
    """The sum of a branch and its own input, if that is one filter."""
    found = [transpose(node, node.outputs[0]) if node.op == "Transpose" else filter_op(node) for node in branch]
    ops, layout = [op for op in found if op], None
    for op in reversed(ops):
        layout = op.layout or (layout and op.input_layout(layout))
    if len(ops) < len(branch) or not layout or not (adding := branches(total, total.outputs[0])):
        return None
    skip = source_form(branch[0].inputs[0], layout)
    form = reduce(lambda form, op: op.apply(form), ops, skip)
    if form.layout != layout:
        return None
    form = reduce(adding.apply, (skip if operand is branch[0].inputs[0] else form for operand in operands))
    return form if len(form.terms) == 1 else None


def through_reshape(node: Node, graph: Graph) -> Rewrite | None:
    if sum(tensor.is_data for tensor in node.inputs) == 1:
        return carry_back(CARRIERS, node, graph) if node.op in AFFINE_OPS else None
    return sum_before_reshape(node, graph) if node.op in ("Add", "Sub", "Sum") else None


def same_reshape(node: Node, graph: Graph) -> Rewrite | None:
    """Branches that each start with the same Reshape must be seen to have one source."""
    is_opening = any(reader.op in (*FILTER_OPS, "Transpose") for reader in node.outputs[0].readers)
    return share_work(node, graph) if is_opening and not node.in_call else None


CARRIERS: dict[str, Carrier] = {**dict.fromkeys(RESHAPES, across_reshape), "Transpose": across_transpose}

PASS = Pass(
    "reshape",
    "Move a scale, shift or sum back through a Reshape, to the Convs or MatMuls that take it in",
    rewriters=dict.fromkeys((*AFFINE_OPS, "Sum"), through_reshape) | dict.fromkeys(RESHAPES, same_reshape),
)
