"""`concat(f(conv(x; A)), f(conv(x; B))) = f(conv(x; concat(A, B)))` for any pointwise activation `f`."""

from typing import NamedTuple

from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.activation import Activated, activated


class _Part(NamedTuple):
    operand: Tensor
    activated: Activated | None
    replaced: list[Node]  # empty unless several operands were joined into it


def _joined(parts: list[_Part], axis: int) -> list[_Part]:
    """Half by half, so that a growing weight is not copied for each operand."""
    if len(parts) < 2:
        return parts
    *before, left = _joined(parts[: len(parts) // 2], axis)
    right, *after = _joined(parts[len(parts) // 2 :], axis)
    a, b = left.activated, right.activated
    if (
        a
        and b
        and a.function == b.function
        and a.form.layout[1] == axis
        and len((both := a.form.concat(b.form)).terms) == 1
    ):
        replaced = [*(left.replaced or (a.conv, *a.nodes)), *(right.replaced or (b.conv, *b.nodes))]
        return [*before, _Part(left.operand, a._replace(form=both), replaced), *after]
    return [*before, left, right, *after]  # the algebra joins two only where that is cheaper


def join_siblings(concat: Node, graph: Graph) -> Rewrite | None:
    if not concat.outputs[0].fact.shape:
        return None
    axis = concat.attributes.get("axis", 0) % len(concat.outputs[0].fact.dims)
    parts = _joined([_Part(operand, activated(operand), []) for operand in concat.operands], axis)
    if len(parts) == concat.arity:
        return None
    build = Builder(graph, concat.outputs[0], [*(node for part in parts for node in part.replaced), concat])
    names = [
        found.emit(found.form, build) if found and replaced else operand.name for operand, found, replaced in parts
    ]
    if len(names) > 1:
        build.node("Concat", *names, axis=axis)
    return build.finish(channel_axis=axis)


PASS = Pass(
    "siblings",
    "Join Convs on one input that pass through the same activation into a Concat",
    "Convs with one activation joined",
    rewriters={"Concat": join_siblings},
    beyond_blocks=True,
)
