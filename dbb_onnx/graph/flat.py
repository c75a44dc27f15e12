"""A model without function calls, in which each name means one tensor."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto

from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.context import Context
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.view import Graph


def flattened(model: ModelProto, storage: Storage) -> ModelProto:
    """A copy, with its nodes in order. A call that cannot stand in the main graph stays."""
    graph = Graph.of(model, storage)
    _open_calls(graph)
    return with_unique_names(graph.to_model())


def _open_calls(graph: Graph) -> bool:
    calls = [node for node in graph.nodes if node.call]
    for node in calls:
        node.touch()
    return graph.rewrite_bodies(_open_calls) or bool(calls)


def with_unique_names(model: ModelProto) -> ModelProto:
    """In place. The main graph keeps its names."""
    seen, fresh_name = set[str](), Context(model, Storage()).fresh_name
    for graph in protos.graphs_in(model.graph):
        assert isinstance(graph, GraphProto)
        if clashes := sorted((protos.defined_names(graph) & seen) - {""}):
            protos.rename(graph, {name: fresh_name(name) for name in clashes})
        seen |= protos.defined_names(graph)
    return model


def all_nodes(graph: Graph) -> Iterator[Node]:
    """In order, with the nodes of a subgraph just before its owner."""
    for node in graph.nodes:
        for body in graph.bodies(node):
            yield from all_nodes(body)
        yield node
