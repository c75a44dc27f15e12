"""Carry a scale and shift across operators that it commutes with, and fold it into the Conv or Gemm beyond them."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.form import Form
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.facts import REALS
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form, filter_op
from dbb_onnx.linear.fused import fused_nodes
from dbb_onnx.linear.op import source_form
from dbb_onnx.passes.blocks.conv_bn import read_affine

# Given an affine of the first tensor, the same affine of the second, which is on the node's other side.
Carrier: TypeAlias = Callable[[Node, Affine, Tensor, Tensor], Affine]


def carry_back(carriers: Mapping[str, Carrier], node: Node, graph: Graph) -> Rewrite | None:
    path: list[Node] = []
    tensor = _operand(node)
    while tensor.only_reader and (maker := tensor.producer) and maker.op in carriers:
        if maker.obstacle:
            return None
        path.insert(0, maker)
        tensor = maker.inputs[0]
    last = tensor.producer if path and tensor.only_reader else None
    first = _operand(last).producer if last and _is_bias(last) and _operand(last).only_reader else last
    if not (first and last and (form := filter_form(first)) and (affine := _movable(node, graph))):
        return None
    if first is last and affine.scale is None and first.op == "MatMul":  # its bias would be an Add again
        return None
    for carrier in reversed(path):
        affine = carriers[carrier.op](carrier, affine, carrier.outputs[0], carrier.inputs[0])
    build = Builder(graph, node.outputs[0], [*dict.fromkeys((first, last)), *path, node])
    build.repeat(path, tensor, emit(affine.on(form if first is last else _biased(form, last)), build))
    return build.finish()


def carry_forward(carriers: Mapping[str, Carrier], node: Node, graph: Graph) -> Rewrite | None:
    path = [node]
    while (first := _next(path[-1])) and first.op in carriers:
        path.append(first)
    if not (path[1:] and first and (op := filter_op(first)) and op.layout and (affine := _movable(node, graph))):
        return None
    for carrier in path[1:]:
        affine = carriers[carrier.op](carrier, affine, carrier.inputs[0], carrier.outputs[0])
    bias = first.outputs[0].only_reader
    last = bias if first.op == "MatMul" and bias and _is_bias(bias) else first
    build = Builder(graph, last.outputs[0], [*path, *dict.fromkeys((first, last))])
    carried = build[build.repeat(path[1:], node.outputs[0], _operand(node).name)]
    carried.fact = first.inputs[0].fact
    form = op.apply(affine.on(source_form(carried, op.layout)))
    return build.finish(emit(form if first is last else _biased(form, last), build), channel_axis=form.layout[1])


def _operand(affine: Node) -> Tensor:
    return next((tensor for tensor in affine.inputs if tensor.is_data), affine.inputs[0])


def _next(node: Node) -> Node | None:
    """The one node that works on this one's result."""
    reader = node.outputs[0].only_reader
    return reader if reader and not reader.obstacle and reader.inputs[0] is node.outputs[0] else None


def _is_bias(node: Node) -> bool:
    """A MatMul has its bias in a node of its own."""
    shapes = [tensor.fact.dims for tensor in node.inputs if tensor.fact.constant] if node.op == "Add" else []
    return len(shapes) == 1 and len(shapes[0]) <= len(_operand(node).fact.shape or ()) and set(shapes[0][:-1]) <= {1}


def _biased(form: Form, add: Node) -> Form:
    found = read_affine(add)
    assert found is not None
    return found[1].on(form)


def _movable(node: Node, graph: Graph) -> Affine | None:
    output = node.outputs[0]
    if output.fact.dtype not in REALS or node in graph.memo(fused_nodes) or not (found := read_affine(node)):
        return None
    if not found[0].is_data or found[0].fact.shape != output.fact.dims:
        return None
    if any(reader.op == "MatMul" and all(tensor.is_data for tensor in reader.inputs) for reader in output.readers):
        raise Refusal("it is kept on purpose, as the scale of an attention product that runtimes fuse")
    return found[1]
