"""A Conv and the activation after it. What acts on whole channels can be done before the activation instead."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import NamedTuple

from dbb_onnx.algebra import cost
from dbb_onnx.algebra.form import Form
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.operators import POINTWISE
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.linear.op import Rule
from dbb_onnx.passes.base import Rewriter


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
    nodes: dict[Node, Hashable] = {}  # each with what it computes from the Conv's result and the nodes before it
    places: dict[Tensor, Hashable] = {}
    convs: set[Node | None] = set()
    pending = [result] if result.only_reader else []
    while pending and len(convs) < 2:
        tensor = pending.pop()
        node = tensor.producer
        if not tensor.name or tensor.scalar is not None:
            places[tensor] = tensor.scalar
        elif node is None or node.op not in POINTWISE or tensor.fact.shape != result.fact.shape:
            convs.add(node)
            places[tensor] = "x"
        elif missing := [each for each in node.inputs if each not in places]:
            pending += [tensor, *missing]
        elif node not in nodes:
            nodes[node] = node.op, repr(sorted(node.attributes.items())), *(places[each] for each in node.inputs)
            places[tensor] = f"node {len(nodes)}"
    conv = convs.pop() if len(convs) == 1 else None
    if not (nodes and conv and (form := filter_form(conv))):
        return None
    inside = [node.outputs[0] for node in (conv, *nodes) if node.outputs[0] is not result]
    if any(tensor.protected or not nodes.keys() >= set(tensor.readers) for tensor in inside):
        return None
    same = (conv.outputs[0].fact.dtype, conv.outputs[0].fact.shape) == (result.fact.dtype, result.fact.shape)
    return Activated(form, conv, list(nodes), tuple(nodes.values())) if same else None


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
    turn = last.inputs[0].producer if last.op == "Reshape" else None
    if not turn or turn.op != "Transpose" or turn.obstacle or "perm" not in turn.attributes:
        return []
    split = turn.inputs[0].producer
    if split and split.op == "Reshape" and not (turn.inputs[0].protected or last.inputs[0].protected):
        return [split, turn, last]
    return []
