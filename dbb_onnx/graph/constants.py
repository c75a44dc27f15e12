"""The values of nodes whose operands are known: constants, and shape tensors that are partly symbolic."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from dbb_onnx import runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import Dim, Size, product, quotient
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.graph.facts import PLAIN, Fact, at_least
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Runtimes and compilers find quantized layers by these nodes.
NEVER_FOLDED = RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
# What NumPy and arithmetic on sizes raise for operands whose shapes or values do not fit.
MISFITS = (ValueError, IndexError, ArithmeticError)


def is_random(node: Node) -> bool:
    if node.op == "Dropout" and (training := node.operand(2)):
        with suppress(Refusal):
            return bool(training.value().any())
        return True
    return node.op in RANDOM


def has_effects(node: Node) -> bool:
    """Whether running it twice may differ from running it once: it draws numbers, or we do not know what it does."""
    if not node.has_bodies:
        return node.is_custom or is_random(node)
    inner = [each for body in protos.bodies(node.proto) for graph in protos.graphs_in(body) for each in graph.node]
    return any(each.op_type in (*RANDOM, "Dropout") or each.domain not in protos.STANDARD_DOMAINS for each in inner)


def is_quick(node: Node) -> bool:
    return node.op in NUMPY_OPS and all(tensor.fact.dtype in PLAIN for tensor in node.operands if tensor.name)


def evaluator(node: Node, opset: int, output: int = 0) -> Callable[..., Array]:
    """From a node's operands to one of its outputs: by NumPy where that is quick, and otherwise by onnxruntime."""
    if is_quick(node):
        return partial(_by_numpy, node)
    return partial(_by_runtime, Excerpt.of([node], [node.outputs[output]]), opset)


def _by_numpy(node: Node, *operands: Array | None) -> Array:
    try:
        return np.asarray(NUMPY_OPS[node.op](*operands, **node.attributes))
    except MISFITS as error:
        raise Refusal(f"'{node.label}' cannot be computed: {error}") from error


def _by_runtime(excerpt: Excerpt, opset: int, *operands: Array | None) -> Array:
    feeds = {name: array for name, array in zip(excerpt.nodes[0].input, operands, strict=True) if array is not None}
    (output,) = excerpt.outputs
    try:
        value: Array = runtime.Session(excerpt.model([helper.make_opsetid("", opset)]), threads=1).run(feeds)[output]
    except runtime.RunError as error:
        raise Refusal(f"'{output}' cannot be computed: {error}") from error
    return value


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size) and (exact := quotient([a], [b])) is not None:
        return exact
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


def _product(sizes: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
    if sizes.ndim != 1 or noop_with_empty_axes or any(isinstance(size, int) and size < 1 for size in sizes):
        raise Refusal("it is no product of sizes")
    return np.full((1,) * keepdims, product(sizes), object)


def _cast(data: Array, to: int, **_: Any) -> Array:
    if to not in (TensorProto.INT64, TensorProto.INT32):
        raise Refusal("sizes are integers")
    return data


# Only their first operand may be symbolic.
_PICKING = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity")
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{op: NUMPY_OPS[op] for op in ("Add", "Sub", "Concat", "Where", *_PICKING)},
    "Cast": _cast,
    "ReduceProd": _product,
    "Div": np.frompyfunc(_floor_divide, 2, 1),
    "Equal": np.frompyfunc(_equal, 2, 1),
    "Mul": np.frompyfunc(_multiply, 2, 1),
}


def evaluate_sizes(node: Node, dtype: int) -> Fact | None:
    """The result of arithmetic on symbolic sizes, where it can be told."""
    if node.op not in _ON_SIZES or any(
        tensor.fact.sizes is not None for tensor in node.operands[1:] if node.op in _PICKING
    ):
        return None
    try:
        operands = [tensor.fact.symbolic_value() if tensor.name else None for tensor in node.operands]
        return Fact.of(np.asarray(_ON_SIZES[node.op](*operands, **node.attributes), object), dtype)
    except (Refusal, *MISFITS):
        return None
