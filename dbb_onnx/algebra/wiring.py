"""Which channels of a source feed which channels of a result."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra.lazy import Array


class Wiring(NamedTuple):
    """`reads` and `writes` are each cut into `groups` equal parts, and part k feeds part k."""

    reads: range
    writes: range
    groups: int = 1

    @staticmethod
    def diagonal(channels: int) -> "Wiring":
        return Wiring(range(channels), range(channels), channels)

    @property
    def fan_in(self) -> int:
        return len(self.reads) // self.groups

    @property
    def fan_out(self) -> int:
        return len(self.writes) // self.groups

    def covering(self, channels: range, side: range) -> "Wiring":
        """The groups that touch `channels`, which lie in `side`: `reads` or `writes`."""
        width = len(side) // self.groups
        first, stop = (channels.start - side.start) // width, -((side.start - channels.stop) // width)
        reads = self.reads[first * self.fan_in : stop * self.fan_in]
        return Wiring(reads, self.writes[first * self.fan_out : stop * self.fan_out], stop - first)

    def first_reads(self, channels: range) -> Array:
        """The first channel that each of these written channels reads."""
        written = np.arange(channels.start, channels.stop) - self.writes.start
        return self.reads.start + written // self.fan_out * self.fan_in

    def columns_in(self, other: "Wiring") -> Array:
        """For each row of this wiring's weight, the column where it starts in the weight of `other`."""
        columns: Array = self.first_reads(self.writes) - other.first_reads(self.writes)
        return columns

    def fits(self, other: "Wiring") -> bool:
        columns = self.columns_in(other)
        return bool(columns.min() >= 0 and columns.max() + self.fan_in <= other.fan_in)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def shifted(channels: range, by: int) -> range:
    return range(channels.start + by, channels.stop + by)


@lru_cache(maxsize=4096)
def hull(a: Wiring, b: Wiring) -> Wiring:
    """The wiring with the most groups that holds every connection of both."""
    if a[:2] == b[:2]:
        return a._replace(groups=gcd(a.groups, b.groups))
    reads = range(min(a.reads.start, b.reads.start), max(a.reads.stop, b.reads.stop))
    writes = range(min(a.writes.start, b.writes.start), max(a.writes.stop, b.writes.stop))
    common = gcd(len(reads), len(writes))
    options = (Wiring(reads, writes, groups) for groups in range(common, 0, -1) if common % groups == 0)
    return next(wiring for wiring in options if a.fits(wiring) and b.fits(wiring))
