"""Compare two values of one tensor, and say how and where they differ."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from dbb_onnx.algebra import Array
from dbb_onnx.checks.settings import Tolerance

# A channel that nearly cancels still carries the rounding of its terms, so its range counts as at least this
# share of the whole tensor's.
FAINTEST_CHANNEL = 1e-2
FEWEST_IN_SLICE = 8  # values; fewer can all be small by chance
UNLIKELY = 16  # the number of values below a gap, times its width in octaves, that chance does not give
FEWEST_SHARE = 0.02  # of a tensor's values; fewer below a narrow gap are just its smallest
WIDEST_BORDER = 8


class Verdict(NamedTuple):
    error: float = 0.0  # as a share of the range
    problem: str = ""  # empty if the values agree
    is_evidence: bool = True  # false where there was no finite number to compare
    passing: Tolerance = Tolerance(0.0, 0.0)  # either of these alone would have been enough
    mean: float = 1.0  # where there is a problem: the mean error, or the share of the integers that differ

    def is_within(self, times: float, other: "Verdict") -> bool:
        """Whether it is off by at most so many times as much as the other, at its worst and on average."""
        is_as_far = min(self.error, 1) <= times * other.error
        return bool(other.problem) and is_as_far and min(self.mean, 1) <= times * other.mean

    @property
    def detail(self) -> str:
        rtol, atol = (1.06 * value for value in self.passing)  # so that it is still enough once rounded
        options = [f"rtol {rtol:.1e}"] * (rtol < 1e6) + [f"atol {atol:.1e}"]
        return f"{self.problem}; {' or '.join(options)} would pass" if self.problem and 0 < atol < inf else self.problem


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """One verdict on several values."""
    result = max(verdicts, default=Verdict(), key=lambda verdict: (bool(verdict.problem), verdict.error))
    passing = Tolerance(*(max((verdict.passing[index] for verdict in verdicts), default=0.0) for index in (0, 1)))
    is_hopeless = any(verdict.problem and not verdict.passing.atol for verdict in verdicts)
    return result._replace(
        is_evidence=any(verdict.is_evidence for verdict in verdicts),
        mean=max((verdict.mean for verdict in verdicts if verdict.problem), default=1.0),
        passing=Tolerance(inf, inf) if is_hopeless else passing,
    )


def compare(expected: Any, actual: Any, tolerance: Tolerance, channel_axis: int | None = None) -> Verdict:
    """Values are as onnxruntime returns them. With `channel_axis`, each channel is held to its own range."""
    expected_parts, actual_parts = list(arrays_in(expected)), list(arrays_in(actual))
    if len(expected_parts) != len(actual_parts):
        return Verdict(inf, f"has {len(actual_parts)} parts instead of {len(expected_parts)}")
    return worst([_compare(a, b, tolerance, channel_axis) for a, b in zip(expected_parts, actual_parts, strict=True)])


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, list):
        for part in value:
            yield from arrays_in(part)
    elif isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    elif value is not None:
        yield np.asarray(value)


def _compare(expected: Array, actual: Array, tolerance: Tolerance, channel_axis: int | None) -> Verdict:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Verdict(inf, f"is {actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}")
    if expected.dtype.kind != "f":
        wrong = np.asarray(expected != actual)
        problem = f"differs in {wrong.sum()} of {wrong.size} values" if wrong.any() else ""
        return Verdict(inf if problem else 0.0, problem, expected.size > 0, mean=wrong.sum() / max(wrong.size, 1))

    expected, actual = (np.atleast_1d(np.asarray(a, np.promote_types(a.dtype, np.float32))) for a in (expected, actual))
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        one_sided = ~finite & (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
        if one_sided.any():
            return Verdict(inf, f"has NaN or Inf in only one of the two, {_place(one_sided, one_sided, channel_axis)}")
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    if not finite.any():
        return Verdict(is_evidence=False)

    magnitudes = np.abs(expected)
    with np.errstate(over="ignore"):
        difference = np.abs(expected - actual)
        if not difference.any():
            return Verdict()
        ranges = _ranges_of_parts(magnitudes) if channel_axis is None else _ranges_of_channels(magnitudes, channel_axis)
        largest = difference.max(tuple(axis for axis, size in enumerate(ranges.shape) if size == 1), keepdims=True)
        error, needed = float((largest / ranges).max()), float(((largest - tolerance.atol) / ranges).max())
    if needed <= tolerance.rtol:
        return Verdict(error)
    place = _place(difference > tolerance.atol + tolerance.rtol * ranges, difference, channel_axis)
    passing, mean = Tolerance(needed, float(largest.max())), float(np.minimum(difference / ranges, 1).mean())
    return Verdict(error, f"differs by {error:.1e} of its range {place}", True, passing, mean)


def _ranges_of_channels(magnitudes: Array, channel_axis: int) -> Array:
    others = tuple(axis for axis in range(magnitudes.ndim) if axis != channel_axis)
    ranges: Array = magnitudes.max(others, keepdims=True).astype(np.float64)
    # A few values do not tell a channel's range.
    return np.maximum(ranges, max(ranges.max() * max(FAINTEST_CHANNEL, ranges.size / magnitudes.size), 1e-300))


def _ranges_of_parts(magnitudes: Array) -> Array:
    """Values far below the rest, such as scores beside boxes or logits beside a mask, are held to their own range.

    A part is a set of values, or of slices along one axis, that a wide gap separates from all larger ones.
    """
    ranges = _tiers(magnitudes, 1)
    for axis, size in enumerate(magnitudes.shape):
        if size > 1 and (each := magnitudes.size // size) >= FEWEST_IN_SLICE:
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            # What just gets past a ReLU carries the rounding of what does not.
            is_clipped = 2 * np.count_nonzero(magnitudes, others, keepdims=True) < each
            ranges = np.minimum(
                ranges, _tiers(np.where(is_clipped, 0, magnitudes.max(others, keepdims=True)), each, magnitudes.max())
            )
    return np.maximum(ranges, 1e-300)


def _tiers(magnitudes: Array, weight: int, whole: float = 0.0) -> Array:
    """For each magnitude, the largest that it reaches without crossing a gap. Each stands for `weight` values."""
    whole = float(whole or magnitudes.max())
    faintest = FAINTEST_CHANNEL * min(whole, 1)
    lowest = max(faintest / 2**UNLIKELY, float(np.finfo(magnitudes.dtype).tiny))
    octaves = np.frexp(np.maximum(np.where(magnitudes, magnitudes, whole), lowest))[1] - np.frexp(lowest)[1]
    counts = np.bincount(octaves.ravel())
    ranges, above = np.full(len(counts), whole), len(counts) - 1
    below = np.cumsum(counts)
    for octave in np.flatnonzero(counts)[::-1]:
        gap, above = above - octave, octave
        is_outliers = weight == 1 and below[octave] < FEWEST_SHARE * magnitudes.size and gap < UNLIKELY
        if gap > 2 and gap * below[octave] * weight >= UNLIKELY and not is_outliers:
            ranges[: octave + 1] = max(faintest, magnitudes.max(where=octaves == octave, initial=0))
    return np.asarray(ranges[octaves]) if ranges[0] < whole else np.full((1,) * magnitudes.ndim, whole)


def _place(wrong: Array, weight: Array, channel_axis: int | None) -> str:
    spot = f"at {[int(index) for index in np.unravel_index(np.argmax(weight * wrong), wrong.shape)]}"
    if wrong.ndim < 3:
        return spot
    where = np.asarray(wrong.any((0, channel_axis or 1)))
    core = tuple(slice(margin := min(WIDEST_BORDER, (size - 1) // 3), size - margin) for size in where.shape)
    return f"{'in the interior' if where[core].any() else 'along the border only'}, worst {spot}"
