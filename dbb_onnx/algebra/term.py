"""One convolution of one source tensor, and the ways in which two of them become one."""

from collections.abc import Hashable
from enum import IntEnum
from math import gcd
from operator import getitem
from typing import NamedTuple, TypeAlias

import numpy as np

from dbb_onnx.algebra import kernel
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra import wiring as wirings
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import Dim, Shape
from dbb_onnx.algebra.window import POINT, Window
from dbb_onnx.algebra.wiring import Wiring, overlap, shifted

# The tensor's axis that holds the batch, the channels, and then each spatial axis.
Layout: TypeAlias = tuple[int, ...]


def channels_first(rank: int) -> Layout:
    return tuple(range(rank))


def channels_last(rank: int) -> Layout:
    return (0, rank - 1, *range(1, rank - 1))


class Costs(NamedTuple):
    """How a runtime's kernels differ from plain arithmetic. The defaults describe one that has no preferences."""

    lanes: int = 1  # a dense Conv works on whole vectors of this many output channels
    narrowest: int = 1  # a Conv or a group with fewer output channels takes as long as one with this many
    depthwise: float = 1.0  # one multiply-add of a depthwise Conv, which reuses nothing that it loads
    unblocked: float = 1.0  # the penalty outside the blocked channel layout, which needs channels in fours
    branch: float = 0.0  # what it is worth to do without a parallel branch, in multiples of that branch's cost


class Source(NamedTuple):
    tensor: Hashable
    layout: Layout
    batch: Dim
    channels: int
    lengths: Shape
    costs: Costs = Costs()
    ones: bool = False  # not the tensor itself, but one channel of ones with its extent


class Kind(IntEnum):
    """What a weight is known to be without looking. A combination is of the higher kind."""

    UNIT = 0
    SCALE = 1
    # The next two are never written as a Conv by themselves.
    PICK = 2
    POOL = 3
    MATRIX = 4
    CONV = 5


class Filter(NamedTuple):
    """A convolution without its input."""

    kind: Kind
    wiring: Wiring
    window: Window
    weight: Lazy[Array]

    @staticmethod
    def unit(channels: int, window: Window) -> "Filter":
        """Passes each channel through unchanged. Its window can pad, crop and skip."""
        return Filter(Kind.UNIT, Wiring.diagonal(channels), window, Lazy(np.ones, (channels, 1) + (1,) * len(window)))

    @staticmethod
    def scale(factors: Array, axes: int) -> "Filter":
        weight = Lazy.of(factors.reshape(-1, 1, *(1,) * axes))
        return Filter(Kind.SCALE, Wiring.diagonal(len(factors)), (POINT,) * axes, weight)

    @property
    def is_elementwise(self) -> bool:
        return self.kind <= Kind.SCALE and windows.is_pointwise(self.window)

    @property
    def size(self) -> int:
        """Of its weight."""
        return len(self.wiring.writes) * self.wiring.fan_in * windows.taps(self.window)

    @property
    def mixes(self) -> bool:
        """Whether each result is a sum of several weighted inputs, as no pool's or scale's is."""
        return self.kind > Kind.POOL and self.wiring.fan_in * windows.taps(self.window) > 1

    def placed(self, wiring: Wiring, window: Window, base: Lazy[Array] | None = None) -> "Filter":
        """The same filter in a wider geometry, with zeros in the new places, plus `base`."""
        if (wiring, window) == (self.wiring, self.window) and base is None:
            return self
        diagonal = wiring.fan_in == wiring.fan_out == windows.taps(window) == 1
        kind = max(self.kind, Kind.SCALE if diagonal else Kind.PICK)
        return Filter(
            kind, wiring, window, Lazy(kernel.place, self.weight, self.wiring, self.window, wiring, window, base)
        )

    def moved(self, by: int) -> "Filter":
        """Writing to channels that are `by` further on."""
        return self._replace(wiring=self.wiring._replace(writes=shifted(self.wiring.writes, by)))

    def writing(self, channels: range) -> "Filter":
        """The part that writes these channels."""
        if channels == self.wiring.writes:
            return self
        part = self._groups_with(channels, self.wiring.writes)
        return part._cut(part.wiring._replace(writes=channels), channels)

    def reading(self, channels: range) -> "Filter":
        """The part that reads these channels."""
        if channels == self.wiring.reads:
            return self
        part = self._groups_with(channels, self.wiring.reads)
        if channels == part.wiring.reads:
            return part
        return part._cut(
            part.wiring._replace(reads=channels), part.wiring.writes, shifted(channels, -part.wiring.reads.start)
        )

    def _groups_with(self, channels: range, side: range) -> "Filter":
        """The groups that touch `channels`; as a single group if `channels` cuts through one."""
        cover = self.wiring.covering(channels, side)
        part = self._cut(cover, cover.writes)
        whole = len(channels) == cover.groups * len(side) // self.wiring.groups
        return part if whole else part.placed(cover._replace(groups=1), self.window)

    def _cut(self, wiring: Wiring, writes: range, columns: range | None = None) -> "Filter":
        rows = shifted(writes, -self.wiring.writes.start)
        index = (slice(rows.start, rows.stop), slice(columns.start, columns.stop) if columns else slice(None))
        return self._replace(wiring=wiring, weight=Lazy(getitem, self.weight, index))

    def after(self, inner: "Filter") -> "Filter | None":
        """Transform III: `inner` and then this one. None if this reads nothing that `inner` writes."""
        between = overlap(self.wiring.reads, inner.wiring.writes)
        if not between:
            return None
        outer, inner = self.reading(between), inner.writing(between)
        wiring = Wiring(inner.wiring.reads, outer.wiring.writes, gcd(outer.wiring.groups, inner.wiring.groups))
        if Kind.UNIT in (outer.kind, inner.kind):
            weight = inner.weight if outer.kind is Kind.UNIT else outer.weight
        else:
            parts = [part for f in (outer, inner) for part in (f.weight, f.wiring.groups, f.window)]
            weight = Lazy(kernel.compose, *parts)
        # A pool and a 1x1 are better apart, pool first, than as one kernel.
        stays_a_pool = any(
            a.kind is Kind.POOL and windows.is_pointwise(b.window) for a, b in ((outer, inner), (inner, outer))
        )
        return Filter(
            Kind.POOL if stays_a_pool else max(outer.kind, inner.kind),
            wiring,
            windows.compose(outer.window, inner.window),
            weight,
        )

    def plus(self, other: "Filter", lengths: Shape | None) -> "Filter | None":
        """Transforms II, IV and VI: both as one, or None if they are out of step.

        `lengths` are the source's, or None where the two results are already known to be of one size.
        """
        window = windows.hull(self.window, other.window, lengths)
        if window is None:
            return None
        wiring = wirings.hull(self.wiring, other.wiring)
        wide, narrow = (other, self) if (other.wiring, other.window) == (wiring, window) else (self, other)
        both = narrow.placed(wiring, window, wide.placed(wiring, window).weight)
        kind = max(self.kind, other.kind)
        kind = Kind.CONV if kind is Kind.POOL else kind
        tiled = len(wiring.writes) == len(self.wiring.writes) + len(other.wiring.writes)
        rejoined = (
            kind is Kind.UNIT
            and both.kind is Kind.SCALE
            and tiled
            and not overlap(self.wiring.writes, other.wiring.writes)
        )
        return both._replace(kind=kind) if kind > Kind.SCALE or rejoined else both


class Term(NamedTuple):
    source: Source
    filter: Filter

    @property
    def lengths(self) -> Shape:
        return windows.outputs(self.filter.window, self.source.lengths)
