"""`scale * x + shift` with constants that broadcast against `x` and vary along one axis at most."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra.form import Form, Move
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.term import Kind
from dbb_onnx.errors import Refusal


class Affine(NamedTuple):
    """Each part is a vector with one value for each channel or for all, or None where it does nothing."""

    scale: Array | None
    shift: Array | None
    axis: int | None  # that it varies along, counted from the last: -1, -2, ...

    @staticmethod
    def of(scale: Array | None, shift: Array | None) -> "Affine":
        """From constants as they are broadcast."""
        parts = [part for part in (scale, shift) if part is not None]
        axes = {axis - part.ndim for part in parts for axis, size in enumerate(part.shape) if size != 1}
        if len(axes) > 1:
            raise Refusal(
                "its constant varies along more than one axis, and a layer has one scale and bias for each channel"
            )
        if not all(np.isfinite(part).all() for part in parts):
            raise Refusal("its scale or shift is not finite, and would spread NaN through merged weights")
        scale, shift = (None if part is None else part.ravel() for part in (scale, shift))
        return Affine(scale, shift, min(axes, default=None))

    def shaped(self, part: Array) -> Array:
        """One of the parts, ready to be broadcast."""
        return part.reshape(-1, *(1,) * (-1 - self.axis)) if self.axis else part.reshape(())

    def on(self, form: Form) -> Form:
        """Transform I."""
        kind = max((term.filter.kind for term in form.terms), default=Kind.UNIT)
        if kind is Kind.SCALE or (kind is Kind.UNIT and form.biased):  # one affine on another, with no Conv
            form = replace(form, moves=form.moves | {Move.FOLD_FORWARD})
        if self.scale is not None:
            form = form.scaled(form.per_channel(self.shaped(self.scale)))
        return form if self.shift is None else form.shifted(Lazy.of(form.per_channel(self.shaped(self.shift))))
