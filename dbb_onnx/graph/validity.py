"""Whether a node's operands fit its operator. Asked once, in inference, so that every rule may assume that they do."""

from onnx import TensorProto

from dbb_onnx.errors import Refusal
from dbb_onnx.graph import operators
from dbb_onnx.graph.nodes import Node

# Every operand after the first is a list.
_TAKE_LISTS = frozenset(
    {"BatchNormalization", "Expand", "ReduceMean", "Reshape", "Resize", "Slice", "Split", "Tile", "Upsample"}
)
# Runtimes differ on whether any other number than 0 and 1 means yes.
_FLAGS = ("allowzero", "ceil_mode", "count_include_pad", "keepdims", "noop_with_empty_axes", "transA", "transB")
_WINDOWED = frozenset({"Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"})


class Invalid(Refusal):
    """The node breaks its operator's specification."""

    def __init__(self, detail: object) -> None:
        super().__init__(f"it is not valid ONNX: {detail}", "export the model again")


def check_operands(node: Node, opset: int) -> None:
    _check_types(node, opset)
    if not (_fits_parameters(node) and _fits_rank(node)):
        raise Invalid("its operands and attributes do not fit each other")


def _check_types(node: Node, opset: int) -> None:
    formals = operators.operand_types(node.op, opset)
    bound: dict[str, int] = {}
    for index, tensor in enumerate(node.operands):
        if dtype := tensor.fact.dtype:
            variable, allowed = formals[min(index, len(formals) - 1)]
            if dtype not in allowed or dtype != bound.setdefault(variable, dtype):
                raise Invalid(f"'{tensor.name}' has the wrong element type")
    if node.op == "Cast" and node.attributes["to"] not in set(TensorProto.DataType.values()) - {0}:
        raise Invalid("it casts to no known type")


def _fits_parameters(node: Node) -> bool:
    shapes = [tensor.fact.shape for tensor in node.operands[1:] if tensor.fact.shape is not None]
    if any(node.attributes.get(flag, 0) not in (0, 1) for flag in _FLAGS):
        return False
    if node.op == "BatchNormalization" and not node.attributes.get("spatial", 1):
        return True
    if node.op in _TAKE_LISTS and any(len(shape) != 1 for shape in shapes):
        return False
    match node.op:
        case "BatchNormalization" | "Slice":
            return len({shape[0] for shape in shapes if isinstance(shape[0], int)}) < 2
        case "Pad":
            fill, lists = node.operand(2), [tensor.fact.shape for tensor in node.operands[1::2]]
            return all(shape is None or len(shape) == 1 for shape in lists) and not (
                fill and fill.fact.constant and fill.fact.elements > 1
            )
    return True


def _fits_rank(node: Node) -> bool:
    if not node.arity or (shape := node.inputs[0].fact.shape) is None:
        return True
    rank, attributes = len(shape), node.attributes
    match node.op:
        case "Transpose":
            return sorted(attributes.get("perm", range(rank))) == list(range(rank))
        case "Flatten":
            return bool(-rank <= attributes.get("axis", 1) <= rank)
        case "BatchNormalization":
            sizes = (shape[1] if rank > 1 else 1, *(node.inputs[1].fact.shape or ())[:1])
            return rank > 0 and len({size for size in sizes if isinstance(size, int)}) < 2
        case "ConstantOfShape":
            return rank == 1
        case "Gemm":
            return rank == 2
        case "DepthToSpace" | "SpaceToDepth":
            return rank == 4 and attributes["blocksize"] > 0
    return rank > 2 or node.op not in _WINDOWED
