"""Write chosen nodes of a main graph in float16.

onnxruntime's converter clamps large weights, passes float16 between two nodes that stay float32, and reads no
external data.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.graph.constants import is_random
from dbb_onnx.graph.operators import schema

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
    if not (found := schema(node.op, opset)) or not all(t.fact.dtype for t in (*node.inputs, *node.outputs) if t.name):
        return None

    def free(tensors: Sequence[Tensor], formals: Sequence[defs.OpSchema.FormalParameter]) -> dict[int, str]:
        floats = {at: formals[min(at, len(formals) - 1)] for at, t in enumerate(tensors) if t.fact.dtype == FLOAT}
        return {at: formal.type_str for at, formal in floats.items() if "tensor(float16)" in formal.types}

    inputs, outputs = free(node.inputs, found.inputs), free(node.outputs, found.outputs)
    if not outputs or not set(outputs.values()) <= set(inputs.values()):
        return None
    return Half(node, list(inputs), list(outputs))


def converted(graph: Graph, halves: Sequence[Half], is_simulated: bool = False) -> ModelProto:
    """A tensor that anything still needs in float32 keeps that type and its name, and gets a twin.

    If it `is_simulated`, each node works in float32 between Casts. The CPU provider otherwise skips most rounding.
    """
    model = deepcopy(graph.context.model)
    chosen = {half.node: half for half in halves}

    def is_read_as_half(tensor: Tensor, node: Node) -> bool:
        positions = {at for at, each in enumerate(node.inputs) if each is tensor}
        return positions <= set(chosen[node].inputs) if node in chosen else node.op == "Shape" and not node.call

    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "Constant" and not node.domain):
        stored.update((node.output[0], attribute.t) for attribute in node.attribute if attribute.name == "value")
    written = {half.node.outputs[at].name for half in halves for at in half.outputs}
    retyped = {
        tensor.name
        for tensor in {tensor for half in halves for tensor in half.tensors}
        if (tensor.name in stored or tensor.name in written)
        and not tensor.protected
        and all(is_read_as_half(tensor, reader) for reader in tensor.readers)
    }
    for name in retyped & stored.keys():
        values = graph.context.storage.read(stored[name]).astype(np.float16)
        stored[name].CopyFrom(numpy_helper.from_array(values, stored[name].name))
    for value in (value for value in (*model.graph.value_info, *model.graph.input) if value.name in retyped):
        value.type.tensor_type.elem_type = FLOAT16

    twins, nodes, fresh = {name: name for name in retyped}, list[NodeProto](), graph.context.fresh_name
    by_outputs = {tuple(half.node.proto.output): half for half in halves}
    for node in model.graph.node:
        if not (half := by_outputs.get(tuple(node.output))):
            nodes.append(node)
            continue
        widenings = []
        for at in half.inputs:
            if (name := node.input[at]) not in twins:
                twins[name] = fresh(f"{name}_float16")
                nodes.append(_cast(name, twins[name], FLOAT16))
            node.input[at] = twins[name]
        for at in half.outputs:
            if (name := node.output[at]) not in twins:
                node.output[at] = twins[name] = fresh(f"{name}_float16")
                widenings.append(_cast(twins[name], name, FLOAT))
        nodes += [*(_between_casts(node, half, fresh) if is_simulated else [node]), *widenings]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _between_casts(node: NodeProto, half: Half, fresh: Callable[[str], str]) -> list[NodeProto]:
    before = [_cast(node.input[at], fresh("rounded"), FLOAT) for at in half.inputs]
    after = [_cast(fresh("exact"), node.output[at], FLOAT16) for at in half.outputs]
    for at, cast in zip(half.inputs, before, strict=True):
        node.input[at] = cast.output[0]
    for at, cast in zip(half.outputs, after, strict=True):
        node.output[at] = cast.input[0]
    return [*before, node, *after]


def _cast(source: str, target: str, dtype: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=dtype)
