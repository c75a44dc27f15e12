"""Write chosen nodes and weights of a flat model in float16.

onnxruntime's converter clamps large weights, passes float16 between two nodes that stay float32, and reads no
external data.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from dbb_onnx.checks.given import required_inputs
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Context, Graph, Node, Tensor
from dbb_onnx.graph.constants import is_random
from dbb_onnx.graph.facts import SMALL
from dbb_onnx.graph.flat import all_nodes
from dbb_onnx.graph.operators import schema

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16
SIZE_READERS = ("Shape", "Size")


class Half(NamedTuple):
    """A node that can work in float16, with the positions of the inputs and outputs that then have that type."""

    node: Node
    inputs: list[int]
    outputs: list[int]
    names: list[str]  # of those tensors


def _is_quantized(node: Node) -> bool:
    """Its scales decide what it rounds to."""
    return "quantize" in node.kind.lower() or any(word in node.kind for word in ("QLinear", "NBits", "Integer"))


def as_half(node: Node) -> Half | None:
    """By the operator's schema. The types of its outputs must follow from those of its inputs."""
    if node.has_bodies or node.is_custom or node.obstacle or is_random(node) or _is_quantized(node):
        return None
    # This one's definition holds a float32 constant, so it is not valid in any other type.
    found = schema(node.op, node.context.opset) if node.op != "MeanVarianceNormalization" else None
    if not found or not all(tensor.fact.dtype for tensor in (*node.inputs, *node.outputs) if tensor.name):
        return None

    def free(tensors: Sequence[Tensor], formals: Sequence[defs.OpSchema.FormalParameter]) -> dict[int, str]:
        floats = [at for at, tensor in enumerate(tensors) if tensor.name and tensor.fact.dtype == FLOAT]
        chosen = {at: formals[min(at, len(formals) - 1)] for at in floats}
        return {at: formal.type_str for at, formal in chosen.items() if "tensor(float16)" in formal.types}

    inputs, outputs = free(node.inputs, found.inputs), free(node.outputs, found.outputs)
    if not outputs or not set(outputs.values()) <= set(inputs.values()):
        return None
    names = [*(node.inputs[at].name for at in inputs), *(node.outputs[at].name for at in outputs)]
    return Half(node, list(inputs), list(outputs), names)


def stored_floats(graph: Graph) -> dict[str, int]:
    """The float32 weights that something reads, with their numbers of elements."""
    own = (t for each in graph.with_subgraphs() for t in each.tensors.values() if t.stored is not None or t.producer)
    floats = (tensor for tensor in own if tensor.fact.dtype == FLOAT and tensor.fact.constant and tensor.readers)
    stored = (t for t in floats if not t.producer or (t.producer.op == "Constant" and "value" in t.producer.attributes))
    return {tensor.name: tensor.fact.elements for tensor in stored if not tensor.protected}


def may_store_as_half(weight: Tensor, reader: Node) -> bool:
    """For a reader that stays float32. Runtimes fold the Cast as they load the model."""
    return weight.fact.constant is not None and weight.fact.elements > SMALL and not _is_quantized(reader)


def converted(graph: Graph, halves: Sequence[Half], stored: Collection[str]) -> ModelProto:
    """A tensor that anything still needs in float32 keeps that type and its name, and gets a twin."""
    model = deepcopy(graph.context.model)
    _Writer(graph, halves, stored).write(model.graph, {})
    return model


class _Writer:
    def __init__(self, graph: Graph, halves: Sequence[Half], stored: Collection[str]) -> None:
        self.context, self.stored = graph.context, stored
        self.halves = {tuple(half.node.proto.output): half for half in halves}
        self.needed_whole = {t.name for each in graph.with_subgraphs() for t in each.tensors.values() if t.protected}
        for node in (node for node in all_nodes(graph) if node.op not in SIZE_READERS):
            half = self.halves.get(tuple(node.proto.output))
            self.needed_whole.update(t.name for at, t in enumerate(node.operands) if not (half and at in half.inputs))
        # An operand that has to be float32 by the schema, such as a Resize's scales, is not rounded either.
        operands = ((half, at, tensor) for half in halves for at, tensor in enumerate(half.node.operands))
        self.stored = set(stored) - {tensor.name for half, at, tensor in operands if at not in half.inputs}

    def write(self, graph: GraphProto, outer_twins: dict[str, str]) -> None:
        twins, nodes = dict(outer_twins), list[NodeProto]()  # for each tensor, the name of its float16 form

        def made_as_half(name: str) -> list[NodeProto]:
            twins[name] = self.context.fresh_name(f"{name}_float16") if name in self.needed_whole else name
            return [_cast(twins[name], name, FLOAT)] if name in self.needed_whole else []

        for tensor in (tensor for tensor in graph.initializer if tensor.name in self.stored):
            nodes += made_as_half(tensor.name)
            self._round(tensor, twins[tensor.name], may_park=not outer_twins)
        for node in graph.node:
            half, after = self.halves.get(tuple(node.output)), []
            for body in protos.bodies(node):
                self.write(body, twins | {"": ""})
            if node.op_type == "Constant" and node.output[0] in self.stored:
                after, half = made_as_half(node.output[0]), None
                node.output[0] = twins[node.output[0]]
                self._round(node.attribute[0].t, "", may_park=False)
            for at in half.inputs if half else ():
                if (name := node.input[at]) not in twins:
                    twins[name] = self.context.fresh_name(f"{name}_float16")
                    nodes.append(_cast(name, twins[name], FLOAT16))
                node.input[at] = twins[name]
            for at in half.outputs if half else ():
                after += made_as_half(node.output[at])
                node.output[at] = twins[node.output[at]]
            nodes += [node, *after]
        for value in (value for value in graph.value_info if twins.get(value.name) == value.name):
            value.type.tensor_type.elem_type = FLOAT16
        del graph.node[:]
        graph.node.extend(nodes)

    def _round(self, tensor: TensorProto, name: str, may_park: bool) -> None:
        values = self.context.storage.read(tensor).astype(np.float16)
        parked = self.context.storage.parked(values) if may_park else None
        tensor.CopyFrom(numpy_helper.from_array(values) if parked is None else parked)
        tensor.name = name


def with_half_interface(model: ModelProto, wide: Collection[str]) -> tuple[ModelProto, list[str]]:
    """Also returns the float32 inputs and outputs that stay, because they are `wide`."""
    model, fresh_name = deepcopy(model), Context(model, Storage()).fresh_name
    inputs, outputs = (
        [value for value in side if value.type.tensor_type.elem_type == FLOAT]
        for side in (required_inputs(model), model.graph.output)
    )
    names = dict.fromkeys(value.name for value in (*inputs, *outputs))
    inner = {name: fresh_name(f"{name}_float32") for name in names if name not in wide}
    outer = {new: old for old, new in inner.items()}
    protos.rename(model.graph, inner)
    first = [_cast(outer[value.name], value.name, FLOAT) for value in inputs if value.name in outer]
    given = {value.name for value in inputs}
    last = [_cast(v.name, outer[v.name], FLOAT16) for v in outputs if v.name in outer and v.name not in given]
    for value in (value for value in (*inputs, *outputs) if value.name in outer):
        value.name, value.type.tensor_type.elem_type = outer[value.name], FLOAT16
    nodes = [*first, *model.graph.node, *last]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model, [name for name in names if name in wide]


def _cast(source: str, target: str, dtype: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=dtype)
