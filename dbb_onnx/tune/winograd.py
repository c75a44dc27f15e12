"""Runs of 3x3 Convs as Winograd's algorithm, in Gather and MatMul. Nodes between them keep its order of pixels."""

from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import guess, is_static
from dbb_onnx.algebra.window import Axis
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.passes.base import ANY_NODE, Pass
from dbb_onnx.tune.winograd_math import Rows, transformed, transforms

NARROWEST = 16  # channels; below that the transforms cost more than they save
MOST_STRIPS = 64
KEEP_ZERO = ("Relu", "LeakyRelu", "Tanh", "HardSwish", "Gelu", "Add", "Sub", "Mul")


class Variant(NamedTuple):
    tile: int
    strip: int = 0  # tiles that go through a layer together, to stay in cache; 0 for all
    split: bool = False  # a MatMul for each product, whose weight the runtime then packs once and not on each run


def is_winograd_conv(node: Node) -> bool:
    form = filter_form(node) if node.op == "Conv" and node.outputs[0].fact.dtype == TensorProto.FLOAT else None
    if form is None or not is_static(node.inputs[0].fact.dims):
        return False
    _, wiring, window, _ = form.terms[0].filter
    return (
        window == (Axis.padded(1, 1, 3),) * 2 and wiring.groups == 1 and min(wiring.fan_in, wiring.fan_out) >= NARROWEST
    )


def _works_on_rows(node: Node) -> bool:
    shape = node.outputs[0].fact.shape if node.outputs else None
    return node.op in KEEP_ZERO and all(tensor.is_data and tensor.fact.shape == shape for tensor in node.inputs)


def runs(graph: Graph) -> Iterator[list[Node]]:
    """Groups of nodes that hold such a Conv, and of which only the last is read from outside."""
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if is_winograd_conv(node) or (
            _works_on_rows(node) and any(tensor.producer in members for tensor in node.inputs)
        ):
            members[node] = None
    last: dict[Node, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(members):
        ends = {last.get(reader) for reader in node.outputs[0].readers}
        end = ends.pop() if len(ends) == 1 and not node.outputs[0].protected else None
        last[node] = end or node
        groups.setdefault(last[node], []).append(node)
    return (group[::-1] for group in reversed(groups.values()) if any(node.op == "Conv" for node in group))


def variants(run: list[Node]) -> list[Variant]:
    """Those worth timing. Many tiles want strips; with few, packing the weights is much of the work."""
    batch, channels, height, width = map(guess, run[-1].outputs[0].fact.dims)
    tiles = batch * height * width // 16
    if tiles > 400:
        return [Variant(4), Variant(4, max(128, tiles // MOST_STRIPS))]
    smaller = [Variant(tile, split=channels > 64) for tile in (3, 2) if tiles < 32]
    return [Variant(4), Variant(4, split=True), *smaller]


def signature(run: list[Node]) -> Hashable:
    return tuple((node.op, *(tensor.fact.shape for tensor in node.inputs)) for node in run)


def as_pass(choose: Callable[[list[Node]], Variant | None]) -> Pass:
    def rewriter(node: Node, graph: Graph) -> Rewrite | None:
        run = graph.memo(_runs_by_last_node).get(node)
        variant = choose(run) if run else None
        return _Writer(Builder(graph, node.outputs[0], run), variant).write(run) if run and variant else None

    return Pass("Winograd", "", rewriters={ANY_NODE: rewriter}, is_timed=True)


def _runs_by_last_node(graph: Graph) -> dict[Node, list[Node]]:
    return {run[-1]: run for run in runs(graph)}


class _Writer:
    def __init__(self, build: Builder, variant: Variant) -> None:
        self.build, self.variant = build, variant
        self.batch, _, *self.lengths = map(guess, build.tensor.fact.dims)
        self.plain = Rows.in_order(self.batch, *self.lengths)
        tiles = self.plain.tiles(variant.tile, 0).shape[1]
        edges = np.linspace(0, tiles, 1 + -(-tiles // (variant.strip or tiles))).astype(int)
        self.strips = [slice(*pair) for pair in pairwise(edges.tolist())]
        self.tiled = self.plain.tiled(variant.tile, self.strips)
        self.matrices: dict[Tensor, tuple[str, Rows]] = {}

    def write(self, run: list[Node]) -> Rewrite:
        build = self.build
        for node in run:
            if node.op == "Conv":
                name = self._conv(node)
            else:
                names = {tensor.name: self._in_tile_order(tensor) for tensor in node.inputs}
                name = build.repeat([node], node.inputs[0], names[node.inputs[0].name], names)
            self.matrices[node.outputs[0]] = name, self.tiled
        build.node("Transpose", self._gather(name, self.tiled.pixels), perm=[0, 3, 1, 2])
        return build.finish(channel_axis=None)  # after a ReLU, a channel's range says little of its rounding

    def _conv(self, node: Node) -> str:
        build, tile, form = self.build, self.variant.tile, filter_form(node)
        assert form is not None
        weight = transformed(form.terms[0].filter.weight.get(), tile)
        products, _, channels = weight.shape
        weights = [build.weight("weight", part) for part in (weight if self.variant.split else [weight])]
        bias = form.bias.get().value
        data, rows = self._matrix(node.inputs[0])
        forward, _, back = transforms(tile)

        results, tiles = [], rows.tiles(tile, 1)
        for strip in self.strips:
            count = strip.stop - strip.start
            name = self._transform(self._gather(data, tiles[:, strip]), forward, forward)
            if self.variant.split:
                name = self._products(name, count, weights, bias)
            else:
                name = build.node("MatMul", self._reshape(name, products, count, -1), *weights)
            name = self._transform(name, np.pad(back, [(0, 1), (0, 0)]), back)
            if form.biased and not self.variant.split:
                but_for_zeros = np.outer(np.arange(tile**2 + tile) < tile**2, bias)[:, None]
                name = build.node(
                    "Add", self._reshape(name, -1, count, channels), self._constant("bias", but_for_zeros, np.float32)
                )
            results.append(self._reshape(name, -1, channels))
        return build.node("Concat", *results, axis=0) if len(results) > 1 else results[0]

    def _transform(self, tiles: str, down: Array, across: Array) -> str:
        for matrix, outer in ((down, ()), (across, (len(down),))):
            lines = self._reshape(tiles, *outer, matrix.shape[1], -1)
            tiles = self.build.node("MatMul", self._constant("transform", matrix, np.float32), lines)
        return tiles

    def _products(self, data: str, count: int, weights: list[str], bias: Array) -> str:
        """One MatMul for each product. The one at the point (1, 1) reaches every output once, so it takes the bias."""
        build, parts = self.build, []
        data = self._reshape(data, len(weights), count, -1)
        for index, weight in enumerate(weights):
            part = self._gather(data, np.array(index))
            is_ones = index == self.variant.tile + 3
            parts.append(
                build.node("Gemm", part, weight, self._constant("bias", bias, np.float32))
                if is_ones
                else build.node("MatMul", part, weight)
            )
        return build.node("Concat", *parts, axis=0)

    def _matrix(self, tensor: Tensor) -> tuple[str, Rows]:
        if tensor not in self.matrices:
            channels = guess(tensor.fact.dims[1])
            rows = self._reshape(self.build.node("Transpose", tensor.name, perm=[0, 2, 3, 1]), -1, channels)
            zeros = self._constant("zeros", np.zeros((1, channels)), np.float32)
            self.matrices[tensor] = self.build.node("Concat", rows, zeros, axis=0), self.plain
        return self.matrices[tensor]

    def _in_tile_order(self, tensor: Tensor) -> str:
        name, rows = self._matrix(tensor)
        return name if rows is self.tiled else self._gather(name, self.tiled.taken_from(rows))

    def _gather(self, data: str, rows: Array) -> str:
        return self.build.node("Gather", data, self._constant("rows", rows, np.int32))

    def _reshape(self, data: str, *shape: int) -> str:
        return self.build.node("Reshape", data, self._constant("shape", np.array(shape), np.int64))

    def _constant(self, role: str, array: Array, dtype: type) -> str:
        return self.build.constant(role, array.astype(dtype))
