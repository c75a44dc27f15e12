"""Write chosen nodes of a main graph in float16.

onnxruntime's converter clamps large weights, passes float16 between two nodes that stay float32, and reads no
external data.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.graph.constants import is_random

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16
QUANTIZING = ("QuantizeLinear", "DequantizeLinear", "QLinearMatMul")  # their scales decide what they round to


class Half(NamedTuple):
    """A node that can work in float16, with the positions of the inputs and outputs that then have that type."""

    node: Node
    inputs: list[int]
    outputs: list[int]

    @property
    def tensors(self) -> list[Tensor]:
        return [*(self.node.inputs[at] for at in self.inputs), *(self.node.outputs[at] for at in self.outputs)]


def computes_floats(node: Node) -> bool:
    """On the data. Sizes that are worked out in floats must stay exact."""
    return any(tensor.is_data and tensor.fact.dtype == FLOAT for tensor in node.outputs)


def as_half(node: Node, opset: int) -> Half | None:
    """By the operator's schema. The types of its outputs must follow from those of its inputs."""
    if node.call or node.has_bodies or node.is_custom or node.obstacle or is_random(node) or node.op in QUANTIZING:
        return None
    if not defs.has(node.op, opset) or not all(t.fact.dtype for t in (*node.inputs, *node.outputs) if t.name):
        return None
    schema = defs.get_schema(node.op, opset)

    def free(tensors: Sequence[Tensor], formals: Sequence[defs.OpSchema.FormalParameter]) -> dict[int, str]:
        floats = {at: formals[min(at, len(formals) - 1)] for at, t in enumerate(tensors) if t.fact.dtype == FLOAT}
        return {at: formal.type_str for at, formal in floats.items() if "tensor(float16)" in formal.types}

    inputs, outputs = free(node.inputs, schema.inputs), free(node.outputs, schema.outputs)
    if not outputs or not set(outputs.values()) <= set(inputs.values()):
        return None
    return Half(node, list(inputs), list(outputs))


def converted(graph: Graph, halves: Sequence[Half]) -> ModelProto:
    """A tensor that anything still needs in float32 keeps that type and its name, and gets a twin."""
    model = deepcopy(graph.context.model)
    chosen = {half.node: half for half in halves}

    def is_read_as_half(tensor: Tensor, node: Node) -> bool:
        positions = {at for at, each in enumerate(node.inputs) if each is tensor}
        return positions <= set(chosen[node].inputs) if node in chosen else node.op == "Shape" and not node.call

    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "Constant" and not node.domain):
        stored.update((node.output[0], attribute.t) for attribute in node.attribute if attribute.name == "value")
    retyped = {
        tensor.name
        for tensor in {tensor for half in halves for tensor in half.tensors}
        if (tensor.name in stored or _is_written_as_half(tensor, chosen))
        and not tensor.protected
        and all(is_read_as_half(tensor, reader) for reader in tensor.readers)
    }
    for name in retyped & stored.keys():
        values = graph.context.storage.read(stored[name]).astype(np.float16)
        stored[name].CopyFrom(numpy_helper.from_array(values, stored[name].name))
    for value in (value for value in (*model.graph.value_info, *model.graph.input) if value.name in retyped):
        value.type.tensor_type.elem_type = FLOAT16

    twins, nodes = {name: name for name in retyped}, []
    for node, half in _paired(model, halves):
        for at in half.inputs if half else ():
            if (name := node.input[at]) not in twins:
                twins[name] = graph.context.fresh_name(f"{name}_float16")
                nodes.append(_cast(name, twins[name], FLOAT16))
            node.input[at] = twins[name]
        nodes.append(node)
        for at in half.outputs if half else ():
            if (name := node.output[at]) not in twins:
                node.output[at] = twins[name] = graph.context.fresh_name(f"{name}_float16")
                nodes.append(_cast(twins[name], name, FLOAT))
    return _with_nodes(model, nodes)


def simulated(graph: Graph, halves: Sequence[Half]) -> ModelProto:
    """In float32, but rounded wherever `converted` has float16. The CPU provider skips most of that rounding."""
    model, nodes = deepcopy(graph.context.model), list[NodeProto]()
    rounded: dict[str, str] = {}
    fresh = graph.context.fresh_name

    def add_rounding(source: str, target: str) -> None:
        narrow = fresh("narrow")
        nodes.extend([_cast(source, narrow, FLOAT16), _cast(narrow, target, FLOAT)])

    for node, half in _paired(model, halves):
        for at in half.inputs if half else ():
            if (name := node.input[at]) not in rounded:
                rounded[name] = fresh("rounded")
                add_rounding(name, rounded[name])
            node.input[at] = rounded[name]
        nodes.append(node)
        for at in half.outputs if half else ():
            name, node.output[at] = node.output[at], fresh("exact")
            rounded[name] = name
            add_rounding(node.output[at], name)
    return _with_nodes(model, nodes)


def _is_written_as_half(tensor: Tensor, chosen: dict[Node, Half]) -> bool:
    node = tensor.producer
    return node is not None and node in chosen and node.outputs.index(tensor) in chosen[node].outputs


def _paired(model: ModelProto, halves: Sequence[Half]) -> list[tuple[NodeProto, Half | None]]:
    by_outputs = {tuple(half.node.proto.output): half for half in halves}
    return [(node, by_outputs.get(tuple(node.output))) for node in model.graph.node]


def _cast(source: str, target: str, dtype: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=dtype)


def _with_nodes(model: ModelProto, nodes: Sequence[NodeProto]) -> ModelProto:
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
