"""Nodes that do nothing for the operands they have: `x + 0`, `x * 1`, a Pad of nothing, a Slice of everything."""

from math import inf

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra.size import Size
from dbb_onnx.algebra.size_functions import END
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.numpy_ops import slices
from dbb_onnx.passes.base import Pass

NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "PRelu": 1, "And": 1, "Or": 0, "Max": -inf, "Min": inf}
COMMUTATIVE = ("Add", "Mul", "And", "Or", "Max", "Min")
# The types that hold every value of each.
WIDER: dict[int, tuple[int, ...]] = {
    TensorProto.BOOL: (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8, *REALS),
    TensorProto.UINT8: (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE),
    TensorProto.INT32: (TensorProto.INT64,),
    TensorProto.FLOAT16: (TensorProto.FLOAT, TensorProto.DOUBLE),
    TensorProto.BFLOAT16: (TensorProto.FLOAT, TensorProto.DOUBLE),
    TensorProto.FLOAT: (TensorProto.DOUBLE,),
}


def passed_on(node: Node) -> Tensor | None:
    """The operand that a node's result is equal to."""
    data, result = node.inputs[0], node.outputs[0].fact
    if node.op in NEUTRAL and node.arity == 2:
        for kept, other in (node.inputs, node.inputs[::-1]) if node.op in COMMUTATIVE else (node.inputs,):
            if not kept.fact.constant and _does_not_grow(kept, other, node) and other.uniform == NEUTRAL[node.op]:
                return kept
    elif node.op == "Where" and (condition := data.uniform) is not None:
        chosen = node.inputs[1 if condition else 2]
        return chosen if result.shape is not None and chosen.fact.shape == result.shape else None
    elif node.op == "Concat":
        axis = node.attributes["axis"]
        filled = [tensor for tensor in node.inputs if (tensor.fact.shape or ())[axis:][:1] != (0,)]
        return filled[0] if len(filled) == 1 else None
    return data if _changes_nothing(node) else None


def _does_not_grow(kept: Tensor, other: Tensor, node: Node) -> bool:
    if other.fact.shape == ():
        return True
    return kept.fact.shape is not None and kept.fact.shape == node.outputs[0].fact.shape


def _changes_nothing(node: Node) -> bool:
    attributes, dims = node.attributes, node.inputs[0].fact.shape
    keeps_shape = dims is not None and dims == node.outputs[0].fact.shape
    match node.op:
        case "LeakyRelu":
            return bool(attributes.get("alpha") == 1)
        case "Clip":
            # A bound that is left out is the largest finite number, which Inf is clipped to.
            free = None if node.inputs[0].fact.dtype in (*REALS, TensorProto.UNDEFINED) else inf
            low = bound.scalar if (bound := node.operand(1)) else attributes.get("min", free and -free)
            high = bound.scalar if (bound := node.operand(2)) else attributes.get("max", free)
            return bool((low, high) == (-inf, inf))
        case "Resize":
            is_plain = attributes.get("coordinate_transformation_mode", "half_pixel") in (
                "half_pixel",
                "asymmetric",
                "align_corners",
            )
            scales = node.operand(2) or node.inputs[1] if node.arity > 1 else None
            return is_plain and not node.operand(3) and scales is not None and scales.uniform == 1
        case "Pad":
            return not any(attributes["pads"]) if "pads" in attributes else node.inputs[1].uniform == 0
        case "Transpose":
            return "perm" in attributes and attributes["perm"] == sorted(attributes["perm"])
        case "Slice" if dims is not None and all(t.fact.constant for t in node.operands[1:] if t.name):
            bounds = slices(len(dims), *node.parameters(), **attributes)
            return all(
                step == 1 and start == 0 and end >= (END if isinstance(dims[axis], Size) else dims[axis])
                for axis, (start, end, step) in bounds.items()
            )
        case "Slice":
            return keeps_shape and not node.operand(4)
        case "Gather" if keeps_shape and node.inputs[1].fact.constant and len(node.inputs[1].fact.dims) == 1:
            return np.array_equal(node.inputs[1].value(), np.arange(node.inputs[1].fact.elements))
        case "AveragePool":  # onnxruntime's MaxPool would turn NaN and -Inf into numbers
            return pools_one_pixel(node)
        case "Split":
            return len(node.outputs) == 1
    return node.op == "Tile" and keeps_shape


def pools_one_pixel(pool: Node) -> bool:
    is_plain = len(pool.outputs) == 1 and not any(pool.attributes.get("pads", ()))
    return is_plain and {*pool.attributes["kernel_shape"], *pool.attributes.get("strides", ())} == {1}


def remove(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    if source := passed_on(node):
        return Rewrite({result: source}, [node]) if graph.can_hand_over(result, source) else None
    maker = node.inputs[0].producer
    if not maker or maker.obstacle:
        return None
    build = Builder(graph, result, [maker, node])
    if maker.op == node.op in ("Not", "Neg"):
        return build.finish(maker.inputs[0].name, channel_axis=None)
    if maker.op == node.op in ("Relu", "Abs"):
        return build.finish(maker.outputs[0].name, channel_axis=None)
    if (maker.op, node.op) == ("Not", "Where"):
        return build.with_operands(node, {0: maker.inputs[0].name, 1: node.inputs[2].name, 2: node.inputs[1].name})
    if maker.op == node.op == "Cast" and maker.attributes["to"] in WIDER.get(maker.inputs[0].fact.dtype, ()):
        is_plain = node.attributes["to"] in (*REALS, maker.inputs[0].fact.dtype, TensorProto.INT32, TensorProto.INT64)
        return build.with_operands(node, {0: maker.inputs[0].name}) if is_plain else None
    return None


def drop_zero_state(node: Node, graph: Graph) -> Rewrite | None:
    """A recurrent layer starts from zeros by itself."""
    zeros = [index for index in (5, 6) if (state := node.operand(index)) and state.uniform == 0]
    return Builder(graph, node.outputs[0], [node]).with_operands(node, dict.fromkeys(zeros, "")) if zeros else None


OPS = (
    *NEUTRAL,
    "Where",
    "Concat",
    "LeakyRelu",
    "Clip",
    "Pad",
    "Transpose",
    "Slice",
    "Gather",
    "AveragePool",
)
PASS = Pass(
    "remove-no-ops",
    "Remove nodes that do nothing for their operands, such as a Pad of nothing or a sum with zeros",
    rewriters=dict.fromkeys((*OPS, "Split", "Tile", "Resize", "Not", "Neg", "Relu", "Abs", "Cast"), remove)
    | dict.fromkeys(("LSTM", "GRU", "RNN"), drop_zero_state),
    tidies=True,
    beyond_blocks=True,
)
