"""Cut a graph to new inputs and outputs.

`onnx.utils.Extractor` would drop the model's metadata, and needs every size inferred beforehand.
"""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from difflib import get_close_matches

from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from dbb_onnx import runtime
from dbb_onnx.checks.cuts import exposing
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.loading import Loader
from dbb_onnx.graph import Graph


def cut(graph: Graph, starts: Sequence[str], ends: Sequence[str]) -> ModelProto:
    """Without `ends`, the outputs stay. The old inputs stay as far as they are still read."""
    source, whole = graph.context.model, graph.proto
    _check_names(whole, starts, ends)
    ends = ends or [value.name for value in whole.output]
    needed = _needed(whole, starts, ends)
    for name in (name for name in starts if name not in needed):
        raise InputError(f"No output depends on '{name}' once the graph is cut; drop it from --from, or change --to.")

    model = ModelProto()
    protos.copy_fields(source, model, {"graph", "training_info"})
    lists = {"node", "input", "output", "initializer", "sparse_initializer", "value_info", "quantization_annotation"}
    part, inner = model.graph, needed - set(starts)
    protos.copy_fields(whole, part, lists)
    told = _as_onnxruntime_tells(graph, [*starts, *ends])
    part.input.extend(told.get(name) or _declaration(graph, name) for name in starts)
    part.input.extend(value for value in whole.input if value.name in inner)
    part.output.extend(told.get(name) or _declaration(graph, name) for name in ends)
    part.value_info.extend(value for value in whole.value_info if value.name in inner and value.name not in ends)
    part.sparse_initializer.extend(each for each in whole.sparse_initializer if each.values.name in inner)
    part.quantization_annotation.extend(each for each in whole.quantization_annotation if each.tensor_name in needed)
    for tensor in (tensor for tensor in whole.initializer if tensor.name in inner):
        part.initializer.add().CopyFrom(tensor)
    part.node.extend(node for node in whole.node if not inner.isdisjoint(node.output))
    for node in part.node:  # one that is needed for its other outputs must not write a new input
        node.output[:] = [graph.context.fresh_name(name) if name in starts else name for name in node.output]
    return model


def _check_names(graph: GraphProto, starts: Sequence[str], ends: Sequence[str]) -> None:
    names = protos.defined_names(graph) - {""}
    for name in (name for name in (*starts, *ends) if name not in names):
        written = [node.output[0] for node in graph.node if node.name == name and node.output]
        hint = "".join(f"; did you mean '{match}'?" for match in written[:1] or get_close_matches(name, names, 1))
        raise InputError(f"The main graph has no tensor named '{name}' to cut at{hint or '.'}")
    for name in (name for name in starts if name in (ends or [value.name for value in graph.output])):
        raise InputError(f"'{name}' would be both an input and an output; cut somewhere else.")


def _needed(graph: GraphProto, starts: Collection[str], ends: Sequence[str]) -> set[str]:
    makers = {name: node for node in graph.node for name in node.output}
    needed, pending = set(), list(ends)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            if name in makers and name not in starts:
                pending += [*makers[name].input, *protos.captured_names(makers[name])]
    return needed


def _as_onnxruntime_tells(graph: Graph, names: Sequence[str]) -> dict[str, ValueInfoProto]:
    """For tensors whose rank we do not know, as behind its own operators."""
    declared = {value.name for value in (*graph.proto.input, *graph.proto.output)}
    if not (unknown := [name for name in names if name not in declared and graph.tensors[name].fact.shape is None]):
        return {}
    exposed = exposing(graph.context.model, unknown)
    with suppress(runtime.RunError), Loader() as loader:
        model, folder = loader.enter_context(loader.loadable(exposed, graph.context.storage))
        with closing(runtime.Session(model, data_folder=folder)) as session:
            return {value.name: value for value in session.declarations() if value.name in unknown}
    return {}


def _declaration(graph: Graph, name: str) -> ValueInfoProto:
    """A size that is an input's has that size's name."""
    for value in (value for value in (*graph.proto.input, *graph.proto.output) if value.name == name):
        return value
    fact = graph.tensors[name].fact
    if not fact.dtype:
        raise InputError(f"The type of '{name}' is unknown, or is not a tensor's; cut somewhere else.")
    size_names = {
        size: dim.dim_param or None
        for value in graph.proto.input
        for size, dim in zip(graph.tensors[value.name].fact.shape or (), value.type.tensor_type.shape.dim, strict=False)
    }
    dims = [size if isinstance(size, int) else size_names.get(size) for size in fact.shape or ()]
    return helper.make_tensor_value_info(name, fact.dtype, None if fact.shape is None else dims)
