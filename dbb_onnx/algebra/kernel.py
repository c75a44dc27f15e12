"""Arithmetic on weights, laid out as a Conv's: (output channels, input channels of a group, *taps).

Everything is float64, and is rounded once by `rounded`. No function changes its arguments.
"""

from math import gcd, prod

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import guess
from dbb_onnx.algebra.window import Window
from dbb_onnx.algebra.wiring import Wiring
from dbb_onnx.errors import Refusal

# How far rounding may move one output channel's kernel, as a share of its norm.
ROUNDING_LIMIT = 2e-3
HEADROOM = 2.0**24  # left for the data, in types that have the range for it


def widened(array: Array) -> Array:
    return np.asarray(array, np.float64)


def epsilon(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def largest_shift(epsilon: float) -> float:
    """The largest offset that data of unit spread may carry through a product without losing its digits."""
    return min(max(16, 2**-14 / epsilon), 2**20)


def place(
    weight: Array, wiring: Wiring, window: Window, into: Wiring, frame: Window, base: Array | None = None
) -> Array:
    """`base`, or zeros, in the wider geometry `into` and `frame`, with `weight` added where it belongs."""
    if (wiring, window) == (into, frame):
        return weight if base is None else base + weight
    result = np.zeros((len(into.writes), into.fan_in, *(axis.taps for axis in frame))) if base is None else base.copy()
    spots = [
        _spots(own.start - wide.start, own.taps, own.dilation, wide.dilation)
        for own, wide in zip(window, frame, strict=True)
    ]
    first_row = wiring.writes.start - into.writes.start
    rows = result[first_row : first_row + len(weight), :, *spots]
    columns = wiring.columns_in(into)
    if (columns == columns[0]).all():
        rows[:, columns[0] : columns[0] + wiring.fan_in] += weight
    else:
        rows[np.arange(len(weight))[:, None], columns[:, None] + np.arange(wiring.fan_in)] += weight
    return result


def _spots(offset: int, taps: int, spacing: int, grid: int) -> slice:
    """Which taps of a window with dilation `grid` these evenly spaced taps are."""
    step = max(1, spacing // grid)
    return slice(offset // grid, offset // grid + (taps - 1) * step + 1, step)


def compose(
    outer: Array, outer_groups: int, outer_window: Window, inner: Array, inner_groups: int, inner_window: Window
) -> Array:
    """The weight of one convolution that does `inner` and then `outer`. It has their common groups."""
    frame = windows.compose(outer_window, inner_window)
    shape = [axis.taps for axis in frame]
    if outer_groups % inner_groups and inner_groups % outer_groups:
        own = Wiring(range(inner.shape[1] * inner_groups), range(len(inner)), inner_groups)
        inner_groups = gcd(outer_groups, inner_groups)
        inner = place(inner, own, inner_window, own._replace(groups=inner_groups), inner_window)
    if windows.taps(outer_window) == 1 or windows.taps(inner_window) == 1:
        return _mix(outer, outer_groups, inner, inner_groups).reshape(len(outer), -1, *shape)

    result = np.zeros((len(outer), inner.shape[1] * max(1, inner_groups // outer_groups), *shape))
    for tap in np.ndindex(outer.shape[2:]):
        spots = [
            _spots(index * second.dilation * first.stride, first.taps, first.dilation, both.dilation)
            for index, second, first, both in zip(tap, outer_window, inner_window, frame, strict=True)
        ]
        part = _mix(outer[:, :, *tap], outer_groups, inner, inner_groups)
        result[:, :, *spots] += part.reshape(len(outer), -1, *inner.shape[2:])
    return result


def _mix(outer: Array, outer_groups: int, inner: Array, inner_groups: int) -> Array:
    """Sum over the channels between two weights, of which one has a single tap.

    Both are cut into the finer of the two groupings, so a scale costs one product for each weight.
    """
    nested = max(1, inner_groups // outer_groups)
    rows, between = len(outer) // outer_groups, outer.shape[1] // nested
    left = outer.reshape(outer_groups, rows, nested, between, -1)
    right = inner.reshape(outer_groups, nested, between, -1)
    taps = left.shape[-1]
    if between == 1:
        return left * right[:, None].swapaxes(3, 4)
    product = left.transpose(0, 2, 1, 4, 3).reshape(outer_groups, nested, rows * taps, between) @ right
    return product.reshape(outer_groups, nested, rows, taps, -1).transpose(0, 2, 1, 4, 3)


def response(weight: Array, groups: int) -> Array:
    """What a convolution makes of a flat image: (groups, outputs of a group, inputs of a group)."""
    flat = weight.reshape(-1, weight[0, 0].size)
    return (flat @ np.ones(flat.shape[1])).reshape(groups, -1, weight.shape[1])


def swap_sides(weight: Array, groups: int) -> Array:
    """Between a Conv's layout and a ConvTranspose's, which lists input channels first."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def rounded(array: Array, dtype: DTypeLike, kernel: bool = True) -> Array:
    """`array` in the model's type, unless it overflows or an output channel's kernel fades away."""
    result = array.astype(dtype, order="C")
    if not np.isfinite(result).all():
        raise Refusal(f"a merged weight is not finite in {np.dtype(dtype).name}")
    if kernel:
        rows = array.reshape(len(array), -1)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if dtype != np.float16 and norms.max() * HEADROOM > float(ml_dtypes.finfo(dtype).max):
            raise Refusal(f"a merged weight is so large that its products would overflow {np.dtype(dtype).name}")
        # Ordinary rounding moves a weight by half an epsilon, which in bfloat16 is above the limit.
        limit = max(ROUNDING_LIMIT, epsilon(dtype) / 2)
        faint = norms * epsilon(dtype) < float(ml_dtypes.finfo(dtype).smallest_normal) * rows.shape[1]
        errors = np.linalg.norm(widened(result.reshape(rows.shape)[faint]) - rows[faint], axis=1)
        if (errors > limit * norms[faint]).any():
            raise Refusal(f"a merged kernel is too small to keep its value in {np.dtype(dtype).name}")
    return result


def as_matrix(weight: Array, window: Window, lengths: tuple[int, ...]) -> Array:
    """A convolution of a map of these lengths, as a weight with one tap whose channels are channels times pixels."""
    matrix = weight
    for axis, length in zip(window, lengths, strict=True):
        places = (
            np.arange(guess(axis.output(length)))[:, None] * axis.stride
            + axis.start
            + np.arange(axis.taps) * axis.dilation
        )
        matrix = np.tensordot(
            matrix, places[:, :, None] == np.arange(length), (2, 1)
        )  # adds an output and an input axis
    outputs, inputs = range(2, matrix.ndim, 2), range(3, matrix.ndim, 2)
    return matrix.transpose(0, *outputs, 1, *inputs).reshape(-1, weight.shape[1] * prod(lengths))
