"""Equivalent copies of models that a provider cannot run as they stand."""

from collections.abc import Collection, Mapping
from copy import deepcopy

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dbb_onnx.algebra import Array, guess
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS, Graph, InputShapes
from dbb_onnx.graph.windows import read_window

# The CPU provider has a Conv for neither.
UNSUPPORTED_TYPES: dict[int, str] = {TensorProto.BFLOAT16: "bfloat16", TensorProto.DOUBLE: "float64"}


def as_float32(model: ModelProto, storage: Storage, types: Collection[int]) -> ModelProto:
    copy = deepcopy(model)
    for tensor in protos.tensors(copy):
        if tensor.data_type in types:
            tensor.CopyFrom(numpy_helper.from_array(storage.read(tensor).astype(np.float32), tensor.name))
    for graph in protos.all_graphs(copy):
        declared = [*graph.value_info, *((*graph.input, *graph.output) if isinstance(graph, GraphProto) else ())]
        for value in declared:
            kind = value.type
            while (holder := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, holder).elem_type
            if kind.tensor_type.elem_type in types:
                kind.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.i in types:
                attribute.i = TensorProto.FLOAT
    return copy


def feed_as_float32(feed: Mapping[str, Array], types: Collection[int]) -> dict[str, Array]:
    dtypes = [helper.tensor_dtype_to_np_dtype(dtype) for dtype in types]
    wanted = {name for name, array in feed.items() if isinstance(array, np.ndarray) and array.dtype in dtypes}
    return {name: array.astype(np.float32, copy=False) if name in wanted else array for name, array in feed.items()}


def feed_as_declared(feed: Mapping[str, Array], model: ModelProto) -> dict[str, Array]:
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    reals = {name: helper.tensor_dtype_to_np_dtype(dtype) for name, dtype in types.items() if dtype in REALS}
    return {name: array.astype(reals[name], copy=False) if name in reals else array for name, array in feed.items()}


def has_same_with_dilation(node: NodeProto) -> bool:
    attributes = {attribute.name: attribute for attribute in node.attribute if node.op_type == "Conv"}
    if not attributes.keys() >= {"auto_pad", "dilations"}:
        return False
    return attributes["auto_pad"].s.startswith(b"SAME") and max(attributes["dilations"].ints, default=1) > 1


def with_explicit_pads(model: ModelProto, storage: Storage, shapes: InputShapes) -> ModelProto:
    """Valid at these input shapes only."""
    graph = Graph.of(deepcopy(model), storage, shapes)
    for node in (node for each in graph.with_subgraphs() for node in each.nodes):
        if has_same_with_dilation(node.proto):
            window = read_window(node, lengths=tuple(map(guess, node.inputs[0].fact.dims[2:])))
            before, after = zip(*(axis.pads for axis in window), strict=True)
            kept = [attribute for attribute in node.proto.attribute if attribute.name not in ("auto_pad", "pads")]
            node.proto.ClearField("attribute")
            node.proto.attribute.extend([*kept, helper.make_attribute("pads", [*before, *after])])
            node.touch()
    return graph.to_model()
