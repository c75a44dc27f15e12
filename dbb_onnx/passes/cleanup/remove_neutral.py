"""Nodes that do nothing for the operands they have: `x + 0`, `x * 1`, a Pad of nothing, a Slice of everything."""

from functools import reduce
from math import inf
from operator import or_

import numpy as np
from onnx import TensorProto

from dbb_onnx.graph import REALS, Builder, Graph, Node, Op, Rewrite, Tensor, match, matched_nodes
from dbb_onnx.graph.axes import roles
from dbb_onnx.passes.base import Pass

NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "PRelu": 1, "And": 1, "Or": 0, "Max": -inf, "Min": inf}
COMMUTATIVE = ("Add", "Mul", "And", "Or", "Max", "Min")
LARGEST = float(np.finfo(np.float32).max)
REPEATED = ("Not", "Neg", "Relu", "Abs", "Cast")
TWICE = reduce(or_, [Op("Where", Op("Not", ...), ...), *(Op(op, Op(op, ...)) for op in REPEATED)])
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
            keeps_shape = other.fact.shape == () or (result.shape is not None and kept.fact.shape == result.shape)
            if not kept.fact.constant and keeps_shape and other.uniform == NEUTRAL[node.op]:
                return kept
    elif node.op == "Where" and (condition := data.uniform) is not None:
        chosen = node.inputs[1 if condition else 2]
        return chosen if result.shape is not None and chosen.fact.shape == result.shape else None
    elif node.op == "Concat":
        axis = node.attributes["axis"]
        filled = [tensor for tensor in node.inputs if (tensor.fact.shape or ())[axis:][:1] != (0,)]
        return filled[0] if len(filled) == 1 else None
    return data if _changes_nothing(node) else None


def _changes_nothing(node: Node) -> bool:
    attributes, dims = node.attributes, node.inputs[0].fact.shape
    keeps_shape = dims is not None and dims == node.outputs[0].fact.shape
    match node.op:
        case "LeakyRelu":
            return bool(attributes.get("alpha") == 1)
        case "Clip":
            return _bounds(node) == (-inf, inf)
        case "Resize":
            return keeps_shape and roles(node)[0] == list(range(len(dims or ())))
        case "Pad":
            return not any(attributes["pads"]) if "pads" in attributes else node.inputs[1].uniform == 0
        case "Transpose":
            return "perm" in attributes and attributes["perm"] == sorted(attributes["perm"])
        case "Slice":
            return keeps_shape and (not node.operand(4) or node.inputs[4].uniform == 1)
        case "Gather" if keeps_shape and node.inputs[1].fact.constant and len(node.inputs[1].fact.dims) == 1:
            return np.array_equal(node.inputs[1].value(), np.arange(node.inputs[1].fact.elements))
        case "AveragePool":
            return _pools_one_pixel(node)
        case "Split":
            return len(node.outputs) == 1
    return node.op == "Tile" and keeps_shape


def passes_finite_values(node: Node) -> bool:
    """In onnxruntime, a MaxPool turns NaN and -Inf into numbers. In float16, a Clip guards against real overflow."""
    if node.op == "Clip" and node.inputs[0].fact.dtype == TensorProto.FLOAT:
        low, high = _bounds(node)
        return min(-low, high) >= LARGEST
    return node.op == "MaxPool" and _pools_one_pixel(node)


def _bounds(clip: Node) -> tuple[float, float]:
    """One that is left out is the largest finite number, to which Inf is clipped. One that is computed counts as 0."""
    free = LARGEST if clip.inputs[0].fact.dtype in (*REALS, TensorProto.UNDEFINED) else inf
    low = bound.scalar if (bound := clip.operand(1)) else clip.attributes.get("min", -free)
    high = bound.scalar if (bound := clip.operand(2)) else clip.attributes.get("max", free)
    return low or 0, high or 0


def _pools_one_pixel(pool: Node) -> bool:
    is_plain = len(pool.outputs) == 1 and not any(pool.attributes.get("pads", ()))
    return is_plain and {*pool.attributes["kernel_shape"], *pool.attributes.get("strides", ())} == {1}


def remove(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    if source := passed_on(node):
        return Rewrite({result: source}, [node]) if graph.can_hand_over(result, source) else None
    if not (found := match(TWICE, result)):
        return None
    maker = matched_nodes(found)[0]
    build, source = Builder(graph, result, [maker, node]), maker.inputs[0]
    if node.op == "Where":
        return build.with_operands(node, {0: source.name, 1: node.inputs[2].name, 2: node.inputs[1].name})
    if node.op != "Cast":
        return build.finish(source.name if node.op in ("Not", "Neg") else maker.outputs[0].name)
    is_plain = node.attributes["to"] in (*REALS, source.fact.dtype, TensorProto.INT32, TensorProto.INT64)
    is_widened = maker.attributes["to"] in WIDER.get(source.fact.dtype, ())
    return build.with_operands(node, {0: source.name}) if is_plain and is_widened else None


def drop_zero_state(node: Node, graph: Graph) -> Rewrite | None:
    """A recurrent layer starts from zeros by itself."""
    zeros = [index for index in (5, 6) if (state := node.operand(index)) and state.uniform == 0]
    return Builder(graph, node.outputs[0], [node]).with_operands(node, dict.fromkeys(zeros, "")) if zeros else None


MOVING = ("Concat", "Pad", "Transpose", "Slice", "Gather", "Split", "Tile", "Resize", "AveragePool")
PASS = Pass(
    "remove-no-ops",
    "Remove nodes that do nothing for their operands, such as a Pad of nothing or a sum with zeros",
    "nodes that do nothing removed",
    rewriters=dict.fromkeys((*NEUTRAL, *MOVING, *REPEATED, "Where", "LeakyRelu", "Clip"), remove)
    | dict.fromkeys(("LSTM", "GRU", "RNN"), drop_zero_state),
    tidies=True,
    beyond_blocks=True,
)
