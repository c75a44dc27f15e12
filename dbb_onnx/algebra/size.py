"""Sizes that are unknown until the model runs.

A `Size` is a polynomial in symbols. A symbol is an input's size, a size that cannot be told, or a function of other
sizes, such as a quotient rounded down. Sizes are kept in one normal form, so two that compare equal are equal in
every run. That, and `least`, are proofs. `guess` is no proof: it is the value at the likely sizes of the inputs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import gcd, inf, prod
from operator import attrgetter, floordiv, mul
from typing import TypeAlias

LARGEST_PRODUCT = 64  # terms or factors; a larger product is not multiplied out
next_serial = count(1).__next__
_by_age = attrgetter("serial")


@dataclass(eq=False, slots=True)
class Symbol:
    guess: int
    least: float = 0  # in every run that succeeds; -inf if even its sign is unknown
    function: "Callable[..., Dim] | None" = None  # of `operands`, if it follows from other sizes
    operands: "tuple[Dim, ...]" = ()
    newest_unknown: int = 0  # the serial of the latest `unknown` that it rests on; 0 if the inputs' sizes tell it
    serial: int = field(default_factory=next_serial)
    offspring: "dict[object, Symbol]" = field(default_factory=dict, repr=False)  # so that each is made once
    floors: "dict[object, float]" = field(default_factory=dict, repr=False)  # the least of sums that it is in

    @property
    def size(self) -> "Size":
        return Size(frozenset([((self,), 1)]), 0, self.guess)


Factors: TypeAlias = tuple[Symbol, ...]  # oldest first


class Size:
    """`number` plus the sum of `terms`, each a product of symbols with its coefficient. It has one term at least."""

    __slots__ = ("guess", "number", "terms")

    def __init__(self, terms: frozenset[tuple[Factors, int]], number: int, guess: int) -> None:
        self.terms, self.number, self.guess = terms, number, guess

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.number == other.number and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.terms, self.number))

    def __repr__(self) -> str:
        return f"Size(about {self.guess})"

    @property
    def symbols(self) -> set[Symbol]:
        return {symbol for factors, _ in self.terms for symbol in factors}

    @property
    def symbol(self) -> Symbol | None:
        """If the size is one symbol plus a number."""
        (factors, coefficient), *others = self.terms
        return factors[0] if not others and len(factors) == coefficient == 1 else None

    def split(self) -> tuple["Size", int]:
        """This size as `base + shift`. Sizes a fixed distance apart have the same base."""
        return Size(self.terms, 0, self.guess - self.number), self.number

    def __add__(self, other: "Dim") -> "Dim":
        if not isinstance(other, Size):
            return Size(self.terms, self.number + int(other), self.guess + int(other))
        return _sum([*_terms(self), *_terms(other)])

    __radd__ = __add__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -(other if isinstance(other, Size) else int(other))

    def __rsub__(self, other: int) -> "Dim":
        return -self + other

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        if isinstance(other, Size):
            terms, degree = len(self.terms) * len(other.terms), _degree(self) + _degree(other)
            if max(terms, degree) > LARGEST_PRODUCT:
                return derived(mul, (self, other), 0 if min(least(self), least(other)) >= 0 else -inf)
        return _multiplied_out(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Dim":
        """By a positive number. Whole multiples of it move out, and a quotient of a quotient becomes one."""
        if (divisor := int(divisor)) == 1:
            return self
        outside = _sum((factors, coefficient // divisor) for factors, coefficient in _terms(self))
        left = {factors: coefficient % divisor for factors, coefficient in self.terms if coefficient % divisor}
        if not left:
            return outside
        common = gcd(divisor, *left.values())
        inside = _sum((factors, part // common) for factors, part in (*left.items(), ((), self.number % divisor)))
        divisor //= common
        bare = (factors[0] for factors, part in left.items() if len(factors) == 1 and part == common)
        if inner := max((symbol for symbol in bare if symbol.function is floordiv), key=_by_age, default=None):
            dividend, first = inner.operands
            return outside + (dividend + (inside - inner.size) * first) // (guess(first) * divisor)
        lowest = least(inside)
        return outside + derived(floordiv, (inside, divisor), lowest if lowest == -inf else lowest // divisor)


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> list[tuple[Factors, int]]:
    """With the number as a term that has no factors."""
    terms, number = (dim.terms, dim.number) if isinstance(dim, Size) else ((), int(dim))
    return [*terms, ((), number)] if number else [*terms]


def _sum(terms: Iterable[tuple[Factors, int]]) -> Dim:
    total: dict[Factors, int] = {}
    for factors, coefficient in terms:
        total[factors] = total.get(factors, 0) + coefficient
    number = total.pop((), 0)
    if not (kept := frozenset(term for term in total.items() if term[1])):
        return number
    return Size(kept, number, number + sum(each * prod(s.guess for s in factors) for factors, each in kept))


def _degree(size: Size) -> int:
    return max(len(factors) for factors, _ in size.terms)


def _multiplied_out(a: Dim, b: Dim) -> Dim:
    return _sum((tuple(sorted(p + q, key=_by_age)), x * y) for p, x in _terms(a) for q, y in _terms(b))


def input_size(likely: int) -> Size:
    return Symbol(likely).size


def unknown(likely: int = 16) -> Size:
    """A size that equals no other."""
    symbol = Symbol(likely)
    symbol.newest_unknown = symbol.serial
    return symbol.size


def derived(function: Callable[..., Dim], operands: tuple[Dim, ...], lowest: float) -> Size:
    """The symbol for a function of sizes that has no simpler form. Given numbers, the function must give its value."""
    symbols = set().union(*(operand.symbols for operand in operands if isinstance(operand, Size)))
    known, key = max(symbols, key=_by_age).offspring, (function, operands)
    if key not in known:
        likely = max(-(2**63), min(guess(function(*map(guess, operands))), 2**63))
        known[key] = Symbol(likely, lowest, function, operands, max(symbol.newest_unknown for symbol in symbols))
    known[key].least = max(known[key].least, lowest)
    return known[key].size


def made_by(function: Callable[..., Dim], dim: Dim) -> Symbol | None:
    """Its symbol, if a size is just what this function gives."""
    symbol = dim.symbol if isinstance(dim, Size) and not dim.number else None
    return symbol if symbol and symbol.function is function else None


def least(dim: Dim) -> float:
    """A number that it is never below, or -inf."""
    if not isinstance(dim, Size):
        return int(dim)
    total: float = dim.number
    for factors, coefficient in dim.terms:
        lows = [symbol.least for symbol in factors]
        if coefficient < 0 or (min(lows) < 0 and len(lows) > 1):
            return -inf
        total += coefficient * prod(lows)
    floors = factors[0].floors
    return max(total, floors.get(dim.terms, -inf) + dim.number) if floors else total


def require(dim: Dim, lowest: int) -> bool:
    """Note that no run succeeds unless a size is this large. Returns whether that says anything new of a symbol."""
    if not isinstance(dim, Size) or least(dim) >= lowest:
        return False
    if len(dim.terms) > 1:
        for symbol in dim.symbols if least(dim) >= 0 else ():
            symbol.floors[dim.terms] = lowest - dim.number
        return least(dim) >= lowest
    ((factors, coefficient),) = dim.terms
    lowest = -((dim.number - lowest) // coefficient)
    if coefficient < 0 or (lowest > 1 and len(factors) > 1):
        return False
    before = [symbol.least for symbol in factors]
    for symbol in factors if len(factors) == 1 or (lowest == 1 and min(before) >= 0) else ():
        if symbol.function is floordiv:
            require(symbol.operands[0], lowest * guess(symbol.operands[1]))
        if symbol.function in (None, floordiv) or lowest <= 1:  # checks pick sizes by those two kinds alone
            symbol.least = max(symbol.least, lowest)
    return before != [symbol.least for symbol in factors]


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * (dim if isinstance(dim, Size) else int(dim))
    return result


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """If `part` is a factor of `whole` in every run. This is long division."""
    if part == 0:
        return None
    result: Dim = 0
    divisors, by = max(_terms(part), key=_rank)
    for _ in range(LARGEST_PRODUCT):
        if whole == 0:
            return result
        factors, coefficient = max(_terms(whole), key=_rank)
        left = Counter(factors)
        left.subtract(divisors)
        if coefficient % by or min(left.values(), default=0) < 0:
            return None
        step = _sum([(tuple(left.elements()), coefficient // by)])
        result, whole = result + step, whole - _multiplied_out(step, part)
    return None


def _rank(term: tuple[Factors, int]) -> tuple[int, list[int]]:
    return len(term[0]), [symbol.serial for symbol in reversed(term[0])]


def symbols_under(dims: Iterable[Dim]) -> list[Symbol]:
    """With all that they follow from, oldest first."""
    found: set[Symbol] = set()
    pending = list(dims)
    for dim in pending:
        for symbol in dim.symbols - found if isinstance(dim, Size) else ():
            found.add(symbol)
            pending += symbol.operands
    return sorted(found, key=_by_age)


def substituted(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """What a size comes to if some symbols have these values."""
    known: dict[Symbol, Dim] = {}

    def value(size: Dim) -> Dim:
        return sum(coefficient * product(map(known.__getitem__, factors)) for factors, coefficient in _terms(size))

    for symbol in symbols_under([dim]):
        if symbol in values:
            known[symbol] = values[symbol]
        elif symbol.function and (operands := tuple(map(value, symbol.operands))) != symbol.operands:
            known[symbol] = symbol.function(*operands)
        else:
            known[symbol] = symbol.size
    return value(dim)


def guess(dim: Dim) -> int:
    return dim.guess if isinstance(dim, Size) else dim


def volume(dims: Iterable[Dim]) -> int:
    """The likely number of elements."""
    total = 1
    for dim in dims:
        size = dim.guess if isinstance(dim, Size) else dim
        total *= size if size > 1 else 1
    return total


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Size) for dim in dims)


def newest_unknown(dims: Iterable[Dim]) -> int:
    """Zero if these sizes follow from those of the inputs."""
    return max((symbol.newest_unknown for dim in dims if isinstance(dim, Size) for symbol in dim.symbols), default=0)
