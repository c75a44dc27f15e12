"""A Reshape that keeps each channel together commutes with a scale and shift: `bn(reshape(x)) = reshape(bn(x))`.

Transformers normalise this way: they flatten batch and tokens for a BatchNormalization, then restore them.
Keras runs each 1-D Conv as a 2-D one between an Unsqueeze and a Squeeze, so sums are moved back too.
"""

from functools import reduce

from dbb_onnx.algebra import Form
from dbb_onnx.graph import FILTER_OPS, RESHAPES, VIEWS, Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_op
from dbb_onnx.linear.op import source_form
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks.across_transposes import transpose
from dbb_onnx.passes.blocks.branch_add import branches
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS
from dbb_onnx.passes.cleanup.share import share_work
from dbb_onnx.passes.helpers.carry import Carry


def sum_before_reshape(node: Node, graph: Graph) -> Rewrite | None:
    """Branches that each end in the same Reshape are added first. A skip joins them if it is reshaped already."""
    ends = [t.producer for t in node.inputs if t.only_reader and t.producer and t.producer.op in RESHAPES]
    if not (ends and (branch := ends[0].inputs[0].chain((*FILTER_OPS, "Transpose"))[1])):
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
        if (
            not tensor.is_data
            or tensor.fact.dims != node.outputs[0].fact.dims
            or operands[-1].fact.dims != inner.fact.dims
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
    build.again(ends[0], {inner.name: total})
    return build.finish(channel_axis=1)


def _with_skip(branch: list[Node], total: Node, operands: list[Tensor]) -> Form | None:
    """The sum of a branch and its own input, if that is one filter."""
    found = [transpose(node, node.outputs[0]) if node.op == "Transpose" else filter_op(node) for node in branch]
    ops, layout = [op for op in found if op], None
    for op in reversed(ops):
        layout = op.layout or (layout and op.input_layout(layout))
    if len(ops) < len(branch) or not layout or not (adding := branches(total, total.outputs[0])):
        return None
    skip = source_form(branch[0].inputs[0], layout, total.context.target.costs)
    form = reduce(lambda form, op: op.apply(form), ops, skip)
    if form.layout != layout:
        return None
    form = reduce(adding.apply, (skip if operand is branch[0].inputs[0] else form for operand in operands))
    return form if len(form.terms) == 1 else None


def through_reshape(node: Node, graph: Graph) -> Rewrite | None:
    if sum(tensor.is_data for tensor in node.inputs) == 1:
        return Carry(node, graph, VIEWS).back() if node.op in AFFINE_OPS else None
    return sum_before_reshape(node, graph) if node.op in ("Add", "Sub", "Sum") else None


def same_reshape(node: Node, graph: Graph) -> Rewrite | None:
    """Branches that each start with the same Reshape must be seen to have one source."""
    is_opening = any(reader.op in (*FILTER_OPS, "Transpose") for reader in node.outputs[0].readers)
    return share_work(node, graph) if is_opening and not node.in_call else None


PASS = Pass(
    "reshape",
    "Move a scale, shift or sum back through a Reshape, to the Convs or MatMuls that take it in",
    "scale or shift folded across a Reshape",
    rewriters=dict.fromkeys((*AFFINE_OPS, "Sum"), through_reshape) | dict.fromkeys(RESHAPES, same_reshape),
)
