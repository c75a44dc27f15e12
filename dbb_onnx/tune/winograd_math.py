"""Winograd's F(m, 3): `y = A ((G w) * (B x))` gives m outputs of three taps from m + 2 products, and not from 3 m."""

from functools import cache
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra.lazy import Array

POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)  # in pairs, whose transforms share their even and odd halves


class Transforms(NamedTuple):
    """Along one axis. The products are those at 0, at each pair of points, and at infinity."""

    data: Array  # B: (m + 2, m + 2)
    weight: Array  # G: (m + 2, 3)
    result: Array  # A: (m, m + 2)


@cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook: evaluate at some points and at infinity, multiply, and interpolate; then transposed."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])

    data = np.linalg.inv(evaluation(tile + 2)).T.round(12)
    # A factor of one costs nothing, so each row of B gets one, and G makes up for it.
    scales = data[np.arange(tile + 2), [2, *[tile] * tile, tile - 1]][:, None]
    return Transforms((data / scales).round(8), evaluation(3) * scales, evaluation(tile).T)
