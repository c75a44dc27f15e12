"""The values of small integer tensors that are computed from sizes, such as the target of a Reshape."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import END, Array, Dim, Size
from dbb_onnx.algebra.size import least, product
from dbb_onnx.algebra.size_functions import divide, maximum, minimum, modulo
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.constants import MISFITS
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS


def _less(a: Dim, b: Dim) -> bool:
    if least(b - a) > 0 or least(a - b) >= 0:
        return least(b - a) > 0
    raise Refusal("the answer depends on the sizes")


def _equal(a: Dim, b: Dim) -> bool:
    if a == b or least(a - b) > 0 or least(b - a) > 0:
        return a == b
    raise Refusal("the answer depends on the sizes")


def _each(function: Callable[[Dim, Dim], object]) -> Callable[..., Any]:
    return lambda *operands: reduce(np.frompyfunc(function, 2, 1), operands)


def _divide(a: Array, b: Array) -> Any:
    if (b == 0).any():
        raise Refusal("it divides by zero")
    return _each(divide)(a, b)


def _modulo(a: Array, b: Array, fmod: int = 0) -> Any:
    return a - b * _divide(a, b) if fmod or (b == 0).any() else _each(modulo)(a, b)


def _product(sizes: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
    if sizes.ndim != 1 or noop_with_empty_axes:
        raise Refusal("it is no product of sizes")
    return np.full((1,) * keepdims, product(sizes), object)


def _cast(data: Array, to: int, **_: Any) -> Array:
    if to not in (TensorProto.INT64, TensorProto.INT32):
        raise Refusal("sizes are integers")
    return data


# Only their first operand may be symbolic.
_PICKING = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Expand")
_PICKING_OR_WHERE = (*_PICKING, "Where")
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{op: NUMPY_OPS[op] for op in ("Add", "Sub", "Mul", "Neg", "Concat", *_PICKING_OR_WHERE)},
    "Abs": lambda sizes: _each(maximum)(sizes, -sizes),
    "Cast": _cast,
    "Div": _divide,
    "Equal": _each(_equal),
    "Greater": _each(lambda a, b: _less(b, a)),
    "GreaterOrEqual": _each(lambda a, b: not _less(a, b)),
    "Less": _each(_less),
    "LessOrEqual": _each(lambda a, b: not _less(b, a)),
    "Max": _each(maximum),
    "Min": _each(minimum),
    "Mod": _modulo,
    "ReduceProd": _product,
}


def evaluate_sizes(node: Node, dtype: int) -> Fact | None:
    """The result of arithmetic on symbolic sizes, where it can be told."""
    is_picking = node.op in _PICKING
    if node.op not in _ON_SIZES or (is_picking and any(t.fact.sizes is not None for t in node.operands[1:])):
        return None
    try:
        operands = [tensor.fact.symbolic_value() if tensor.name else None for tensor in node.operands]
        if node.op not in _PICKING_OR_WHERE:  # Python's integers, which do not wrap round
            operands = [None if each is None else each.astype(object) for each in operands]
        result = np.asarray(_ON_SIZES[node.op](*operands, **node.attributes), object)
        return Fact.of(result, dtype) if all(_fits(value, dtype) for value in result.flat) else None
    except (Refusal, *MISFITS):
        return None


def _fits(value: Dim, dtype: int) -> bool:
    """A size with a huge number in it could wrap round in a runtime."""
    if isinstance(value, Size):
        bound = END if dtype == TensorProto.INT64 else 2**16
        return all(abs(number) < bound for number in (value.number, *(each for _, each in value.terms)))
    bound = 2**63 if dtype == TensorProto.INT64 else 2**31
    return bool(-bound <= value < bound)
