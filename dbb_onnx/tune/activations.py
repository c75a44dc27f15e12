"""onnxruntime leaves its blocked layout for some operators, unless a Conv takes them in. So give each a Conv.

That Conv is a depthwise 1x1 of ones, which costs less than changing the layout twice.
"""

from math import inf

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra.size import guess
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import Pass
from dbb_onnx.tune.runs import depthwise

TAKEN_IN = ("LeakyRelu", "PRelu", "Clip", "Max", "Min")
BLOCKED = (*TAKEN_IN, "Add", "Sum", "Relu", "Sigmoid", "Tanh", "MaxPool", "AveragePool", "Concat")


def _from_convs(graph: Graph) -> set[Tensor]:
    """The images that could be blocked all the way from a Conv."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        if node.op == "Conv" or (node.op in BLOCKED and not found.isdisjoint(node.inputs)):
            fact = node.outputs[0].fact
            is_image = fact.dtype == TensorProto.FLOAT and len(fact.shape or ()) == 4
            if is_image and isinstance(channels := fact.dims[1], int) and channels % 4 == 0:
                found.add(node.outputs[0])
    return found


def needs_a_conv(node: Node) -> bool:
    """Whether `with_a_conv` can write it."""
    if node.op not in TAKEN_IN:
        return False
    _, *constants = _data_first(node)
    if node.op == "PRelu":
        slope = node.inputs[1].fact
        return bool(slope.constant) and slope.elements == (1, 1, 1, *slope.dims)[-3]  # one for each channel
    has_one_bound = node.op not in ("Max", "Min") or len(constants) == 1
    return has_one_bound and all(each.scalar is not None for each in constants if each.name)


def with_a_conv(build: Builder, node: Node, image: str, has_one: bool = False) -> str:
    """An activation on this image, which `has_one` if a Conv makes it for that node alone."""
    data, *constants = _data_first(node)
    if node.op == "PRelu":  # no Conv takes it in, but it is x + (1 - slope) * Relu(-x)
        channels, slope = guess(data.fact.dims[1]), constants[0].value().astype(np.float64)
        gains = build.weight("gains", np.broadcast_to(1 - slope.reshape(-1, 1, 1, 1), (channels, 1, 1, 1)))
        below = build.node("Relu", depthwise(build, image, [[-1]]))
        return build.node("Add", build.node("Conv", below, gains, group=channels), image)
    name = image if has_one else depthwise(build, image)
    if node.op not in ("Max", "Min"):
        return build.again(node, {data.name: name})
    limits = {"min": -inf, "max": inf} | {"min" if node.op == "Max" else "max": constants[0].value().item()}
    if build.opset < 11:
        return build.node("Clip", name, **limits)
    return build.node(
        "Clip", name, *(build.constant(role, np.array(each, np.float32)) for role, each in limits.items())
    )


def _data_first(node: Node) -> list[Tensor]:
    return sorted(node.operands, key=lambda tensor: not tensor.is_data)


def _activation(node: Node, graph: Graph) -> Rewrite | None:
    data, result = _data_first(node)[0], node.outputs[0]
    if not (graph.memo(_from_convs) >= {data, result} and needs_a_conv(node)):
        return None
    follows_conv = bool(data.producer and data.producer.op == "Conv" and data.only_reader)
    is_taken_in = follows_conv and node.op in ("LeakyRelu", "Clip")
    if is_taken_in or not any(reader.op in ("Conv", *BLOCKED) for reader in result.readers):
        return None
    build = Builder(graph, result, [node])
    return build.finish(with_a_conv(build, node, data.name, follows_conv))


def _skip(node: Node, graph: Graph) -> Rewrite | None:
    """An Add is blocked only if both of its operands are."""
    blocked, result = graph.memo(_from_convs), node.outputs[0]
    others = [tensor for tensor in node.inputs if tensor not in blocked]
    if result not in blocked or len(others) != 1 or not others[0].is_data or others[0].fact.shape != result.fact.shape:
        return None
    build = Builder(graph, result, [node])
    return build.finish(build.again(node, {others[0].name: depthwise(build, others[0].name)}))


ACTIVATIONS = Pass("activations inside Convs", "", rewriters=dict.fromkeys(TAKEN_IN, _activation) | {"Add": _skip})
