"""onnxruntime leaves its blocked layout for some operators, unless a Conv takes them in. So give each a Conv.

That Conv is a depthwise 1x1 of ones, which costs less than changing the layout twice.
"""

from math import inf

import numpy as np
from onnx import TensorProto

from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass
from dbb_onnx.tune.runs import depthwise

TAKEN_IN = ("LeakyRelu", "Clip", "Max", "Min")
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


def _activation(node: Node, graph: Graph) -> Rewrite | None:
    data, *bounds = sorted(node.operands, key=lambda tensor: not tensor.is_data)
    result = node.outputs[0]
    if not graph.memo(_from_convs) >= {data, result} or any(each.name and each.scalar is None for each in bounds):
        return None
    follows_conv = data.producer and data.producer.op == "Conv" and data.only_reader
    is_bound = node.op in ("Max", "Min")
    if not any(reader.op in ("Conv", *BLOCKED) for reader in result.readers) or (
        len(bounds) != 1 if is_bound else follows_conv
    ):
        return None
    build = Builder(graph, result, [node])
    name = data.name if follows_conv else depthwise(build, data.name)
    if not is_bound:
        return build.finish(build.repeat([node], data, name), channel_axis=None)
    limits = {"min": -inf, "max": inf} | {"min" if node.op == "Max" else "max": bounds[0].value().item()}
    if build.opset < 11:
        build.node("Clip", name, **limits)
    else:
        build.node("Clip", name, *(build.constant(role, np.array(each, np.float32)) for role, each in limits.items()))
    return build.finish(channel_axis=None)


def _skip(node: Node, graph: Graph) -> Rewrite | None:
    """An Add is blocked only if both of its operands are."""
    blocked, result = graph.memo(_from_convs), node.outputs[0]
    others = [tensor for tensor in node.inputs if tensor not in blocked]
    if result not in blocked or len(others) != 1 or not others[0].is_data or others[0].fact.shape != result.fact.shape:
        return None
    build = Builder(graph, result, [node])
    return build.finish(build.repeat([node], others[0], depthwise(build, others[0].name)), channel_axis=None)


ACTIVATIONS = Pass(
    "activations inside Convs", "", rewriters=dict.fromkeys(TAKEN_IN, _activation) | {"Add": _skip}, is_timed=True
)
