"""Sizes for a model's symbolic axes: first those that its graph asks for, and then others to try."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import floordiv
from typing import TypeAlias

from dbb_onnx.algebra import Dim, Size, guess
from dbb_onnx.algebra.size import Symbol, least, symbols_under
from dbb_onnx.algebra.size_functions import divide
from dbb_onnx.algebra.wiring import overlap
from dbb_onnx.graph import INDICES, REALS, Graph, Node, concrete

COMMON = (64, 32, 48, 224, 256, 128, 512, 96, 160, 192, 320, 384, 576, 640, 1024, 1280, 1536, 2048, 4096, 16000)
TOKENS = 16  # each can stand for much work, such as a syllable of speech
COARSEST = 4096  # stride
MOST_PIXELS = 1 << 21


@dataclass(eq=False)
class Extent:
    """The size of the axes that share a name."""

    likely: int
    is_batch: bool = False
    least: int = 1  # with which no tensor is empty
    stride: int = 1  # of the coarsest tensor
    exact: range = range(0)  # with which it meets a fixed size

    @property
    def usual(self) -> int:
        if self.exact:
            return max(self.exact[:4096], key=lambda size: size & -size)  # the roundest
        if self.is_batch:
            return self.likely
        size = self.likely if self.likely >= self.least + self.stride else self.least + 3 * self.stride
        return size + -size % self.stride


Sizes: TypeAlias = dict[Extent, int]


class InputSizes:
    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        """`names` are the inputs whose sizes are ours to choose."""
        by_name: dict[Hashable, Extent] = {}
        self.of_symbol: dict[Symbol, Extent] = {}
        self._integer_lengths: set[Extent] = set()
        for value in (value for value in graph.proto.input if value.name in names):
            dims = graph.tensors[value.name].fact.shape or ()
            for axis, (dim, declared) in enumerate(zip(dims, value.type.tensor_type.shape.dim, strict=False)):
                if isinstance(dim, Size) and dim.symbol:
                    name = declared.dim_param if declared.dim_param.strip("?") else dim
                    likely = guess(dim) if value.type.tensor_type.elem_type not in INDICES else min(guess(dim), TOKENS)
                    extent = self.of_symbol[dim.symbol] = by_name.setdefault(name, Extent(likely))
                    if axis == 0 and len(dims) > 1:
                        extent.is_batch, extent.likely = True, 1
                    elif value.type.tensor_type.elem_type not in REALS:
                        self._integer_lengths.add(extent)
        self.extents = list(by_name.values())
        self.lengths = [extent for extent in self.extents if not extent.is_batch]
        self._numbers: set[int] = set()
        self._relations: dict[Extent, concrete.Demand] = {}  # a size that follows from it, and what that has to reach
        for extent in self.lengths:
            extent.likely = extent.likely if extent.likely > 1 else COMMON[0]
        if self.extents:
            self._learn(graph.nodes)
        if len(self.lengths) > 1:
            self._relate([node for each in graph.with_subgraphs() for node in each.nodes])

    def _learn(self, nodes: Sequence[Node]) -> None:
        dims = {dim for node in nodes for tensor in node.outputs for dim in tensor.fact.shape or ()}
        strides: dict[Symbol, int] = {}
        for symbol, extents in self._extents_under(dims).items():
            terms = [term for each in symbol.operands if isinstance(each, Size) for term in each.terms]
            strides[symbol] = max([1, *(strides[part] // abs(scale) for factors, scale in terms for part in factors)])
            if symbol.function in (floordiv, divide) and isinstance(symbol.operands[1], int):
                strides[symbol] *= symbol.operands[1]
            if len(extents) == 1 and (extent := next(iter(extents))):
                extent.stride = max(extent.stride, min(strides[symbol], COARSEST))
        for dim in (dim for dim in dims if least(dim) < 1):
            if extent := self._extent(dim):
                extent.least = max(extent.least, self._solve(dim, 1))
        for symbol, extent in self.of_symbol.items():
            extent.least = max(extent.least, int(symbol.least))
        for dim, fixed in dict.fromkeys(pair for node in nodes for pair in concrete.demands(node)):
            if isinstance(fixed, int) and fixed > 1 and (extent := self._extent(dim)):
                fitting = range(self._solve(dim, fixed), self._solve(dim, fixed + 1))
                extent.exact = overlap(extent.exact or fitting, fitting) or extent.exact
        reshaped = (node.outputs[0] for node in nodes if node.op == "Reshape" and node.outputs[0].is_data)
        self._numbers = {dim for each in reshaped for dim in each.fact.shape or () if isinstance(dim, int) and dim > 1}

    def _extents_under(self, dims: Iterable[Dim]) -> dict[Symbol, set[Extent | None]]:
        """For each symbol in these sizes, parts first, the extents that it follows from. None stands for any other."""
        extents: dict[Symbol, set[Extent | None]] = {}
        for symbol in symbols_under(dims):
            parts = [part for each in symbol.operands if isinstance(each, Size) for part in each.symbols]
            extents[symbol] = set().union(*(extents[part] for part in parts)) or {self.of_symbol.get(symbol)}
        return extents

    def _relate(self, nodes: Sequence[Node]) -> None:
        """A length that is on only one side of a demand follows the other side, as a mask's does the cache's."""
        demands = list(dict.fromkeys(pair for node in nodes for pair in concrete.demands(node)))
        joined = [dim for node in nodes if node.op == "Concat" for dim in node.outputs[0].fact.shape or ()]
        extents = self._extents_under([*joined, *(dim for pair in demands for dim in pair)])

        def under(dim: Dim) -> set[Extent | None]:
            return set().union(*(extents[symbol] for symbol in (dim.symbols if isinstance(dim, Size) else ())))

        leading: set[Extent | None] = set()
        for pair in demands:
            for own, other in (pair[::-1], pair):
                alone = under(own) - under(other)
                extent = next(iter(alone)) if len(alone) == 1 and under(other) else None
                if extent in self.lengths and extent not in {*leading, *self._relations} and None not in under(other):
                    self._relations[extent] = own, other
                    leading |= under(other)
        # A mask that is read by computed positions makes no demand, but has to be as long as what the graph joins.
        if total := next((dim for dim in joined if len(under(dim).intersection(self.lengths)) > 1), None):
            for symbol, extent in self.of_symbol.items():
                if extent in self._integer_lengths and not extent.exact and extent not in leading | under(total):
                    self._relations.setdefault(extent, (symbol.size, total))

    def _related(self, sizes: Sizes) -> Sizes:
        sizes = dict(sizes)
        for extent, (own, other) in self._relations.items():
            values = {symbol: sizes[each] for symbol, each in self.of_symbol.items()}
            symbols = [symbol for symbol, each in self.of_symbol.items() if each is extent]
            sizes[extent] = concrete.solve(own, other, symbols, values)
        return sizes

    def _with_relations(self, options: Iterable[Sizes]) -> Iterator[Sizes]:
        """Each also as it is, since a demand may be met by broadcasting."""
        return once(each for sizes in options for each in (self._related(sizes), sizes))

    def _extent(self, dim: Dim) -> Extent | None:
        """The one that a size follows from, if there is just one."""
        extents = {self.of_symbol.get(symbol) for symbol in concrete.free_symbols(dim)}
        return extents.pop() if len(extents) == 1 else None

    def _solve(self, dim: Dim, wanted: int) -> int:
        return concrete.solve(dim, wanted, concrete.free_symbols(dim), {})

    def resolve(self, dim: Dim, sizes: Sizes) -> int:
        """One of an input's sizes."""
        return sizes[extent] if (extent := self._extent(dim)) else guess(dim)

    def fitting(self, dim: Dim, given: int) -> int:
        """The given size, unless the graph insists on another."""
        extent = self._extent(dim)
        return extent.usual if extent and extent.exact and given not in (1, *extent.exact[:4096]) else given

    def search(self) -> Iterator[Sizes]:
        """The likeliest first."""
        return self._with_relations(self._search())

    def _search(self) -> Iterator[Sizes]:
        usual = {extent: extent.usual for extent in self.extents}
        yield usual
        for size in (
            *COMMON,
            16,
            8,
            1,
            *sorted(self._numbers)[:16],
            *(4 * size for size in sorted(self._numbers)[:16]),
        ):
            free = [extent for extent in self.lengths if not extent.exact]
            if size ** min(len(free), 2) <= MOST_PIXELS:
                yield usual | dict.fromkeys(free, size)
        for extent in self.extents:  # one may be a cache's length, or the sum of two others
            yield from (usual | {extent: size} for size in (1, 2, 2 * usual[extent], 0))

    def others(self, sizes: Sizes) -> Iterator[Sizes]:
        """With other lengths than these, which work: odd ones, then multiples of the stride, then any."""
        return self._with_relations(self._others(sizes))

    def _others(self, sizes: Sizes) -> Iterator[Sizes]:
        odd = {e: max(sizes[e] // 2, e.least) // 2 * 2 + 2 * index + 1 for index, e in enumerate(self.lengths)}
        yield sizes | odd
        yield sizes | {e: odd[e] + -odd[e] % max(2, e.stride) for e in self.lengths}
        yield sizes | {extent: 2 * sizes[extent] for extent in self.lengths[-1:]}
        yield from (sizes | {extent: each[extent] for extent in self.lengths} for each in self.search())

    def emptied(self, dims: Iterable[Dim]) -> Sizes:
        """The likeliest, but with these lengths at zero."""
        lengths = (extent for extent in map(self._extent, dims) if extent in self.lengths)
        return self._related(next(self._search()) | {extent: 0 for extent in lengths if extent})

    def batched(self, sizes: Sizes) -> Sizes:
        return sizes | {extent: sizes[extent] + 1 for extent in self.extents if extent.is_batch}

    def smaller(self, sizes: Sizes) -> Sizes:
        quarters = {extent: max(sizes[extent] // 4, extent.least) for extent in self.lengths}
        return self._related(sizes | {e: min(sizes[e], size + -size % e.stride) for e, size in quarters.items()})


def once(options: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = []
    for sizes in options:
        if sizes not in seen:
            seen.append(sizes)
            yield sizes
