"""An image as its phases: with tiles of four rows, rows 0, 4, 8... are one tensor, and rows 1, 5, 9... the next.

Phases are split, shifted and scaled by depthwise Convs, so they stay in onnxruntime's blocked layout.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from math import gcd
from typing import NamedTuple, TypeAlias

import numpy as np

from dbb_onnx.algebra import guess, is_static
from dbb_onnx.graph import Builder, Tensor

ROWS, COLUMNS = 2, 3
Grid: TypeAlias = list[list[str]]  # by row and column
Taps: TypeAlias = Mapping[int, float]  # gains, by offset
SAME: Taps = {0: 1}


class Tile(NamedTuple):
    rows: int
    columns: int = 1  # more only at fixed sizes
    is_unfolded: bool = False  # each tap across is a 1x1, whose kernel runs on past the end of a short row


def depthwise(build: Builder, data: str, kernel: Iterable[Iterable[float]] = ((1,),), **attributes: list[int]) -> str:
    """The same kernel on each channel. It runs in the blocked layout and takes in an Add and an activation after it."""
    channels, taps = guess(build[data].fact.dims[1]), np.array(kernel, build[data].fact.numpy_type)
    weight = build.constant("taps", np.tile(taps, (channels, 1, 1, 1)))
    return build.node("Conv", data, weight, group=channels, **attributes)


class Phases:
    """Of images as high and as wide as `like`.

    At a fixed size each phase has its true length. At a symbolic one all have the first's, and may end in a spare row.
    """

    def __init__(self, build: Builder, like: Tensor, tile: Tile) -> None:
        self.build, self.like, self.steps = build, like, {ROWS: tile.rows, COLUMNS: tile.columns}
        self.have_spare_row = not is_static([like.fact.dims[ROWS]])

    def split(self, image: str) -> Grid:
        def along(data: str, axis: int) -> list[str]:
            return [self.filter(data, axis, {at: 1}, at, self.steps[axis]) for at in range(self.steps[axis])]

        return [along(row, COLUMNS) for row in along(image, ROWS)]

    def sum(self, terms: Iterable[tuple[str, Taps]], axis: int, phase: int = 0) -> str:
        """Terms that need a Conv are added last, so that each Conv takes in its Add."""
        names = [
            self.filter(name, axis, taps, phase)
            for name, taps in sorted(terms, key=lambda term: term[1] != SAME)
            if taps
        ]
        return reduce(lambda total, name: self.build.node("Add", name, total), names)

    def filter(self, data: str, axis: int, taps: Taps, phase: int = 0, stride: int = 1) -> str:
        """`result[i] = sum(gain * data[stride * i + offset])`, as long as this phase. Data is padded with zeros."""
        first = min(0, *taps)
        after = last = max(taps)
        if isinstance(whole := self.like.fact.dims[axis], int):
            length = len(range(phase, whole, self.steps[axis]))
            after = (length - 1) * stride + last + 1 - guess(self.build[data].fact.dims[axis])
        if after <= -stride:  # there is no negative padding, but a tap of zero crops as well
            last, after = last - after, 0
        if taps == SAME and (last, after, stride) == (0, 0, 1):
            return data
        dilation = gcd(*(at - first for at in (*taps, last))) or 1
        kernel = np.array([[taps.get(at, 0) for at in range(first, last + 1, dilation)]])

        def on_axis(value: int, other: int) -> list[int]:
            return [value, other] if axis == ROWS else [other, value]

        return depthwise(
            self.build,
            data,
            kernel.T if axis == ROWS else kernel,
            pads=on_axis(-first, 0) + on_axis(max(after, 0), 0),
            strides=on_axis(stride, 1),
            dilations=on_axis(dilation, 1),
        )

    def join(self, grid: Grid) -> str:
        """Rows that lie side by side are in order as they are. So are columns, once the channels come last."""
        build, (_, _, height, width) = self.build, self.like.fact.dims
        grid = [[self.filter(self.filter(each, ROWS, SAME), COLUMNS, SAME) for each in row] for row in grid]
        _, channels, down, across = build[grid[0][0]].fact.dims
        if not is_static([height, width]):
            return self._with_symbolic_size(build.node("Concat", *(row[0] for row in grid), axis=3), guess(channels))
        down, across = down * len(grid), across * len(grid[0])  # no size is left to -1, which fails on an empty batch
        if len(grid[0]) == 1:
            side_by_side = build.node("Concat", *(row[0] for row in grid), axis=3)
            return self._cropped(self._reshaped(side_by_side, 0, channels, down, across), ROWS)
        rows = [build.node("Transpose", build.node("Concat", *row, axis=1), perm=[0, 2, 3, 1]) for row in grid]
        side_by_side = build.node("Concat", *(self._reshaped(row, 0, 0, across * channels) for row in rows), axis=2)
        image = self._reshaped(side_by_side, 0, down, across, channels)
        return build.node("Transpose", self._cropped(image, 1), perm=[0, 3, 1, 2])

    def _reshaped(self, data: str, *shape: object) -> str:
        return self.build.node("Reshape", data, self.build.indices("shape", shape))

    def _cropped(self, image: str, first_axis: int) -> str:
        sizes = {axis: guess(self.like.fact.dims[axis]) for axis in self.steps}
        spare = {first_axis + axis - ROWS: (0, size, 1) for axis, size in sizes.items() if size % self.steps[axis]}
        return self.build.slice(image, spare) if spare else image

    def _with_symbolic_size(self, side_by_side: str, channels: int) -> str:
        build = self.build
        size = build.node("Shape", self.like.name)
        height, width = (build.slice(size, {0: (axis, axis + 1, 1)}) for axis in (ROWS, COLUMNS))
        tiles = build.slice(build.node("Shape", side_by_side), {0: (ROWS, ROWS + 1, 1)})
        rows = build.node("Mul", tiles, build.indices("tile", [self.steps[ROWS]]))
        shape = build.node("Concat", build.indices("shape", [0, channels]), rows, width, axis=0)
        image = build.node("Reshape", side_by_side, shape)
        return build.node("Slice", image, build.indices("starts", [0]), height, build.indices("axes", [ROWS]))
