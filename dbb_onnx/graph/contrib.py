"""The results of onnxruntime's own operators: their element types from its schemas, and the plainest shapes."""

from functools import cache
from typing import Any

from onnx import TensorProto

from dbb_onnx import runtime
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.nodes import UNKNOWN, Node

_TYPES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
# Their first result has the shape of their first operand.
_SAME_SHAPE = (
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax", "BiasAdd", "RotaryEmbedding", "GroupNorm"),
    *("SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)


def is_contrib(node: Node) -> bool:
    return node.domain == "com.microsoft" or node.kind == "SimplifiedLayerNormalization"


def contrib_facts(node: Node) -> list[Fact]:
    if not is_contrib(node) or not (schema := _schemas().get((node.proto.domain, node.proto.op_type))):
        return [UNKNOWN] * len(node.outputs)
    operands = zip(schema.inputs, node.operands, strict=False)
    bound = {formal.typeStr: tensor.fact.dtype for formal, tensor in operands if tensor.fact.dtype}
    types = [bound.get(formal.typeStr) or _only_type(formal) for formal in schema.outputs]
    shape = node.inputs[0].fact.shape if node.proto.op_type in _SAME_SHAPE and node.arity else None
    return [Fact(types[0], shape), *map(Fact, types[1:]), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]


def _only_type(formal: Any) -> int:
    return _TYPES.get(min(formal.types), 0) if len(formal.types) == 1 else 0


@cache
def _schemas() -> dict[tuple[str, str], Any]:
    schemas = runtime.onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(schema.domain, schema.name): schema for schema in schemas}
