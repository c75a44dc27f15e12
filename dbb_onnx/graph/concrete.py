"""Numbers for symbolic sizes: the likely ones, and those at which some nodes run. They steer costs and checks only."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import TypeAlias

from onnx import ValueInfoProto

from dbb_onnx.algebra import Dim, Size, guess
from dbb_onnx.algebra.size import Symbol, symbols_under
from dbb_onnx.graph.facts import declared, likely_shape
from dbb_onnx.graph.nodes import Node

LONGEST = 1 << 24  # that is tried for a symbol
MEETING = ("Add", "Sub", "Mul", "Div", "Sum", "Where", "Max", "Min")
Values: TypeAlias = Mapping[Symbol, int]
Demand: TypeAlias = tuple[Dim, Dim]  # two sizes that should be equal


def likely_inputs(inputs: Sequence[ValueInfoProto], given: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """The shapes that are given, and likely ones for the rest. Axes with one name get one size."""
    shapes = {
        value.name: list(given.get(value.name) or likely_shape(declared(value.type)[1] or [])) for value in inputs
    }
    named = [
        (value.name, axis, dim.dim_param)
        for value in sorted(inputs, key=lambda value: value.name not in given)
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param.strip("?")
    ]
    sizes: dict[str, int] = {}
    for name, axis, label in named:
        sizes.setdefault(label, shapes[name][axis])
    for name, axis, label in (each for each in named if each[0] not in given):
        parts = [part.strip() for part in label.split("+")]  # exporters name a mask's length "past + new"
        is_sum = all(part in sizes or part.isdecimal() for part in parts)
        shapes[name][axis] = sum(sizes[p] if p in sizes else int(p[:6]) for p in parts) if is_sum else sizes[label]
    return shapes


def free_symbols(*dims: Dim) -> list[Symbol]:
    """Those that the sizes follow from, and that follow from nothing."""
    return [symbol for symbol in symbols_under(dims) if not symbol.function]


def evaluate(dim: Dim, values: Values) -> int:
    """Symbols that have no value take their guess."""
    return _evaluated([dim], symbols_under([dim]), values)[0] if isinstance(dim, Size) else dim


def _evaluated(dims: Sequence[Dim], under: Sequence[Symbol], values: Values) -> list[int]:
    known = dict(values)

    def value(dim: Dim) -> int:
        if not isinstance(dim, Size):
            return dim
        return dim.number + sum(scale * prod(map(known.__getitem__, factors)) for factors, scale in dim.terms)

    for symbol in under:
        if symbol not in known:
            known[symbol] = guess(symbol.function(*map(value, symbol.operands))) if symbol.function else symbol.guess
    return list(map(value, dims))


def solve(size: Dim, wanted: Dim, symbols: Sequence[Symbol], values: Values) -> int:
    """The least value that these symbols can all have for `size` to reach `wanted`. It is taken to grow with them."""
    under = symbols_under([size, wanted])

    def is_reached(value: int) -> bool:
        found, needed = _evaluated([size, wanted], under, {**values, **dict.fromkeys(symbols, value)})
        return found >= needed

    low = high = int(max(1, *(symbol.least for symbol in symbols)))
    while not is_reached(high):
        if high > LONGEST:
            return low
        high *= 2
    return bisect_left(range(high), True, max(low, high // 2), key=is_reached)


def fitted(demands: Iterable[Demand]) -> dict[Symbol, int]:
    """Values that meet the demands, the earlier ones first."""
    values: dict[Symbol, int] = {}
    for pair in dict.fromkeys(demands):
        for size, wanted in (pair, pair[::-1]):
            if symbols := [symbol for symbol in free_symbols(size) if symbol not in values]:
                values |= dict.fromkeys(symbols, solve(size, wanted, symbols, values))
    return values


def baked_sizes(node: Node) -> list[Demand]:
    """The values that symbolic sizes must have for a constant to be reshaped to them, as a trace leaves behind."""
    if node.op not in ("Reshape", "Expand") or not node.inputs[0].fact.constant:
        return []
    have, wanted = node.inputs[0].fact.dims, node.inputs[1].fact.sizes
    if wanted is None or wanted.shape != (len(have),):
        return []
    pairs = [(size, dim) for size, dim in zip(wanted, have, strict=True) if node.op == "Reshape" or dim != 1]
    fits = all(isinstance(size, Size) or size == dim for size, dim in pairs)
    return [(size, dim) for size, dim in pairs if fits and isinstance(size, Size)]


def demands(node: Node) -> Iterator[Demand]:
    """Sizes that a node needs to be equal, unless it is to broadcast one. A symbolic one comes first."""
    yield from baked_sizes(node)
    shapes = [tensor.fact.shape or () for tensor in node.operands]
    columns: Iterable[Sequence[Dim]] = ()
    if node.op in MEETING:
        columns = zip(*map(reversed, filter(None, shapes)), strict=False)
    elif node.op == "MatMul" and all(len(shape) > 1 for shape in shapes):
        columns = [(shapes[0][-1], shapes[1][-2])]
    elif node.op == "Concat" and shapes[0]:
        joined = node.attributes.get("axis", 0) % len(shapes[0])
        columns = (column for axis, column in enumerate(zip(*shapes, strict=False)) if axis != joined)
    for column in columns:
        for a, b in pairwise(dict.fromkeys(dim for dim in column if dim != 1)):
            yield (a, b) if isinstance(a, Size) else (b, a)
