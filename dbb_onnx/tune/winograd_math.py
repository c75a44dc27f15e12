"""Winograd's F(m, r): `y = A ((G w) * (B x))` gives m outputs of r taps from n = m + r - 1 products, not from m r."""

from functools import cache
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import Array

POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)  # in pairs, whose transforms share their even and odd halves


class Transforms(NamedTuple):
    """Along one axis. The products are those at 0, at each pair of points, and at infinity."""

    data: Array  # B: (n, n)
    weight: Array  # G: (n, r)
    result: Array  # A: (m, n)


@cache
def transforms(tile: int, taps: int) -> Transforms:
    """Toom-Cook: evaluate at some points and at infinity, multiply, and interpolate; then transposed."""
    count = tile + taps - 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(POINTS[: count - 1], terms, increasing=True), np.eye(terms)[-1]])

    data = np.linalg.inv(evaluation(count)).T.round(12)
    # A factor of one costs nothing, so each row of B gets one, and G makes up for it.
    scales = data[np.arange(count), [2, *[count - 2] * (count - 2), count - 3]][:, None]
    return Transforms((data / scales).round(8), evaluation(taps) * scales, evaluation(tile).T)
