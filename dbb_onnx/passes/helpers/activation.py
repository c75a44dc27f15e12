"""A Conv and the activation after it. What acts on whole channels can be done before the activation instead."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from dbb_onnx.algebra import Form, cost
from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Tensor, Way, walk
from dbb_onnx.graph.matching import Op, Pattern, match, matched_nodes
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.linear.op import Rule
from dbb_onnx.passes.base import Rewriter

RESHAPED_TRANSPOSE = Op("Reshape", Op("Transpose", Op("Reshape", Pattern(), ...)), ...)


class Activated(NamedTuple):
    form: Form  # of the Conv's result
    conv: Node
    nodes: list[Node]  # of the activation, in order
    function: str  # equal for activations that compute the same

    def emit(self, form: Form, build: Builder) -> str:
        """Another Conv, with this activation after it."""
        return build.repeat(self.nodes, {self.conv.outputs[0].name: emit(form, build)})


def activated(result: Tensor) -> Activated | None:
    """If `result` is a pointwise function of one Conv's result, and nothing else reads a tensor on the way."""
    patch = walk(result, Way.UP, _acts_on_each) if result.only_reader else None
    if not patch or not patch.links or len(patch.entries) != 1 or patch.exits != [result]:
        return None
    (source,) = patch.entries
    is_alike = (source.fact.dtype, source.fact.shape) == (result.fact.dtype, result.fact.shape)
    if not (is_alike and source.producer and (form := filter_form(source.producer))):
        return None
    labels = {tensor: f"tensor {at}" for at, tensor in enumerate([source, *(node.outputs[0] for node in patch.nodes)])}
    steps = [
        (node.op, node.attributes, [labels.get(each, each.scalar) for each in node.inputs]) for node in patch.nodes
    ]
    return Activated(form, source.producer, patch.nodes, repr(steps))


def _acts_on_each(node: Node) -> bool:
    """In the same way on every channel."""
    return node.op in ELEMENTWISE and all(
        each.is_data or not each.name or each.scalar is not None for each in node.inputs
    )


def choosing_channels_first(rules: Mapping[str, Rule]) -> dict[str, Rewriter]:
    """Where one of these rules picks or reorders the channels of an activation, do it in the Conv's weights."""
    return {op: partial(_choose_first, rule) for op, rule in rules.items()}


def _choose_first(rule: Rule, node: Node, graph: Graph) -> Rewrite | None:
    needed = [tensor for tensor in node.outputs if tensor.is_needed]
    steps = reshaped_transpose(node) or [node]
    if len(needed) != 1 or not all(step.outputs[0].only_reader for step in steps[:-1]):
        return None
    found = activated(steps[0].inputs[0]) if needed[0].fact.shape else None
    if not (found and (op := rule(node, needed[0]))):
        return None
    form = op.apply(found.form)
    (old,), (new,) = found.form.terms, form.terms
    if new.filter.window != old.filter.window or new.filter.wiring.fan_in > old.filter.wiring.fan_in:
        return None
    if cost.term(new) > cost.term(old):
        return None
    build = Builder(graph, needed[0], [found.conv, *found.nodes, *steps])
    return build.finish(found.emit(form, build), channel_axis=form.layout[1])


def reshaped_transpose(last: Node) -> list[Node]:
    """The Reshape and Transpose that lead to this Reshape, and itself; or nothing."""
    nodes = matched_nodes(match(RESHAPED_TRANSPOSE, last.outputs[0]) or {})
    is_free = nodes and "perm" in nodes[1].attributes and not any(node.outputs[0].protected for node in nodes[:2])
    return nodes if is_free else []
