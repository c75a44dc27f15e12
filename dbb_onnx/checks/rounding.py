"""float16 as a GPU rounds it. The CPU provider works in float32 from node to node, and so skips most rounding."""

from collections.abc import Container
from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Graph
from dbb_onnx.graph.flat import flattened

UNROUNDED = " before rounding"  # ends the name of what a node computes


def as_on_a_gpu(model: ModelProto, storage: Storage) -> ModelProto:
    """Each node computes in float32, and each float16 tensor is rounded."""
    flat = flattened(model, storage)
    tensors = (tensor for graph in Graph.of(flat, storage).with_subgraphs() for tensor in graph.tensors.values())
    return with_rounding(flat, {tensor.name for tensor in tensors if tensor.fact.dtype == TensorProto.FLOAT16})


def with_rounding(flat: ModelProto, names: Container[str]) -> ModelProto:
    """A copy in which these tensors are float32, and have values that float16 can hold."""
    model = deepcopy(flat)
    stored = {tensor.name for tensor in model.graph.initializer}
    given = {value.name: f"{value.name} once rounded" for value in model.graph.input if value.name in names}
    given = {name: new for name, new in given.items() if name not in stored}
    protos.rename(model.graph, given)
    for graph in reversed(list(protos.graphs_in(model.graph))):
        assert isinstance(graph, GraphProto)
        _round_within(graph, names, given if graph is model.graph else {})
    return model


def _round_within(graph: GraphProto, names: Container[str], given: dict[str, str]) -> None:
    old_names, stored = {new: old for old, new in given.items()}, {tensor.name for tensor in graph.initializer}
    nodes = [node for old, new in given.items() for node in _rounded(old, new)]
    for value in (*graph.input, *graph.output):
        if value.name in old_names or (value.name in stored and value.name in names and value in graph.input):
            value.name = old_names.get(value.name, value.name + UNROUNDED)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in old_names or (value.name in names and value.name not in given):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in (tensor for tensor in graph.initializer if tensor.name in names):
        nodes += _rounded(tensor.name + UNROUNDED, tensor.name)
        tensor.name += UNROUNDED
    for node in graph.node:
        own = [name for name in node.output if name in names]
        node.output[:] = [name + UNROUNDED if name in own else name for name in node.output]
        nodes += [node, *(cast for name in own for cast in _rounded(name + UNROUNDED, name))]
    del graph.node[:]
    graph.node.extend(nodes)


def _rounded(source: str, result: str) -> list[NodeProto]:
    half = f"{result} in float16"
    return [
        helper.make_node("Cast", [source], [half], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [half], [result], to=TensorProto.FLOAT),
    ]
