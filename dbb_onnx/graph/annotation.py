"""Write the shapes that we know as `value_info`, so that viewers show them."""

from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest

from onnx import GraphProto, ValueInfoProto, helper

from dbb_onnx.algebra import Dim, Size, is_static
from dbb_onnx.files import protos
from dbb_onnx.graph.disputes import held
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.view import Graph

FREE_BYTES, FREE_SHARE = 4096, 0.004
OUR_SIZES = "dbb_onnx_size_"


def annotate(graph: Graph, target: GraphProto, sizes: Callable[[], tuple[int, int]]) -> None:
    """`sizes` gives the input's bytes and the output's so far. Shapes are left out if they would bloat the file."""
    names, declared = _names_of_sizes(graph), {value.name: value for value in target.value_info}
    # A subgraph may have a tensor of its own with the same name, and ONNX would hold the shape against that one.
    skipped, new = {value.name for value in target.output} | protos.inner_names(target.node), []
    skipped |= {tensor.name for tensor in held(graph)}
    for name in (name for node in target.node for name in node.output if name and name not in skipped):
        fact = graph.tensors[name].fact
        if name in declared:
            _correct(declared[name], fact)
        elif fact.dtype and fact.shape is not None:
            dims = [dim if isinstance(dim, int) else names.get(dim) for dim in fact.shape]
            new.append(helper.make_tensor_value_info(name, fact.dtype, dims))
    if (added := sum(value.ByteSize() + 3 for value in new)) > FREE_BYTES:
        before, after = sizes()
        if added > max(before - after, FREE_SHARE * after):
            return
    target.value_info.extend(new)


def _names_of_sizes(graph: Graph) -> dict[Dim, str]:
    """Runtimes share memory between tensors whose sizes have one name, so it is passed on only if it means one size."""
    meanings: dict[str, set[Dim | None]] = defaultdict(set)
    for value in (*graph.proto.input, *graph.proto.output, *graph.proto.value_info):
        if value.name in graph.tensors:
            labels = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
            for label, size in zip_longest(labels, graph.tensors[value.name].fact.shape or ()):
                meanings[label].add(size)
    inputs = (dim.dim_param for value in graph.proto.input for dim in value.type.tensor_type.shape.dim)
    return {size: name for name in inputs if name and len(meanings[name]) == 1 for size in meanings[name] if size}


def _correct(value: ValueInfoProto, fact: Fact) -> None:
    dims = value.type.tensor_type.shape.dim
    if len(dims) == len(fact.shape or ()):
        for dim, size in zip(dims, fact.shape or (), strict=True):
            if isinstance(size, int):
                dim.dim_value = size


def name_equal_sizes(graph: Graph, target: GraphProto) -> None:
    """Declare that the operands of a sum have one shape. onnxruntime puts an Add into a Conv only if it can tell."""
    if held(graph):
        return
    declared, names = {value.name: value for value in target.value_info}, _names_of_sizes(graph)
    for dim in (dim for value in target.value_info for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param.startswith(OUR_SIZES):  # from an earlier call, which numbered them its own way
            dim.Clear()
    for node in (node for node in graph.nodes if node.op in ("Add", "Mul", "Sum") and not node.in_call):
        shape = node.outputs[0].fact.shape
        if not shape or is_static(shape) or any(tensor.fact.shape != shape for tensor in node.inputs):
            continue
        for size in (size for size in shape if isinstance(size, Size) and size not in names):
            names[size] = f"{OUR_SIZES}{len(names)}"
        dims = [size if isinstance(size, int) else names[size] for size in shape]
        for tensor in node.inputs:
            if not tensor.producer or tensor.protected or tensor.name in graph.inner_names:
                continue
            value = declared.get(tensor.name) or declared.setdefault(tensor.name, target.value_info.add())
            value.CopyFrom(helper.make_tensor_value_info(tensor.name, tensor.fact.dtype, dims))
