"""Runs: Convs that work on tensors in another form, with the pointwise nodes between them, which take any form."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from dbb_onnx.algebra.size import guess
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.operators import POINTWISE
from dbb_onnx.tune.alternative import Site
from dbb_onnx.tune.sets import Sets

Held = TypeVar("Held")


def runs(graph: Graph, is_core: Callable[[Node], bool], can_follow: Callable[[Node], bool]) -> Iterable[Site]:
    sets, members = Sets(), dict[Node, None]()
    for node in graph.nodes:
        inner = [tensor for tensor in node.inputs if tensor.producer in members]
        if is_core(node) or (inner and can_follow(node)):
            members[node] = None
            sets.join(node.outputs[0], inner)
    found = defaultdict(list)
    for node in members:
        found[sets[node.outputs[0]]].append(node)
    return found.values()


def is_pointwise(node: Node) -> bool:
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    return node.op in POINTWISE - {"Cast"} and not node.obstacle and all(t.fact.shape is not None for t in tensors)


class RunWriter(Generic[Held]):
    """A tensor is put into the form when a node of the run first reads it, and taken out if another node does."""

    def __init__(self, build: Builder) -> None:
        self.build, self._held, self._left = build, dict[Tensor, Held](), dict[Tensor, str]()
        self._made = {node.outputs[0] for node in build.replaced}

    def write(self) -> Rewrite:
        run, results = set(self.build.replaced), {}
        for node in self.build.replaced:
            result = node.outputs[0]
            self._held[result] = self.conv(node) if node.op == "Conv" else self.pointwise(node)
            if result.protected or not run.issuperset(result.readers):
                results[result] = self.whole(result)
        # After a ReLU, a channel's range says little of its rounding.
        return self.build.finish(results, channel_axis=None)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._made

    def __getitem__(self, tensor: Tensor) -> Held:
        if tensor not in self._held:
            self._held[tensor] = self.enter(tensor)
        return self._held[tensor]

    def whole(self, tensor: Tensor) -> str:
        """In its usual form."""
        if tensor in self._made and tensor not in self._left:
            name = self._left[tensor] = self.leave(self._held[tensor])
            self.build[name].fact = tensor.fact  # inference cannot follow a Slice to a symbolic size
        return self._left.get(tensor, tensor.name)

    def enter(self, tensor: Tensor) -> Held:
        raise NotImplementedError

    def conv(self, node: Node) -> Held:
        raise NotImplementedError

    def pointwise(self, node: Node) -> Held:
        raise NotImplementedError

    def leave(self, held: Held) -> str:
        raise NotImplementedError


def depthwise(build: Builder, data: str, kernel: Iterable[Iterable[float]] = ((1,),), **attributes: list[int]) -> str:
    """The same kernel on each channel. It runs in the blocked layout and takes in an Add and an activation after it."""
    channels, taps = guess(build[data].fact.dims[1]), np.array(kernel, build[data].fact.numpy_type)
    weight = build.constant("taps", np.tile(taps, (channels, 1, 1, 1)))
    return build.node("Conv", data, weight, group=channels, **attributes)
