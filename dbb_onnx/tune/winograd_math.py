"""Winograd's F(m, 3) in two dimensions: `y = A ((G w) * (B x))` gives m x m outputs from (m + 2)^2 products, not 9 m^2.

A tensor is kept as a matrix with one pixel's channels in each row, in any order of rows. Tiles are gathered from it,
and padding is a row of zeros.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra.lazy import Array

POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # in the order that loses least to rounding


class Transforms(NamedTuple):
    """Along one axis. Each is applied down a tile and then across it."""

    data: Array  # B: (m + 2, m + 2)
    weight: Array  # G: (m + 2, 3)
    result: Array  # A: (m, m + 2)


@cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook: evaluate at some points and at infinity, multiply, and interpolate; then transposed."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])

    return Transforms(np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T)


def transformed(weight: Array, tile: int) -> Array:
    """From a Conv's weight, one (input channels, output channels) matrix for each product."""
    taps, matrix = weight.transpose(2, 3, 1, 0), transforms(tile).weight
    return np.asarray(np.kron(matrix, matrix) @ taps.reshape(9, -1)).reshape(-1, *taps.shape[2:])


class Rows(NamedTuple):
    """Where a matrix keeps each pixel."""

    pixels: Array  # (batch, height, width) row numbers
    zero: int  # a row that is all zeros
    height: int  # of the matrix

    @staticmethod
    def in_order(batch: int, height: int, width: int) -> "Rows":
        count = batch * height * width
        return Rows(np.arange(count).reshape(batch, height, width), count, count + 1)

    def tiles(self, tile: int, margin: int) -> Array:
        """The rows of each tile, with this margin round it: (pixels of a tile, tiles)."""
        sides = [(margin, margin + -size % tile) for size in self.pixels.shape[1:]]
        padded = np.pad(self.pixels, [(0, 0), *sides], constant_values=self.zero)
        side = tile + 2 * margin
        views = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))[:, ::tile, ::tile]
        return views.reshape(-1, side * side).T

    def tiled(self, tile: int, strips: list[slice]) -> "Rows":
        """The order in which Winograd leaves the same pixels: by strip, by place in the tile, and by tile.

        Each tile gets one more line, of zeros, from a zero row in its transform. That spares copying to add them.
        """
        old = self.tiles(tile, 0)
        order = np.concatenate(
            [np.pad(old[:, strip], [(0, tile), (0, 0)], constant_values=self.zero).ravel() for strip in strips]
        )
        new = np.empty(self.height, np.int64)
        new[order] = np.arange(len(order))
        return Rows(new[self.pixels], len(order) - 1, len(order))

    def taken_from(self, other: "Rows") -> Array:
        """The Gather that puts the rows of `other` in this order."""
        order = np.full(self.height, other.zero)
        order[self.pixels] = other.pixels
        return order
