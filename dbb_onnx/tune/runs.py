"""Runs: Convs that work on tensors in another form, with the elementwise nodes between them, which take any form."""

from collections.abc import Callable, Iterable

import numpy as np

from dbb_onnx.algebra import guess
from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Way, walk
from dbb_onnx.tune.alternative import Site


def runs(graph: Graph, is_core: Callable[[Node], bool], can_follow: Callable[[Node], bool]) -> Iterable[Site]:
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if is_core(node) or (any(tensor.producer in members for tensor in node.inputs) and can_follow(node)):
            members[node] = None
    found: set[Node] = set()
    for node in (node for node in members if node not in found):
        found.update(run := walk(node.outputs[0], Way.BOTH, members.__contains__).nodes)
        yield run


def is_elementwise(node: Node) -> bool:
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    return node.op in ELEMENTWISE - {"Cast"} and all(tensor.fact.shape is not None for tensor in tensors)


def depthwise(build: Builder, data: str, kernel: Iterable[Iterable[float]] = ((1,),), **attributes: list[int]) -> str:
    """The same kernel on each channel. It runs in the blocked layout and takes in an Add and an activation after it."""
    channels, taps = guess(build[data].fact.dims[1]), np.array(kernel, build[data].fact.numpy_type)
    weight = build.constant("taps", np.tile(taps, (channels, 1, 1, 1)))
    return build.node("Conv", data, weight, group=channels, **attributes)
