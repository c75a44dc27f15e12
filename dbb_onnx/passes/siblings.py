"""`concat(f(conv(x; A)), f(conv(x; B))) = f(conv(x; concat(A, B)))` for any pointwise activation `f`."""

from collections.abc import Iterator
from contextlib import suppress

from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.activation import Activated, activated
from dbb_onnx.passes.base import Pass


def join_siblings(graph: Graph) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if node.op == "Concat" and node.outputs[0].fact.shape:
            with suppress(Refusal):
                if rewrite := _join(graph, node):
                    yield rewrite


def _join(graph: Graph, concat: Node) -> Rewrite | None:
    axis = concat.attributes.get("axis", 0) % len(concat.outputs[0].fact.dims)
    parts: list[tuple[Tensor, Activated | None]] = []  # the operands that remain
    replaced: list[Node] = []
    widened: set[Tensor] = set()
    for operand in concat.operands:
        found = activated(operand)
        first, before = parts[-1] if parts else (operand, None)
        if found and before and found.function == before.function and found.form.layout[1] == axis:
            both = before.form.concat(found.form)
            if len(both.terms) == 1:  # the algebra joins them only where that is cheaper
                replaced += [*(() if first in widened else (before.conv, *before.nodes)), found.conv, *found.nodes]
                parts[-1] = first, before._replace(form=both)
                widened.add(first)
                continue
        parts.append((operand, found))
    if not widened:
        return None
    build = Builder(graph, concat.outputs[0], [*replaced, concat])
    names = [part.emit(part.form, build) if part and operand in widened else operand.name for operand, part in parts]
    if len(names) > 1:
        build.node("Concat", *names, axis=axis)
    return build.finish(channel_axis=axis)


PASS = Pass(
    "siblings",
    "Join Convs on one input that pass through the same activation into a Concat",
    propose=join_siblings,
    beyond_blocks=True,
)
