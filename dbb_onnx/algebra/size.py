"""Sizes that are unknown until the model runs.

Pads, windows and strides turn a size S into `(S + offset) // divisor`, and that family is closed under
all three. So two such sizes are equal at every S exactly when their fields are equal.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from dbb_onnx.errors import Refusal


@dataclass(eq=False, slots=True)
class Symbol:
    guess: int  # a likely value, for costs and checks; never for proofs
    is_disputed: bool = False  # ONNX's inference and onnxruntime give this size different values
    multiples: dict[tuple[int, int, int], "Symbol"] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Size:
    symbol: Symbol
    offset: int = 0
    divisor: int = 1

    def at(self, value: int) -> int:
        return (value + self.offset) // self.divisor

    def solve(self, size: int) -> int:
        """The least value of the symbol that gives `size`."""
        return size * self.divisor - self.offset

    def split(self) -> tuple["Size", int]:
        """This size as `base + shift`. Sizes a fixed distance apart have the same base."""
        shift, offset = divmod(self.offset, self.divisor)
        return Size(self.symbol, offset, self.divisor), shift

    def __add__(self, other: "Dim") -> "Size":
        if isinstance(other, Size):
            return unknown(guess(self) + guess(other))
        return Size(self.symbol, self.offset + int(other) * self.divisor, self.divisor)

    __radd__ = __add__

    def __sub__(self, other: "Dim") -> "Dim":
        if not isinstance(other, Size):
            return self + -other
        (base, shift), (other_base, other_shift) = self.split(), other.split()
        if base != other_base:
            raise Refusal("the difference of unrelated sizes may be negative")
        return shift - other_shift

    def __rsub__(self, other: int) -> "Dim":
        raise Refusal("a number less a size may be negative")

    def __floordiv__(self, other: int) -> "Size":
        return Size(self.symbol, self.offset, self.divisor * int(other))

    def __mul__(self, other: "Dim") -> "Size":
        if other == 1:
            return self
        if isinstance(other, Size):
            return unknown(guess(self) * guess(other))
        base, shift = self.split()
        key = (base.offset, base.divisor, int(other))
        return Size(self.symbol.multiples.setdefault(key, Symbol(guess(base) * int(other))), shift * int(other))

    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def unknown(likely: int = 16) -> Size:
    return Size(Symbol(likely))


def disputed(likely: Dim) -> Size:
    return Size(Symbol(guess(likely), is_disputed=True))


def guess(dim: Dim) -> int:
    return dim.at(dim.symbol.guess) if isinstance(dim, Size) else dim


def volume(dims: Iterable[Dim]) -> int:
    """The likely number of elements."""
    total = 1
    for dim in dims:
        size = dim.at(dim.symbol.guess) if isinstance(dim, Size) else dim
        total *= size if size > 1 else 1
    return total


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Size) for dim in dims)
