"""3x3 Convs as Winograd's algorithm. The transforms are sums of phases, and each product is a smaller Conv."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import guess, is_static
from dbb_onnx.algebra.window import Axis
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.tune.alternative import Local, Site
from dbb_onnx.tune.phases import COLUMNS, ROWS, SAME, Grid, Phases, Taps, Tile
from dbb_onnx.tune.runs import RunWriter, runs
from dbb_onnx.tune.winograd_math import transforms

NARROWEST = 24  # channels; below that the transforms cost more than they save
LOWEST = 4  # rows or columns, so that no phase is empty


def _sites(graph: Graph) -> Iterable[Site]:
    found = runs(graph, _is_winograd_conv, _can_follow)
    # Before opset 10, a Slice cannot end at a symbolic size.
    return [run for run in found if graph.context.opset >= 10 or is_static(run[0].outputs[0].fact.dims[2:])]


def _is_winograd_conv(node: Node) -> bool:
    form = filter_form(node) if node.op == "Conv" and node.outputs[0].fact.dtype == TensorProto.FLOAT else None
    if form is None:
        return False
    _, wiring, window, _ = form.terms[0].filter
    is_wide = wiring.groups == 1 and min(wiring.fan_in, wiring.fan_out) >= NARROWEST
    return is_wide and window == (Axis.padded(1, 1, 3),) * 2 and min(map(guess, form.lengths)) >= LOWEST


def _can_follow(node: Node) -> bool:
    shape = node.outputs[0].fact.dims
    is_image = len(shape) == 4 and isinstance(shape[1], int) and node.outputs[0].fact.dtype == TensorProto.FLOAT
    whole = (tensor.fact for tensor in node.inputs if not _is_flat(tensor))
    return is_image and all(fact.dims[1:] == shape[1:] and fact.dtype == TensorProto.FLOAT for fact in whole)


def _is_flat(tensor: Tensor) -> bool:
    """Whether it is the same at every pixel."""
    return all(dim == 1 for dim in (tensor.fact.shape or ())[-2:])


def _tiles(run: Site) -> list[Tile]:
    """Larger tiles save more products, and cost more in sums and in weights."""
    _, channels, height, width = run[0].outputs[0].fact.dims
    tiles = [Tile(4), Tile(2)] if guess(height) >= 8 else [Tile(2)]
    if guess(channels) >= 128 and is_static([height, width]):
        tiles += [Tile(4, 2) if guess(height) >= 20 else Tile(2, 2)]
    return tiles


class _Writer(RunWriter[Grid]):
    def __init__(self, build: Builder, tile: Tile) -> None:
        super().__init__(build)
        self.tile, self.phases = tile, Phases(build, build.replaced[0].inputs[0], tile)

    def enter(self, tensor: Tensor) -> Grid:
        return self.phases.split(tensor.name)

    def leave(self, held: Grid) -> str:
        return self.phases.join(held)

    def pointwise(self, node: Node) -> Grid:
        held = {tensor.name: self[tensor] for tensor in node.inputs if not _is_flat(tensor)}

        def on_phase(row: int, column: int) -> str:
            names = {name: grid[row][column] for name, grid in held.items()}
            return self.build.repeat([node], node.inputs[0], node.inputs[0].name, names)

        return [[on_phase(row, column) for column in range(self.tile.columns)] for row in range(self.tile.rows)]

    def conv(self, node: Node) -> Grid:
        build, data = self.build, node.inputs[0]
        if data in self and not self.phases.have_spare_row:  # which is not zero, as padding must be
            columns = [self._from_phases(column, ROWS) for column in _transposed(self[data])]
            tiles = [self._from_phases(row, COLUMNS) for row in _transposed(columns)]
        else:
            tiles = [self._from_whole(row, COLUMNS) for row in self._from_whole(self.whole(data), ROWS)]
        weights = self._transformed(node.inputs[1].value())
        margin, at_one = weights.shape[-1] // 2, (1, min(1, self.tile.columns - 1))

        def product(row: int, column: int) -> str:
            # The product at the point 1 reaches every output once, so it takes the bias.
            bias = [given.name] if (row, column) == at_one and (given := node.operand(2)) else []
            weight = build.weight("weight", weights[row, column])
            return build.node("Conv", tiles[row][column], weight, *bias, pads=[0, margin, 0, margin])

        products = [[product(row, column) for column in range(len(tiles[0]))] for row in range(len(tiles))]
        rows = [self._to_phases(row, COLUMNS) for row in products]
        return _transposed([self._to_phases(column, ROWS) for column in _transposed(rows)])

    def _transformed(self, weight: Array) -> Array:
        """`G w`: a Conv's weight for the product at each row and column."""
        rows = np.tensordot(transforms(self.tile.rows).weight, weight, (1, 2))[..., None, :]
        if self.tile.columns == 1:
            return rows[:, None]
        return np.tensordot(transforms(self.tile.columns).weight, rows, (1, -1)).swapaxes(0, 1)[..., None]

    def _from_whole(self, data: str, axis: int) -> list[str]:
        """`B x`, each row of B by one strided Conv. Only the last phase needs the last product."""
        if (step := self.phases.steps[axis]) == 1:
            return [data]
        *others, last = map(_taps, transforms(step).data)
        results = [self.phases.filter(data, axis, taps, 0, step) for taps in others]
        return [*results, self.phases.filter(data, axis, last, step - 1, step)]

    def _from_phases(self, phases: Sequence[str], axis: int) -> list[str]:
        """`B x`. The rows for two opposite points are the sum and the difference of the same two halves."""
        if (step := len(phases)) == 1:
            return [*phases]

        def combined(taps: Taps, phase: int = 0) -> str:
            own = [{at // step: gain for at, gain in taps.items() if at % step == index} for index in range(step)]
            return self.phases.sum(zip(phases, own, strict=True), axis, phase)

        first, *middle, last = map(_taps, transforms(step).data)
        results = [combined(first)]
        for taps in middle[::2]:
            gain = taps[step - 2]
            odd = combined({at: each for at, each in taps.items() if at % 2})
            even = combined({at: each / gain for at, each in taps.items() if not at % 2})
            results += [self.phases.sum([(odd, SAME), (even, {0: sign * gain})], axis) for sign in (1, -1)]
        return [*results, combined(last, step - 1)]

    def _to_phases(self, products: Sequence[str], axis: int) -> list[str]:
        """`A m`. Even outputs need only the sum of the products at two opposite points, and odd ones the difference."""
        if len(products) == 1:
            return [*products]
        first, *middle, last = products
        sums, differences = [], []
        for positive, negative in zip(middle[::2], middle[1::2], strict=True):
            sums.append(self.build.node("Add", positive, negative))
            differences.append(self.phases.sum([(sums[-1], SAME), (negative, {0: -2})], axis))
        results = []
        for phase, row in enumerate(transforms(len(middle)).result):
            halves = zip(differences if phase % 2 else sums, row[1:-1:2], strict=True)
            terms = [(name, {0: gain}) for name, gain in (*halves, (first, row[0]), (last, row[-1])) if gain]
            results.append(self.phases.sum(terms, axis, phase))
        return results


def _taps(row: Array) -> Taps:
    """A tile's input starts one pixel before it."""
    return {at - 1: gain for at, gain in enumerate(row.tolist()) if gain}


def _transposed(grid: Grid) -> Grid:
    return [list(column) for column in zip(*grid, strict=True)]


WINOGRAD = Local("Winograd", _sites, _tiles, lambda build, tile: _Writer(build, tile).write())
