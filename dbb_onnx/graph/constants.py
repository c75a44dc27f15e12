"""The values of nodes whose operands are known: constants, and shape tensors that are partly symbolic."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from dbb_onnx import runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import Dim, Size
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import Fact, at_least
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Runtimes and compilers find quantized layers by these nodes.
NEVER_FOLDED = RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
# What malformed operands and attributes raise, in NumPy and in the rules that read them.
MALFORMED = (ValueError, IndexError, KeyError, TypeError, ArithmeticError, AttributeError)


def is_random(node: Node) -> bool:
    if node.op == "Dropout" and (training := node.operand(2)):
        with suppress(Refusal):
            return bool(training.value().any())
        return True
    return node.op in RANDOM


def evaluate(node: Node, opset: int, *operands: Array | None, output: int = 0) -> Array:
    """One output of a node: by NumPy where that is quick, and otherwise by onnxruntime itself."""
    if node.op not in NUMPY_OPS:
        return _run(node.proto, opset, operands, node.proto.output[output])
    try:
        return np.asarray(NUMPY_OPS[node.op](*operands, **node.attributes))
    except MALFORMED as error:
        raise Refusal(f"'{node.label}' cannot be computed: {error}") from error


def _run(proto: NodeProto, opset: int, operands: tuple[Array | None, ...], output: str) -> Array:
    feeds = {name: array for name, array in zip(proto.input, operands, strict=True) if array is not None}
    inputs = [runtime.declare(name, array) for name, array in feeds.items()]
    graph = helper.make_graph([proto], "constant", inputs, [helper.make_empty_tensor_value_info(output)])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    try:
        value: Array = runtime.Session(model, threads=1).run(feeds)[output]
    except runtime.RunError as error:
        raise Refusal(f"'{proto.name or output}' cannot be computed: {error}") from error
    return value


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size) or b < 1 or at_least(a, smallest_input=1) < 0:
        raise Refusal("Div rounds towards zero")
    return a // b


def _equal(a: Dim, b: Dim) -> bool:
    if isinstance(a, Size) or isinstance(b, Size):
        size, other = (a, b) if isinstance(a, Size) else (b, a)
        if size != other and not (isinstance(other, int) and other < 0 <= at_least(size)):
            raise Refusal("the answer depends on the size")
    return a == b


def _multiply(a: Dim, b: Dim) -> Dim:
    if any(isinstance(factor, int) and factor < 1 for factor in (a, b)) and (
        isinstance(a, Size) or isinstance(b, Size)
    ):
        raise Refusal("sizes are positive")
    return a * b


def _cast(data: Array, to: int, **_: Any) -> Array:
    if to not in (TensorProto.INT64, TensorProto.INT32):
        raise Refusal("sizes are integers")
    return data


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{op: NUMPY_OPS[op] for op in ("Add", "Sub", "Concat", "Where")},
    **{op: NUMPY_OPS[op] for op in ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity")},
    "Cast": _cast,
    "Div": np.frompyfunc(_floor_divide, 2, 1),
    "Equal": np.frompyfunc(_equal, 2, 1),
    "Mul": np.frompyfunc(_multiply, 2, 1),
}


def evaluate_sizes(node: Node, dtype: int) -> Fact | None:
    """The result of arithmetic on symbolic sizes, where it can be told."""
    try:
        operands = [tensor.fact.symbolic_value() if tensor.name else None for tensor in node.operands]
        return Fact.of(np.asarray(_ON_SIZES[node.op](*operands, **node.attributes), object), dtype)
    except (Refusal, *MALFORMED):
        return None
