"""Families of operators, and which nodes a rule may trust to mean what it takes them to mean."""

from collections.abc import Sequence
from functools import cache

from onnx import NodeProto, TensorProto, defs

from dbb_onnx.errors import Refusal

# Raise this only after reading what changed in each operator that a rule or a shape depends on.
CHECKED_OPSET = 28

FILTER_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
POOLS = ("AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
RESIZES = ("Resize", "Upsample")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")  # they keep the order of the elements
VIEWS = (*RESHAPES, "Transpose")
# Each element of their result is one of their first operand's, or for Concat of any.
REARRANGING = frozenset({*VIEWS, "Identity", "Expand", "Tile", "Slice", "Split", "Gather", "Concat"})
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
)
BROADCASTING = COMPARISONS | {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "Mean", "Max", "Min", "PRelu", "Where", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
UNARY = frozenset(
    {
        *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "HardSwish", "HardSigmoid", "Sigmoid"),
        *("Softplus", "Softsign", "ThresholdedRelu", "Shrink", "Clip", "Abs", "Neg", "Sign", "Not", "BitwiseNot"),
        *("Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Floor", "Ceil", "Round", "Sin", "Cos", "Tan", "Asin", "Acos"),
        *("Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    }
)
ELEMENTWISE = BROADCASTING | UNARY | {"Cast", "IsNaN", "IsInf"}
# Their first result has the type and shape of their first operand.
SAME_SHAPE = UNARY | {
    *("Softmax", "LogSoftmax", "Hardmax", "CumSum", "Scatter", "ScatterElements", "ScatterND", "Trilu", "LRN"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LpNormalization"),
    *("MeanVarianceNormalization", "ReverseSequence", "RotaryEmbedding"),
}


@cache
def schema(op: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(op, opset) if isinstance(op, str) and defs.has(op, opset) else None


def obstacle(node: NodeProto, opset: int) -> Refusal | None:
    """Why no rule may touch this node of the standard domain, if none may."""
    return _obstacle(node.op_type, opset, *[(attribute.name, attribute.type) for attribute in node.attribute])


@cache
def _obstacle(op: str, opset: int, *attributes: tuple[str, int]) -> Refusal | None:
    found = schema(op, opset)
    if opset > CHECKED_OPSET and (
        not found or found.since_version > CHECKED_OPSET or opset > defs.onnx_opset_version()
    ):
        return Refusal(
            f"{op} at opset {opset} is newer than the rules were checked against",
            f"export at opset {CHECKED_OPSET} or lower",
        )
    if found is None:
        return Refusal(f"opset {opset} has no {op}")
    if "broadcast" in dict(attributes):
        return Refusal("it broadcasts by the rules of opset 6", "use --opset 13")
    allowed = {(name, int(each.type)) for name, each in found.attributes.items()}  # type: ignore[call-overload]
    required = {name for name, attribute in found.attributes.items() if attribute.required}
    if not (allowed >= set(attributes) and required <= dict(attributes).keys()):
        return Refusal(f"its attributes are not those of {op} at opset {opset}")
    return None


@cache
def operand_types(op: str, opset: int) -> list[tuple[str, set[int]]]:
    """For each operand, its type variable and the element types that it may have."""
    found = schema(op, opset)
    assert found is not None
    codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
    return [(each.type_str, {codes[name] for name in each.types if name in codes}) for each in found.inputs]


@cache
def check_types(op: str, opset: int, types: Sequence[int]) -> None:
    """Refuse operands that an operator does not take. A type of zero is unknown."""
    formals = operand_types(op, opset)
    for index, dtype in enumerate(types):
        if dtype and dtype not in formals[min(index, len(formals) - 1)][1]:
            name = TensorProto.DataType.Name(dtype).lower()
            raise Refusal(f"it would become a {op}, which takes no {name} at opset {opset}")
