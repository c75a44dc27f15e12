"""What operators do to sizes, beyond sums and products.

Each function gives a number for numbers, a simpler size where that is proved, and otherwise a symbol of its own.
They may assume that the run succeeds: nothing is divided by zero, and sizes that meet can be broadcast.
"""

from collections.abc import Sequence
from math import inf

from dbb_onnx.algebra.size import Dim, Shape, Size, derived, guess, is_static, least, made_by, quotient, substituted

END = 2**31 - 1  # no size is larger, so a Slice bound from here on means "to the edge"
WIDEST_BROADCAST = 8  # sizes; past that they nest, so that a long chain of them takes linear time


def minimum(a: Dim, b: Dim) -> Dim:
    if least(a - b) >= 0 or least(b - a) >= 0:
        return b if least(a - b) >= 0 else a
    return derived(minimum, (a, b), min(least(a), least(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if least(a - b) >= 0 or least(b - a) >= 0:
        return a if least(a - b) >= 0 else b
    return derived(maximum, (a, b), max(least(a), least(b)))


def divide(a: Dim, b: Dim) -> Dim:
    """Rounding towards zero, as Div does."""
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b if a * b >= 0 else -(-a // b)
    if (exact := quotient(a, b)) is not None:
        return exact
    if isinstance(b, int):
        if b < 0:
            return -divide(a, -b)
        if least(a) >= 0 or least(-a) >= 0:
            return a // b if least(a) >= 0 else -(-a // b)
    return derived(divide, (a, b), 0 if min(least(a), least(b)) >= 0 else -inf)


def modulo(a: Dim, b: Dim) -> Dim:
    """With the sign of `b`, as Mod has."""
    if b == 0 or quotient(a, b) is not None:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return derived(modulo, (a, b), 0 if least(b) >= 0 else -inf)


def broadcast(*dims: Dim) -> Dim:
    """Numbers that do not fit give the largest, so that a poor guess at an input does no harm."""
    parts = set(dims) - {1}
    if len(parts) < 2:
        return parts.pop() if parts else 1
    if numbers := [dim for dim in parts if isinstance(dim, int)]:
        return max(numbers)
    # In the order of their making, and without nesting, so that the same sizes always give the same symbol.
    sizes = sorted({part for dim in parts if isinstance(dim, Size) for part in _broadcast_of(dim)}, key=_age)
    if large := [size for size in sizes if least(size) > 1]:
        return large[0]
    return derived(broadcast, tuple(sizes), max(0, min(map(least, sizes))))


def stretches_to(size: Dim, whole: Dim) -> bool:
    """Whether a size is 1 or the other in every run. Unlike `broadcast`, this does not assume that the two meet."""
    if isinstance(size, Size) and isinstance(whole, Size):
        return set(_broadcast_of(size)) <= set(_broadcast_of(whole))
    return size in (1, whole)


def _broadcast_of(size: Size) -> list[Size]:
    parts = symbol.operands if (symbol := made_by(broadcast, size)) else ()
    return [each for each in parts if isinstance(each, Size)] if 0 < len(parts) < WIDEST_BROADCAST else [size]


def _age(size: Size) -> tuple[list[tuple[list[int], int]], int]:
    return sorted(([symbol.serial for symbol in factors], each) for factors, each in size.terms), size.number


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(broadcast(*(shape[axis] for shape in shapes if len(shape) >= -axis)) for axis in range(-rank, 0))


def unless_zero(size: Dim, other: Dim) -> Dim:
    """A size that is not negative, or the other if it is zero."""
    if not isinstance(size, Size):
        return size or other
    if least(size) > 0 or size == other:
        return size
    if len(size.terms) == 1 and not size.number:  # a product, which is zero only if a factor is
        may_be_zero = (symbol for symbol in size.symbols if symbol.least < 1)
        if all(substituted(other, {symbol: 0}) == 0 for symbol in may_be_zero):
            return size
    return derived(unless_zero, (size, other), 1 if least(other) > 0 else 0)


def sliced(length: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    """How many positions a Slice keeps."""
    if is_static((length, start, end, step)):
        length, start, end, step = map(guess, (length, start, end, step))
        return len(range(length)[max(start, -length) : end : step or 1])
    if isinstance(step, int) and step > 0:
        if (start, step) == (0, 1) and _position(length, end) == length:
            return length
        first, last = _position(length, start), _position(length, end)
        if first is not None and last is not None:
            return maximum((last - first + (step - 1)) // step, 0)
    if step == -1 and (start == -1 or least(start) >= END) and least(-end) >= END:
        return length
    return derived(sliced, (length, start, end, step), 0)


def _position(length: Dim, bound: Dim) -> Dim | None:
    """Where a bound falls once it is clamped, if it is known which end it counts from."""
    if bound == length or least(bound) >= END:
        return length
    if least(bound) >= 0:
        return 0 if bound == 0 else minimum(bound, length)
    if least(-bound) > 0:
        return 0 if least(-bound) >= END else maximum(length + bound, 0)
    return 0 if bound == -length else None
