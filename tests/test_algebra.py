"""The algebra against a plain NumPy convolution. No ONNX is involved."""

from typing import NamedTuple

import numpy as np
import pytest

from dbb_onnx.algebra.form import BorderRefusal, Form
from dbb_onnx.algebra.lazy import Lazy
from dbb_onnx.algebra.term import Filter, Kind, Source, channels_first
from dbb_onnx.algebra.window import Axis
from dbb_onnx.algebra.wiring import Wiring
from dbb_onnx.errors import Refusal

pytestmark = pytest.mark.parametrize("axes", [1, 2, 3])
SEEDS = range(25)


def convolve(data, weight, groups, pads, dilations, strides):
    data = np.pad(data, [(0, 0), (0, 0), *np.maximum(pads, 0)])
    ends = zip(pads, data.shape[2:], strict=True)
    data = data[(..., *(slice(max(-before, 0), length + min(after, 0)) for (before, after), length in ends))]
    room = np.array(data.shape[2:]) - (np.array(weight.shape[2:]) - 1) * dilations
    total = 0
    for tap in np.ndindex(weight.shape[2:]):
        starts = np.multiply(tap, dilations)
        seen = data[(..., *map(slice, starts, starts + room, strides))]
        parts = zip(np.split(weight[(..., *tap)], groups), np.split(seen, groups, axis=1), strict=True)
        total = total + np.concatenate([np.einsum("oc,nc...->no...", *part) for part in parts], axis=1)
    return total


def per_channel(values, like):
    return values.reshape(-1, *(1,) * (like.ndim - 2))


class Both(NamedTuple):
    """One tensor, as a form and as numbers."""

    form: Form
    value: np.ndarray

    @staticmethod
    def source(random, axes):
        data = random.normal(size=(2, 4, *random.integers(13, 16, axes)))
        return Both(Form.of(Source("x", channels_first(axes + 2), 2, 4, data.shape[2:]), 2.0**-52), data)

    def conv(self, random, channels, taps, pads, dilations, strides):
        groups, reads = int(random.choice([1, 2, 4])), self.form.channels
        weight = random.normal(size=(channels, reads // groups, *taps))
        window = tuple(Axis.padded(*pad, *rest) for pad, *rest in zip(pads, taps, dilations, strides, strict=True))
        form = self.form.through(
            Filter(Kind.CONV, Wiring(range(reads), range(channels), groups), window, Lazy.of(weight))
        )
        return Both(form, convolve(self.value, weight, groups, pads, dilations, strides))

    def any_conv(self, random, padded):
        axes = self.value.ndim - 2
        pads = random.integers(0, 3, (axes, 2)) * padded
        taps, dilations, strides = (random.integers(1, stop, axes).tolist() for stop in (4, 3, 3))
        return self.conv(random, int(random.choice([4, 8])), taps, pads.tolist(), dilations, strides)

    def branch(self, random, strides):
        """Of the same size as any other with these strides, though its window may be off centre."""
        taps, dilations = random.integers(1, 4, len(strides)), random.integers(1, 3, len(strides))
        pads = [(before := int(random.integers(span + 1)), int(span) - before) for span in (taps - 1) * dilations]
        return self.conv(random, 4, taps.tolist(), pads, dilations.tolist(), strides).affine(random)

    def affine(self, random):
        scale, shift = random.normal(size=(2, self.form.channels))
        value = self.value * per_channel(scale, self.value) + per_channel(shift, self.value)
        return Both(self.form.scaled(scale).shifted(Lazy.of(shift)), value)


def assert_describes(form, source, expected):
    assert (form.batch, form.channels, *form.lengths) == expected.shape
    total = np.zeros(expected.shape) + per_channel(form.bias.get().value, expected)
    for _, (_, (reads, writes, groups), window, weight) in form.terms:
        geometry = zip(*((axis.pads, axis.dilation, axis.stride) for axis in window), strict=True)
        total[:, writes] += convolve(source.value[:, reads], weight.get(), groups, *geometry)
    np.testing.assert_allclose(total, expected, rtol=0, atol=1e-12 * abs(expected).max())


def sources(axes):
    for random in map(np.random.default_rng, SEEDS):
        yield random, Both.source(random, axes), random.integers(1, 3, axes).tolist()


def test_compose(axes):
    for random, x, _ in sources(axes):
        y = x.any_conv(random, padded=True).affine(random).any_conv(random, padded=False).affine(random)
        assert len(y.form.terms) == 1
        assert_describes(y.form, x, y.value)


def test_padding_between_two_convs_composes_only_where_it_is_exact(axes):
    ones, ring = [1] * axes, ([3] * axes, [(1, 1)] * axes, [1] * axes, [1] * axes)
    for random, x, _ in sources(axes):
        pointwise = x.conv(random, 8, ones, [(0, 0)] * axes, ones, ones)
        y = pointwise.conv(random, 4, *ring)
        assert_describes(y.form, x, y.value)
        with pytest.raises(BorderRefusal):
            pointwise.affine(random).conv(random, 4, *ring)
        with pytest.raises(Refusal, match="would change the border pixels"):
            y.conv(random, 4, *ring)


def test_add(axes):
    joined = 0
    for random, x, strides in sources(axes):
        a, b = x.branch(random, strides), x.branch(random, strides)
        form = a.form.plus(b.form)
        assert_describes(form, x, a.value + b.value)
        joined += len(form.terms) == 1
        (first,), (second,) = a.form.terms, b.form.terms
        forced = a.form.plus(b.form)
        forced.terms = (first._replace(filter=first.filter.plus(second.filter, None)),)  # whatever it costs
        assert_describes(forced, x, a.value + b.value)
    assert joined


def test_concat_then_slice_or_conv(axes):
    for random, x, strides in sources(axes):
        a, b = x.branch(random, strides), x.branch(random, strides)
        both = Both(a.form.concat(b.form), np.concatenate([a.value, b.value], axis=1))
        assert_describes(both.form, x, both.value)
        channels = range(*sorted(random.choice(9, 2, replace=False).tolist()))
        assert_describes(both.form.sliced(channels), x, both.value[:, channels])
        y = both.any_conv(random, padded=False)
        assert_describes(y.form, x, y.value)


def test_a_conv_of_sliced_channels(axes):
    for random, x, strides in sources(axes):
        wide = Both(x.form.concat(x.form), np.concatenate([x.value] * 2, axis=1)).affine(random)
        channels = range(start := int(random.integers(5)), start + 4)
        part = Both(wide.form.sliced(channels), wide.value[:, channels])
        y = part.conv(random, 8, [2] * axes, [(0, 0)] * axes, [2] * axes, strides)
        assert_describes(y.form, x, y.value)
