"""Drop doc strings, and all metadata but the model's own."""

from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, ModelProto

from dbb_onnx.files import protos


def strip(model: ModelProto) -> int:
    """In place. Returns about how many bytes went."""
    removed = len(model.doc_string)
    model.ClearField("doc_string")
    for part in _parts(model):
        removed += len(part.doc_string)
        part.ClearField("doc_string")
        if entries := getattr(part, "metadata_props", None):
            removed += sum(entry.ByteSize() for entry in entries)
            part.ClearField("metadata_props")
    return removed


def _parts(model: ModelProto) -> Iterator[Any]:
    yield from protos.tensors(model)
    for graph in protos.all_graphs(model):
        yield from (graph, *graph.node, *graph.value_info)
        yield from (attribute for node in graph.node for attribute in node.attribute)
        if isinstance(graph, GraphProto):
            yield from (*graph.input, *graph.output)
