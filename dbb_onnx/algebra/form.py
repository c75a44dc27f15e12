"""A tensor described as `bias + sum of terms`, and the paper's transforms as operations on that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from dbb_onnx.algebra import cost, kernel
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.bias import Bias
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import Dim, Shape
from dbb_onnx.algebra.size_functions import broadcast
from dbb_onnx.algebra.term import Filter, Kind, Layout, Source, Term
from dbb_onnx.algebra.window import POINT, Window
from dbb_onnx.algebra.wiring import Wiring, overlap
from dbb_onnx.errors import Refusal


class Move(Enum):
    """What no single operator stands for: it happens when two forms meet."""

    COMPOSE = auto()
    ALIGN = auto()
    FOLD_FORWARD = auto()
    SHARE_PAD = auto()
    THROUGH_CONCAT = auto()
    DROP_CHANNELS = auto()
    BORDER_TERM = auto()
    ASSUME_FINITE = auto()  # which no pass allows by itself


# These count only where they stand alone. Once two terms join, they were steps towards merging a block.
LONE_MOVES = (Move.FOLD_FORWARD, Move.THROUGH_CONCAT, Move.DROP_CHANNELS, Move.ASSUME_FINITE)


class BorderRefusal(Refusal):
    """A tensor is padded with something other than its bias."""

    def __init__(self, with_zeros: bool) -> None:
        what = "zeros" if with_zeros else "another value"
        super().__init__(
            f"it pads with {what} after a bias or shift, so merging the two would change the border pixels"
        )
        self.with_zeros = with_zeros


@dataclass(slots=True)
class Form:
    """Never changed once made. Outside its extent, where no term reaches its source, it is its bias."""

    terms: tuple[Term, ...]
    bias: Lazy[Bias]
    biased: int  # one bit for each channel whose bias may not be zero
    layout: Layout
    batch: Dim
    channels: int
    lengths: Shape
    epsilon: float  # of the element type
    ragged: bool = False  # the terms are not known to be of one size, so their sum may broadcast
    moves: frozenset[Move] = frozenset()
    depth: int = 0  # the most weights that were multiplied together
    drops_channels: bool = False
    credit: float = 0.0  # for the branches that were joined in it

    @staticmethod
    def of(source: Source, epsilon: float) -> "Form":
        """The source itself."""
        term = Term(source, Filter.unit(source.channels, (POINT,) * len(source.lengths)))
        bias = Lazy(Bias.zeros, source.channels)
        return Form((term,), bias, 0, source.layout, source.batch, source.channels, source.lengths, epsilon)

    def constant(self, values: Array | float, channels: int | None = None) -> "Form":
        """A tensor of this extent that is one number, or one for each channel."""
        channels = channels or self.channels
        bias = Lazy(Bias.of, np.broadcast_to(values, channels), keep=True)
        biased = (1 << channels) - 1 if np.any(values) else 0
        return Form((), bias, biased, self.layout, self.batch, channels, self.lengths, self.epsilon)

    def per_channel(self, constant: Array) -> Array:
        """A constant that is broadcast against this tensor, as one value for each channel."""
        rank = len(self.layout)
        shape = (1,) * (rank - constant.ndim) + constant.shape
        if constant.ndim > rank or constant.size != shape[self.layout[1]] or constant.size not in (1, self.channels):
            raise Refusal("its constant varies along another axis than the channels, so no weight or bias can hold it")
        return np.broadcast_to(kernel.widened(constant).ravel(), self.channels)

    def scaled(self, factors: Array) -> "Form":
        """Transform I, with `shifted`."""
        return self.through(Filter.scale(factors, len(self.lengths)))

    def shifted(self, offsets: Lazy[Array]) -> "Form":
        bias = Lazy(Bias.plus, self.bias, Lazy(Bias.of, offsets), keep=True)
        return replace(self, bias=bias, biased=(1 << self.channels) - 1)

    def padded(self, window: Window, fill: Array | float = 0.0) -> "Form":
        """Inside a ring of `fill`, or cropped."""
        return self.through(Filter.unit(self.channels, window), fill)

    def through(self, outer: Filter, fill: Array | float = 0.0) -> "Form":
        """Transforms III and V: a convolution of this tensor, which is padded with `fill`."""
        if len(outer.wiring.reads) != self.channels:
            raise Refusal("its weight does not fit the number of channels of its input")
        if outer.kind > Kind.SCALE and len({term.source.tensor for term in self.terms}) > 1:
            raise Refusal("")  # it would become several Convs, which is no near miss
        terms = [Term(term.source, both) for term in self.terms if (both := outer.after(term.filter))]
        self._check_border(outer.window, fill)
        self._check_cancellation(outer)

        channels, bias, biased = len(outer.wiring.writes), self.bias, self.biased
        if outer.kind > Kind.UNIT:
            if biased:
                bias = Lazy(Bias.through, bias, outer.weight, outer.wiring.groups, keep=True)
            else:
                bias = Lazy(Bias.zeros, channels)
        moves = self.moves
        if outer.kind > Kind.SCALE:
            biased = (1 << channels) - 1 if biased else 0
            inner = max((term.filter.kind for term in self.terms), default=Kind.UNIT)
            if min(inner, outer.kind) > Kind.PICK:
                moves |= {Move.COMPOSE}
            elif inner is Kind.SCALE or (inner is Kind.UNIT and biased):
                moves |= {Move.FOLD_FORWARD}
        lengths = windows.outputs(outer.window, self.lengths)
        result = Form((), bias, biased, self.layout, self.batch, channels, lengths, self.epsilon, self.ragged, moves)
        result.depth, result.drops_channels = self.depth + (outer.kind > Kind.UNIT), self.drops_channels
        result.credit = self.credit
        result._with(terms)
        if outer.kind is Kind.SCALE and self.epsilon == kernel.epsilon(np.float16):
            is_sum = sum(len(term.filter.wiring.writes) for term in result.terms) > channels
            if is_sum and np.abs(outer.weight.get()).max() > 1:
                raise Refusal("its scale could overflow float16 in a part of the sum before it")
        return result

    def _check_border(self, window: Window, fill: Array | float) -> None:
        """Composing is exact only if what pads this tensor is what its own formula gives there."""
        if windows.is_pointwise(window):
            return
        if self.ragged:
            raise Refusal("the branches of a sum may differ in size and be broadcast, which one Conv cannot do")
        overhangs = [axis.overhangs(length) for axis, length in zip(window, self.lengths, strict=True)]
        if not any(map(any, overhangs)):
            return
        for source, inner in self.terms:
            for (before, after), axis, length in zip(overhangs, inner.window, source.lengths, strict=True):
                spills_before, spills_after = axis.spills(length)
                if (before and spills_before) or (after and spills_after):
                    raise Refusal(
                        "it pads the result of a Conv, pool or crop, so merging the two would change the border pixels"
                    )
        if (self.biased or np.any(fill)) and not self.bias.get().equals(fill, self.epsilon):
            raise BorderRefusal(with_zeros=not np.any(fill))

    def _check_cancellation(self, outer: Filter) -> None:
        """`w * (x - mean)` is exact near the mean, where `w * x - w * mean` cancels two large rounded terms."""
        if not self.biased or outer.kind is Kind.UNIT:
            return
        is_mixed = all(term.filter.mixes for term in self.terms)
        if is_mixed and outer.kind is Kind.SCALE:  # the sums before it were rounded at that size already
            return
        bias = self.bias.get()
        largest = np.abs(bias.value).max()
        if not is_mixed:
            largest = max(largest, bias.largest_after(outer.weight.get(), outer.wiring.groups))
        if largest > kernel.largest_shift(min(self.epsilon, kernel.epsilon(np.float32)) if is_mixed else self.epsilon):
            raise Refusal("a large shift comes before it, and folding that in would lose precision")

    def plus(self, other: "Form") -> "Form":
        """Transforms II and VI."""
        if self.channels != other.channels:
            raise Refusal("its operands have different numbers of channels, so they cannot be added as kernels")
        return replace(
            self._meeting(other),
            bias=Lazy(Bias.plus, self.bias, other.bias, keep=True),
            biased=self.biased | other.biased,
            batch=broadcast(self.batch, other.batch),
            lengths=tuple(map(broadcast, self.lengths, other.lengths)),
            ragged=self.ragged or other.ragged or (self.batch, self.lengths) != (other.batch, other.lengths),
        )._with(other.terms, self.terms)

    def concat(self, other: "Form") -> "Form":
        """Transform IV: the channels of `other` after these."""
        if self.ragged or other.ragged:
            raise Refusal("the branches of a sum may differ in size and be broadcast, which one Conv cannot do")
        return replace(
            self._meeting(other, Move.THROUGH_CONCAT),
            bias=Lazy(Bias.joined, self.bias, other.bias, keep=True),
            biased=self.biased | (other.biased << self.channels),
            channels=self.channels + other.channels,
        )._with((Term(source, part.moved(self.channels)) for source, part in other.terms), self.terms)

    def _meeting(self, other: "Form", *moves: Move) -> "Form":
        """This form, with the history of both."""
        return replace(
            self,
            moves=self.moves.union(other.moves, moves),
            credit=self.credit + other.credit,
            depth=max(self.depth, other.depth),
            drops_channels=self.drops_channels or other.drops_channels,
        )

    def bias_mask(self, channels: range) -> int:
        """The bits of `biased` for these channels."""
        return (self.biased >> channels.start) & ((1 << len(channels)) - 1)

    def sliced(self, channels: range) -> "Form":
        if not channels:
            raise Refusal("its result is empty, so there is nothing to merge")
        terms = tuple(
            Term(source, part.writing(kept).moved(-channels.start))
            for source, part in self.terms
            if (kept := overlap(part.wiring.writes, channels))
        )
        bias = Lazy(Bias.part, self.bias, channels, keep=True)
        result = replace(self, terms=terms, bias=bias, biased=self.bias_mask(channels), channels=len(channels))
        if len(channels) < self.channels:
            result.drops_channels = True
            if any(part.kind > Kind.SCALE for _, part in self.terms):
                result.moves |= {Move.DROP_CHANNELS}
        return result

    def unbiased(self) -> "Form":
        """The same tensor, with its bias written as a Conv of ones. Zeros can then pad it."""
        if not self.terms:
            raise Refusal("")
        source, part = self.terms[0]
        if not windows.is_pointwise(part.window) or source.ones:
            raise Refusal("its bias varies by position, and the size that it would need is not known")
        weight = Lazy(lambda bias: bias.value.reshape(-1, 1, *(1,) * len(part.window)), self.bias)
        ones = source._replace(batch=1, channels=1, ones=True)
        term = Term(ones, Filter(Kind.CONV, Wiring(range(1), range(self.channels)), part.window, weight))
        bias = Lazy(Bias.zeros, self.channels)
        return replace(self, terms=(*self.terms, term), bias=bias, biased=0, moves=self.moves | {Move.BORDER_TERM})

    def transposed(self, perm: Sequence[int]) -> "Form":
        return replace(self, layout=tuple(perm.index(axis) for axis in self.layout))

    def _with(self, new: Iterable[Term], settled: Iterable[Term] = ()) -> "Form":
        """Fill in the terms of a form being made, joining those of one source where that is cheaper."""
        terms, pending = list(settled), list(new)[::-1]
        while pending:
            term = pending.pop()
            joins = [
                (cost.term(both) - cost.term(term) - cost.term(old) - cost.joining(term, old), index, both)
                for index, old in _neighbours(term, terms)
                if (part := old.filter.plus(term.filter, term.source.lengths if self.ragged else None))
                and (both := Term(term.source, part))
            ]
            change, index, both = min(joins, default=(0.0, 0, term))
            if change >= 0:
                terms.append(term)
                continue
            old = terms.pop(index)
            self.credit += cost.credit(term, old)
            self.moves = self.moves.difference(LONE_MOVES)
            if old.filter.window != term.filter.window and min(old.filter.kind, term.filter.kind) > Kind.SCALE:
                self.moves |= {Move.ALIGN}
            pending.append(both)
        self.terms = tuple(terms)
        return self


def _neighbours(term: Term, others: Sequence[Term]) -> list[tuple[int, Term]]:
    """Those of its source that write the same channels, or the nearest ones. No other could be joined with it."""
    writes = term.filter.wiring.writes
    gaps = {
        index: max(0, other.filter.wiring.writes.start - writes.stop, writes.start - other.filter.wiring.writes.stop)
        for index, other in enumerate(others)
        if other.source == term.source
    }
    nearest = min(gaps.values(), default=0)
    return [(index, others[index]) for index, gap in gaps.items() if gap == nearest]
