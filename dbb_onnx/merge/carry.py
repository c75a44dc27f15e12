"""Carry a scale and shift across operators that it commutes with, to a Conv or Gemm that it can then fold into."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.constants import MALFORMED
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.emit import emit
from dbb_onnx.merge.fused import fused_nodes
from dbb_onnx.passes.base import Link, source_form
from dbb_onnx.passes.conv_bn import AFFINE_OPS, read_affine
from dbb_onnx.passes.kernels import filter_link

# Given an affine of the first tensor, the same affine of the second, which is on the node's other side.
Carrier: TypeAlias = Callable[[Node, Affine, Tensor, Tensor], Affine]
LONGEST_CARRY = 8


def carry_affines(graph: Graph, carriers: Mapping[str, Carrier], forward: bool) -> Iterator[Rewrite]:
    """Backward where that reaches a filter; otherwise, if allowed, forward."""
    fused, taken = fused_nodes(graph), set[Node]()
    for node in graph.nodes:
        if node.op not in AFFINE_OPS or node in fused or node.outputs[0].fact.dtype not in REALS:
            continue
        for move in (_backward, _forward)[: 1 + forward]:
            with suppress(Refusal, *MALFORMED):
                rewrite = move(graph, node, carriers)
                if rewrite and taken.isdisjoint(rewrite.replaced):
                    taken.update(rewrite.replaced)
                    yield rewrite


def _backward(graph: Graph, node: Node, carriers: Mapping[str, Carrier]) -> Rewrite | None:
    tensor = next(tensor for tensor in node.inputs if tensor.is_data or tensor is node.inputs[-1])
    path: list[Node] = []
    while tensor.only_reader and (maker := tensor.producer) and maker.op in carriers and len(path) < LONGEST_CARRY:
        path.insert(0, maker)
        tensor = maker.inputs[0]
    if not (path and tensor.only_reader and (link := _filter_behind(tensor)) and link.layout):
        return None
    affine = _movable(node)
    for carrier in reversed(path):
        affine = carriers[carrier.op](carrier, affine, carrier.outputs[0], carrier.inputs[0])
    build = Builder(graph, node.outputs[0], [*path, node])
    build.repeat(path, tensor, emit(affine.on(source_form(tensor, link.layout)), build))
    return build.finish()


def _forward(graph: Graph, node: Node, carriers: Mapping[str, Carrier]) -> Rewrite | None:
    tensor = node.outputs[0]
    path: list[Node] = []
    while (
        (reader := tensor.only_reader)
        and reader.inputs[0] is tensor
        and reader.op in carriers
        and len(path) < LONGEST_CARRY
    ):
        path.append(reader)
        tensor = reader.outputs[0]
    if not (path and reader and reader.inputs[0] is tensor and (link := filter_link(reader)) and link.layout):
        return None
    affine = _movable(node)
    for carrier in path:
        affine = carriers[carrier.op](carrier, affine, carrier.inputs[0], carrier.outputs[0])
    build = Builder(graph, tensor, [node, *path])
    carried = Tensor(
        build.repeat(path, node.outputs[0], next(operand.name for operand in node.inputs if operand.is_data))
    )
    carried.fact = tensor.fact
    form = affine.on(source_form(carried, link.layout))
    link.apply(form)  # refuses a shift before padding
    emit(form, build)
    return build.finish()


def _movable(node: Node) -> Affine:
    found, output = read_affine(node), node.outputs[0]
    if not found or not found[0].is_data or found[0].fact.shape != output.fact.dims:
        raise Refusal("it is not a scale and shift")
    if any(reader.op == "MatMul" and all(tensor.is_data for tensor in reader.inputs) for reader in output.readers):
        raise Refusal("runtimes fuse the scale of attention by themselves")
    return found[1]


def _filter_behind(tensor: Tensor) -> Link | None:
    """The filter that makes a tensor. A MatMul has its bias in a node of its own."""
    node = tensor.producer
    if node and node.op == "Add" and (found := read_affine(node)) and found[0].only_reader:
        node = found[0].producer
    return filter_link(node)
