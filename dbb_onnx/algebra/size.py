"""Sizes that are unknown until the model runs.

Pads, windows and strides turn a size S into `(S + offset) // divisor`, and that family is closed under
all three. So two such sizes are equal at every S exactly when their fields are equal. Reshapes multiply sizes,
so a symbol can also stand for a product of others.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import NamedTuple, TypeAlias

from dbb_onnx.errors import Refusal


@dataclass(eq=False, slots=True)
class Symbol:
    guess: int  # a likely value, for costs and checks; never for proofs
    is_disputed: bool = False  # ONNX's inference and onnxruntime give this size different values
    product: "Product | None" = None  # what it is equal to, if it is made of other sizes
    serial: int = field(default_factory=count().__next__)
    multiples: "dict[Product, Symbol]" = field(default_factory=dict, repr=False)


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
            raise Refusal("it depends on the difference of two symbolic sizes, which may be negative")
        return shift - other_shift

    def __rsub__(self, other: int) -> "Dim":
        raise Refusal("it subtracts a symbolic size from a number, and the result may be negative")

    def __floordiv__(self, other: int) -> "Dim":
        if other == 1:
            return self
        exact = quotient([self], [other]) if self.symbol.product else None
        return exact or Size(self.symbol, self.offset, self.divisor * int(other))

    def __mul__(self, other: "Dim") -> "Dim":
        return self if other == 1 else product([self, other])

    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


class Product(NamedTuple):
    number: int
    sizes: tuple[Size, ...]  # none of them a product itself, in a fixed order

    @staticmethod
    def of(dims: Iterable[Dim]) -> "Product":
        number, sizes = 1, list[Size]()
        for dim in dims:
            if not isinstance(dim, Size):
                number *= int(dim)
                continue
            own = dim.symbol.product if dim.divisor == 1 else None
            if own and (not dim.offset or (len(own.sizes) == 1 and dim.offset % own.number == 0)):
                number *= own.number
                sizes += [size + dim.offset // own.number for size in own.sizes]
            else:
                sizes.append(dim)
        return Product(number, tuple(sorted(sizes, key=lambda size: (size.symbol.serial, size.divisor, size.offset))))

    def as_dim(self) -> Dim:
        """Equal products get the same symbol."""
        if not (self.sizes and self.number):
            return self.number
        if (self.number, len(self.sizes)) == (1, 1):
            return self.sizes[0]
        base, shift = self.sizes[0].split() if len(self.sizes) == 1 else (self.sizes[0], 0)
        key = Product(self.number, (base, *self.sizes[1:]))
        if key not in base.symbol.multiples:
            base.symbol.multiples[key] = Symbol(self.number * prod(map(guess, key.sizes)), product=key)
        return Size(base.symbol.multiples[key], shift * self.number)


def product(dims: Iterable[Dim]) -> Dim:
    return Product.of(dims).as_dim()


def quotient(whole: Iterable[Dim], part: Iterable[Dim]) -> Dim | None:
    """Of two products, if the second is a factor of the first at every size."""
    above, below = Product.of(whole), Product.of(part)
    left = Counter(above.sizes)
    left.subtract(below.sizes)
    if not below.number or above.number % below.number or min(left.values(), default=0) < 0:
        return None
    return Product(above.number // below.number, tuple(left.elements())).as_dim()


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
