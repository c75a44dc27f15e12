"""A Conv and the activation after it. What acts on whole channels can be done before the activation instead."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from dbb_onnx.algebra import cost
from dbb_onnx.algebra.form import Form
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.constants import MALFORMED
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.emit import emit
from dbb_onnx.merge.fused import LARGEST_GATE, POINTWISE, scalar
from dbb_onnx.passes.base import Rule
from dbb_onnx.passes.kernels import filter_form


class Activated(NamedTuple):
    form: Form  # of the Conv's result
    conv: Node
    nodes: list[Node]  # of the activation, in order
    function: Hashable  # equal for activations that compute the same

    def emit(self, form: Form, build: Builder) -> str:
        """Another Conv, with this activation after it."""
        return build.repeat(self.nodes, self.conv.outputs[0], emit(form, build))


def activated(result: Tensor) -> Activated | None:
    """If `result` is a pointwise function of one Conv's result, and nothing else reads a tensor on the way."""
    nodes: dict[Node, Hashable] = {}
    convs: set[Node | None] = set()

    def describe(tensor: Tensor, depth: int) -> Hashable:
        node = tensor.producer
        if not tensor.name or scalar(tensor) is not None:
            return scalar(tensor)
        if node is None or node.op not in POINTWISE or tensor.fact.shape != result.fact.shape or depth > LARGEST_GATE:
            convs.add(node)
            return "x"
        if node not in nodes and len(convs) < 2:
            nodes[node] = (
                node.op,
                repr(sorted(node.attributes.items())),
                *(describe(t, depth + 1) for t in node.inputs),
            )
        return nodes.get(node)

    function = describe(result, 0)
    conv = convs.pop() if len(convs) == 1 else None
    if not (nodes and conv and result.only_reader and (form := filter_form(conv))):
        return None
    inside = [node.outputs[0] for node in (conv, *nodes) if node.outputs[0] is not result]
    if any(tensor.protected or not nodes.keys() >= set(tensor.readers) for tensor in inside):
        return None
    same = (conv.outputs[0].fact.dtype, conv.outputs[0].fact.shape) == (result.fact.dtype, result.fact.shape)
    return Activated(form, conv, list(nodes), function) if same else None


def choose_channels_first(graph: Graph, rules: Mapping[str, Rule]) -> Iterator[Rewrite]:
    """Where one of these rules picks or reorders the channels of an activation, do it in the Conv's weights."""
    for node in graph.nodes:
        needed = [tensor for tensor in node.outputs if tensor.is_needed] if node.op in rules else []
        with suppress(Refusal, *MALFORMED):
            if (
                len(needed) != 1
                or not (link := rules[node.op](node, needed[0]))
                or not (found := activated(link.inputs[0]))
            ):
                continue
            steps = link.nodes or [node]
            if not all(step.outputs[0].only_reader for step in steps[:-1]):
                continue
            form = link.apply(found.form)
            (old,), (new,) = found.form.terms, form.terms
            if (
                new.filter.window == old.filter.window
                and new.filter.wiring.fan_in <= old.filter.wiring.fan_in
                and cost.term(new) <= cost.term(old)
            ):
                build = Builder(graph, needed[0], [found.conv, *found.nodes, *steps])
                found.emit(form, build)
                yield build.finish(channel_axis=form.layout[1])
