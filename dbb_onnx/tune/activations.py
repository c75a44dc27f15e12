"""onnxruntime leaves its blocked layout for some operators, unless a Conv takes them in. So give each a Conv.

That Conv is a depthwise 1x1 of ones, which costs less than changing the layout twice.
"""

from math import inf

import numpy as np

from dbb_onnx.algebra import guess
from dbb_onnx.graph import Builder, Node, Tensor
from dbb_onnx.tune.phases import depthwise

TAKEN_IN = ("LeakyRelu", "PRelu", "Clip", "Max", "Min")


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


def with_a_conv(build: Builder, node: Node, image: str) -> str:
    """The activation, on this image."""
    data, *constants = _data_first(node)
    if node.op == "PRelu":  # no Conv takes it in, but it is x + (1 - slope) * Relu(-x)
        channels, slope = guess(data.fact.dims[1]), constants[0].value().astype(np.float64)
        gains = build.weight("gains", np.broadcast_to(1 - slope.reshape(-1, 1, 1, 1), (channels, 1, 1, 1)))
        below = build.node("Relu", depthwise(build, image, [[-1]]))
        return build.node("Add", build.node("Conv", below, gains, group=channels), image)
    name = depthwise(build, image)
    if node.op not in ("Max", "Min"):
        return build.again(node, {data.name: name})
    limits = {"min": -inf, "max": inf} | {"min" if node.op == "Max" else "max": constants[0].value().item()}
    if build.opset < 11:
        return build.node("Clip", name, **limits)
    bounds = (build.constant(role, np.array(each, np.float32)) for role, each in limits.items())
    return build.node("Clip", name, *bounds)


def _data_first(node: Node) -> list[Tensor]:
    return sorted(node.operands, key=lambda tensor: not tensor.is_data)
