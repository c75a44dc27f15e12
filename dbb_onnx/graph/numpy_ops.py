"""The operators that exporters use for index and shape arithmetic, in NumPy.

Each is called as `function(*inputs, **attributes)`. Parameters carry ONNX's names, so that what was an
attribute in an old opset and is an input in a new one lands in the same place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dbb_onnx.algebra import END, Array, Size
from dbb_onnx.algebra.size import least
from dbb_onnx.errors import Disputed, Refusal
from dbb_onnx.graph.reshapes import reshaped


def slices(rank: int, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> dict[int, tuple[Any, Any, Any]]:
    """A Slice's start, end and step for each axis that it names."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if any(least(step) < 0 and least(end) >= END for end, step in zip(ends, steps, strict=True)):
        raise Disputed("runtimes differ on a backward Slice to the largest end")
    if 0 in steps or len({range(rank)[axis] for axis in axes}) != len(starts):
        raise ValueError("a Slice needs distinct axes, and steps other than zero")
    return {
        int(axis) % rank: (start, end, step if isinstance(step, Size) else int(step))
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def margins(rank: int, pads: Any, constant_value: Any = None, axes: Any = None, **_: Any) -> list[tuple[Any, Any]]:
    """A Pad's amounts before and after, for every axis."""
    result: list[tuple[Any, Any]] = [(0, 0)] * rank
    pads = np.asarray(pads).tolist()
    axes = range(rank) if axes is None else axes
    if len(pads) != 2 * len(axes):
        raise ValueError("a Pad needs two amounts for each axis")
    for index, axis in enumerate(axes):
        result[axis] = (pads[index], pads[index + len(pads) // 2])
    return result


def pad_value(
    pads: Any, constant_value: Any = None, axes: Any = None, mode: str = "constant", value: float = 0.0
) -> float:
    if mode != "constant":
        raise Refusal(f"it pads in {mode} mode")
    return value if constant_value is None or not constant_value.size else constant_value.item()


def _slice(data: Array, *inputs: Any, **attributes: Any) -> Array:
    index = [slice(None)] * data.ndim
    for axis, (start, end, step) in slices(data.ndim, *inputs, **attributes).items():
        # Going backwards, ONNX clamps a start that lies before the first element onto it.
        index[axis] = slice(max(int(start), -data.shape[axis]), int(end), step)
    return data[tuple(index)]


def _pad(data: Array, *inputs: Any, **attributes: Any) -> Array:
    amounts = margins(data.ndim, *inputs, **attributes)
    if any(size + min(0, a) + min(0, b) < 0 for (a, b), size in zip(amounts, data.shape, strict=True)):
        raise Disputed("runtimes differ on a Pad that crops more than there is")
    kept = tuple(slice(max(0, -a), size + min(0, b)) for (a, b), size in zip(amounts, data.shape, strict=True))
    grown = [(max(0, a), max(0, b)) for a, b in amounts]
    return np.pad(data[kept], grown, constant_values=pad_value(*inputs, **attributes))


def _scatter(data: Array, indices: Array, updates: Array, reduction: str = "none", copy: bool = True) -> Array:
    if reduction != "none":
        raise Refusal("the ScatterND reduces")
    if updates.shape != indices.shape[:-1] + data.shape[indices.shape[-1] :]:
        raise ValueError("the updates do not fit the indices")
    places = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), data.shape[: indices.shape[-1]], mode="wrap")
    if not np.diff(np.sort(places, axis=None)).all():
        raise Disputed("runtimes differ on a ScatterND that writes one place twice")
    result = data.astype(np.result_type(data, updates), copy=copy)
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "i" and not b.all():
        raise Disputed("runtimes differ on an integer divided by zero")
    quotient: Array = (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a / b  # integers round towards zero
    return quotient


def _range(start: Array, limit: Array, delta: Array, **_: Any) -> Array:
    if start.dtype.kind != "i":
        raise Refusal("runtimes differ in how they round a Range of floats")
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


def _sum(data: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    chosen = () if axes is None else tuple(np.ravel(axes))
    if data.dtype.kind == "i" and np.abs(data, dtype=np.float64).sum() > min(np.iinfo(data.dtype).max, 2**52):
        raise Disputed("onnxruntime rounds and saturates a large sum of integers")
    wide = data.astype(np.int64 if data.dtype.kind == "i" else np.float64)
    return wide.sum(chosen or (() if noop_with_empty_axes else None), keepdims=bool(keepdims)).astype(data.dtype)


def _cast(data: Array, to: int, **_: Any) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind == "i" and data.dtype.kind not in "ib":
        whole, limit = np.trunc(data.astype(np.float64)), -float(np.iinfo(dtype).min)
        if not np.all((-limit <= whole) & (whole < limit)):
            raise Disputed("processors differ on a Cast of a number that the integer type cannot hold")
    return data.astype(dtype, copy=False)


def _filled(shape: Array, value: TensorProto | None = None) -> Array:
    fill = np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())
    return np.broadcast_to(fill, shape.tolist())


NUMPY_OPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _divide,
    "Equal": np.equal,
    "Expand": lambda data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape.tolist()))),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": lambda data: data,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Range": _range,
    "Reciprocal": lambda data: np.ones((), data.dtype) / data,
    "ReduceSum": _sum,
    "Reshape": lambda data, shape, allowzero=0: data.reshape(reshaped(data.shape, shape.tolist(), allowzero)),
    "ScatterND": _scatter,
    "Shape": lambda data, start=0, end=None: np.array(data.shape[start:end], np.int64),
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Squeeze": lambda data, axes=None: np.squeeze(data, None if axes is None else tuple(np.ravel(axes))),
    "Sub": np.subtract,
    "Tile": np.tile,
    "Transpose": lambda data, perm=None: np.transpose(data, perm),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(np.ravel(axes))),
    "Where": np.where,
}
