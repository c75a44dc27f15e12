"""Where a kernel's taps fall in its source, one `Axis` for each spatial axis.

Output `i` reads the source at `i * stride + start + tap * dilation`, and zero outside it. There are
`(length + extra) // stride` outputs. Windows are aligned by `start`, never by their centres.
"""

from functools import lru_cache
from math import gcd, prod
from typing import Literal, NamedTuple, TypeAlias

from dbb_onnx.algebra.size import Dim, Shape, Size
from dbb_onnx.errors import Refusal

# Transposed: input `i` writes where a forward output `i` would read, into `length * stride + extra` outputs.
# SAME: a strided window on a symbolic size, whose true start depends on that size.
Mode: TypeAlias = Literal["forward", "transposed", "SAME_UPPER", "SAME_LOWER"]


class Verbatim(NamedTuple):
    """Marks a window whose place runtimes work out in ways of their own. Only its weights may change."""

    attributes: tuple[bytes, ...]
    length: Dim  # of the result


class Axis(NamedTuple):
    start: int = 0
    taps: int = 1
    dilation: int = 1
    stride: int = 1
    extra: int = 0
    mode: Mode = "forward"
    verbatim: Verbatim | None = None

    @staticmethod
    def padded(before: int, after: int, taps: int = 1, dilation: int = 1, stride: int = 1) -> "Axis":
        span = (taps - 1) * dilation + 1
        return Axis(-before, taps, dilation if taps > 1 else 1, stride, before + after - span + stride)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def last(self) -> int:
        return self.start + self.span - 1

    @property
    def spacing(self) -> int:
        """The distance between taps, as `gcd` wants it: zero where a single tap leaves it free."""
        return self.dilation if self.taps > 1 else 0

    @property
    def pads(self) -> tuple[int, int]:
        """The padding before and after that gives this window. Negative is a crop."""
        extra = -self.extra if self.mode == "transposed" else self.extra
        return -self.start, extra - self.stride + self.last + 1

    @property
    def output_padding(self) -> int:
        """Of a transposed window: what makes its pads even, or at least not negative."""
        before, after = self.pads
        return before - after if 0 <= before - after < self.stride else max(0, -after)

    def output(self, length: Dim) -> Dim:
        if self.verbatim:
            return self.verbatim.length
        if self.mode == "transposed":
            return length * self.stride + self.extra
        return (length + self.extra) // self.stride

    def overhangs(self, length: Dim) -> tuple[bool, bool]:
        """Whether a tap can fall before, and after, a source of this length."""
        if self.mode != "forward":
            return (self.mode == "transposed" or self.taps > 1 or bool(self.verbatim),) * 2
        slack = 0 if isinstance(length, Size) else (length + self.extra) % self.stride
        return self.start < 0, self.pads[1] > slack

    def spills(self, length: Dim) -> tuple[bool, bool]:
        """Whether one more output before the first, and after the last, could still reach the source."""
        slack = self.stride - 1 if isinstance(length, Size) else (length + self.extra) % self.stride
        return self.last >= self.stride, self.extra + self.start < slack

    def including(self, start: int, last: int, spacing: int = 0) -> "Axis":
        """The smallest window that also has taps from `start` to `last`, `spacing` apart."""
        dilation = gcd(self.spacing, spacing, start - self.start, last - start) or 1
        start, last = min(start, self.start), max(last, self.last)
        return self._replace(start=start, taps=(last - start) // dilation + 1, dilation=dilation)

    def without_crop(self, length: Dim) -> "Axis":
        """The same window with no negative pads: zero taps take the place of a crop."""
        axis = self
        if axis.verbatim or min(axis.pads) >= 0:
            return axis
        if axis.mode == "transposed":
            if axis.start > 0:
                axis = axis.including(0, 0)
            short = -axis.pads[1] - axis.stride + 1  # output_padding makes up the rest
            return axis.including(axis.last, axis.last + short) if short > 0 else axis
        if axis.mode != "forward":
            return axis
        if isinstance(length, int) and axis.pads[1] < 0:
            room = axis.stride - 1 - (length + axis.extra) % axis.stride
            axis = axis._replace(extra=axis.extra + min(room, -axis.pads[1]))
        before, after = axis.pads
        return axis.including(axis.start + min(before, 0), axis.start).including(axis.last, axis.last - min(after, 0))


Window: TypeAlias = tuple[Axis, ...]
POINT = Axis()


def is_pointwise(window: Window) -> bool:
    return window.count(POINT) == len(window)


@lru_cache(maxsize=4096)
def taps(window: Window) -> int:
    return prod(axis.taps for axis in window)


def outputs(window: Window, lengths: Shape) -> Shape:
    return tuple(axis.output(length) for axis, length in zip(window, lengths, strict=True))


@lru_cache(maxsize=4096)
def compose(outer: Window, inner: Window) -> Window:
    """The window of `outer` applied to the result of `inner`."""
    if is_pointwise(outer) or is_pointwise(inner):
        return inner if is_pointwise(outer) else outer
    crops = all(a.mode == "forward" and a.taps == a.stride == 1 and max(a.pads) <= 0 for a in outer)
    if crops and inner[0].mode == "transposed" and not inner[0].verbatim:
        cropped = tuple(
            b._replace(start=b.start - a.start, extra=b.extra + a.extra) for a, b in zip(outer, inner, strict=True)
        )
        if _is_lopsided(cropped) and not _is_lopsided(inner):
            raise Refusal("merging would give the ConvTranspose uneven pads, which onnxruntime cannot run on the GPU")
        return cropped
    if any(axis.mode != "forward" for axis in outer + inner):
        raise Refusal("a ConvTranspose or an automatically padded (auto_pad) layer merges only with a 1x1 Conv")
    return tuple(map(_compose_axis, outer, inner))


def _compose_axis(outer: Axis, inner: Axis) -> Axis:
    dilation = gcd(inner.spacing, outer.spacing * inner.stride) or 1
    return Axis(
        start=inner.start + outer.start * inner.stride,
        taps=(inner.span - 1 + (outer.span - 1) * inner.stride) // dilation + 1,
        dilation=dilation,
        stride=inner.stride * outer.stride,
        extra=inner.extra + outer.extra * inner.stride,
    )


def hull(a: Window, b: Window, lengths: Shape | None) -> Window | None:
    """The smallest window that holds both, if they step through the source together."""
    if a == b:
        return a
    if (lengths and outputs(a, lengths) != outputs(b, lengths)) or not all(map(_in_step, a, b)):
        return None
    both = tuple(p.including(q.start, q.last, q.spacing) for p, q in zip(a, b, strict=True))
    return None if _is_lopsided(both) and not (_is_lopsided(a) or _is_lopsided(b)) else both


def _is_lopsided(window: Window) -> bool:
    """Whether it is a ConvTranspose's, and needs other pads at the end of an axis than at the start."""
    written = (axis.without_crop(0) for axis in window if axis.mode == "transposed")
    return any(axis.pads[0] != axis.pads[1] + axis.output_padding for axis in written)


def _in_step(a: Axis, b: Axis) -> bool:
    if (a.mode, a.stride) != (b.mode, b.stride) or a.verbatim or b.verbatim:
        return False
    if a.mode in ("forward", "transposed") or a.span == b.span:
        return True
    # SAME pads by `span - stride + something`, clipped at zero and then halved.
    return min(a.span, b.span) >= a.stride and a.span % 2 == b.span % 2
