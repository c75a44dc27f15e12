"""The constant part of a form: one value for each channel."""

from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import kernel
from dbb_onnx.algebra.lazy import Array


class Bias(NamedTuple):
    value: Array
    magnitude: Array  # of the numbers that were summed to give `value`, which bounds their rounding

    @staticmethod
    def of(value: Array) -> "Bias":
        value = kernel.widened(value)
        return Bias(value, np.abs(value))

    @staticmethod
    def zeros(channels: int) -> "Bias":
        return Bias.of(np.zeros(channels))

    def plus(self, other: "Bias") -> "Bias":
        return Bias(self.value + other.value, self.magnitude + other.magnitude)

    def joined(self, other: "Bias") -> "Bias":
        return Bias(*map(np.concatenate, zip(self, other, strict=True)))

    def part(self, channels: range) -> "Bias":
        return Bias(*(array[channels.start : channels.stop] for array in self))

    def through(self, weight: Array, groups: int) -> "Bias":
        """What a convolution makes of this bias, away from any border."""
        gains = kernel.response(weight, groups)
        value = gains @ self.value.reshape(groups, -1, 1)
        return Bias(value.ravel(), np.sqrt(np.square(gains) @ np.square(self.magnitude).reshape(groups, -1, 1)).ravel())

    def largest_after(self, weight: Array, groups: int) -> float:
        """How large the products are that a convolution sums when it is given this bias."""
        squares = kernel.response(np.square(weight), groups) @ np.square(self.value).reshape(groups, -1, 1)
        return float(np.sqrt(squares.max()))

    def equals(self, fill: Array | float, epsilon: float) -> bool:
        """Whether `fill` is this bias as an exporter would compute it in a type with this epsilon.

        Exporters hide the terms of a bias, so a small one can be off by the rounding of a large one. One
        outlier must not excuse all the other channels, though.
        """
        scale = np.maximum(self.magnitude, min(self.magnitude.max(), 16 * np.median(self.magnitude)))
        return bool((np.abs(self.value - fill) <= max(2e-6, 2 * epsilon) * scale).all())
