"""Walking and copying ONNX messages."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from dbb_onnx import limits
from dbb_onnx.errors import InputError

STANDARD_DOMAINS = ("", "ai.onnx")
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_PLAIN = frozenset({AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING})


def opset(model: ModelProto) -> int:
    """Of the standard domain, or zero."""
    return next((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), 0)


def bodies(node: NodeProto) -> list[GraphProto]:
    """The subgraphs in a node's attributes."""
    found: list[GraphProto] = []
    if node.op_type not in CONTROL_FLOW and not node.domain:
        return found
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


def graphs_in(top: GraphProto | FunctionProto, depth: int = 0) -> Iterator[GraphProto | FunctionProto]:
    """A graph or function, and every subgraph within it."""
    if depth > limits.NESTING:
        raise InputError(
            f"Subgraphs are nested more than {limits.NESTING} deep, which is the limit; flatten the model."
        )
    yield top
    for node in top.node:
        for body in bodies(node):
            yield from graphs_in(body, depth + 1)


def all_graphs(model: ModelProto) -> list[GraphProto | FunctionProto]:
    return [*graphs_in(model.graph), *(graph for function in model.functions for graph in graphs_in(function))]


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that a model stores, wherever it is."""
    pending: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for graph in pending:
        sparse: list[SparseTensorProto] = []
        if isinstance(graph, GraphProto):
            yield from graph.initializer
            sparse += graph.sparse_initializer
        for attribute in [attribute for node in graph.node for attribute in node.attribute]:
            if (kind := attribute.type) in _PLAIN or attribute.ref_attr_name:
                continue
            if kind == AttributeProto.TENSOR:
                yield attribute.t
            elif kind == AttributeProto.SPARSE_TENSOR:
                sparse.append(attribute.sparse_tensor)
            else:
                yield from attribute.tensors
                pending += [attribute.g] if kind == AttributeProto.GRAPH else attribute.graphs
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def inner_names(nodes: Iterable[NodeProto]) -> set[str]:
    """Those that their subgraphs define, at any depth."""
    inner = (graph for node in nodes for body in bodies(node) for graph in graphs_in(body))
    return set().union(*(defined_names(graph) for graph in inner if isinstance(graph, GraphProto)))


def defined_names(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    names.update(name for node in graph.node for name in node.output)
    return names


def free_names(body: GraphProto) -> list[str]:
    """The names that a subgraph reads from outside itself."""
    own = defined_names(body) | {""}
    read = [name for node in body.node for name in (*node.input, *captured_names(node))]
    return [name for name in dict.fromkeys((*read, *(value.name for value in body.output))) if name not in own]


def captured_names(node: NodeProto) -> list[str]:
    found = bodies(node)
    return list(dict.fromkeys(name for body in found for name in free_names(body))) if found else []


def renamed(nodes: Iterable[NodeProto], new_name: Callable[[str], str]) -> list[NodeProto]:
    """Copies in which every tensor has another name, in their subgraphs too."""
    holder = GraphProto(node=nodes)
    _rename_all(holder, new_name)
    return list(holder.node)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """In place, and in its subgraphs too."""
    if names:
        _rename_all(graph, lambda name: names.get(name, name))


def _rename_all(top: GraphProto, new_name: Callable[[str], str]) -> None:
    for graph in graphs_in(top):
        assert isinstance(graph, GraphProto)
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            value.name = new_name(value.name)  # type: ignore[attr-defined]
        for annotation in graph.quantization_annotation:
            annotation.tensor_name = new_name(annotation.tensor_name)
            for entry in annotation.quant_parameter_tensor_names:
                entry.value = new_name(entry.value)
        for node in graph.node:
            for side in (node.input, node.output):
                side[:] = [name and new_name(name) for name in side]


def copy_fields(source: Message, target: Message, skip: Collection[str]) -> None:
    """Copy a message without touching the fields in `skip`, which may be large."""
    for field in source.DESCRIPTOR.fields:
        if field.name in skip:
            continue
        value = getattr(source, field.name)
        if not field.has_presence:
            getattr(target, field.name).extend(value)
        elif source.HasField(field.name) and isinstance(value, Message):
            getattr(target, field.name).CopyFrom(value)
        elif source.HasField(field.name):
            setattr(target, field.name, value)
