"""The element types of the results of onnxruntime's own operators, from its schemas."""

from functools import cache
from typing import Any

from onnx import TensorProto

from dbb_onnx import runtime
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.nodes import UNKNOWN, Node

_TYPES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}


def is_contrib(node: Node) -> bool:
    return node.domain == "com.microsoft" or node.kind == "SimplifiedLayerNormalization"


def contrib_facts(node: Node) -> list[Fact]:
    if not is_contrib(node) or not (schema := _schemas().get((node.proto.domain, node.proto.op_type))):
        return [UNKNOWN] * len(node.outputs)
    operands = zip(schema.inputs, node.operands, strict=False)
    bound = {formal.typeStr: tensor.fact.dtype for formal, tensor in operands if tensor.fact.dtype}
    types = [bound.get(formal.typeStr) or _only_type(formal) for formal in schema.outputs]
    return [*map(Fact, types), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]


def _only_type(formal: Any) -> int:
    return _TYPES.get(min(formal.types), 0) if len(formal.types) == 1 else 0


@cache
def _schemas() -> dict[tuple[str, str], Any]:
    schemas = runtime.onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(schema.domain, schema.name): schema for schema in schemas}
