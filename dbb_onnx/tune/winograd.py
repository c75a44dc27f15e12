"""Convs as Winograd's algorithm. The transforms are sums of phases, and each product is a smaller Conv."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import POINT, Array, Axis, Window, guess, is_static
from dbb_onnx.graph import Builder, Graph, Node, Tensor
from dbb_onnx.graph.windows import read_window
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.passes.helpers.writer import Writer
from dbb_onnx.tune.activations import needs_a_conv, with_a_conv
from dbb_onnx.tune.phases import COLUMNS, ROWS, SAME, Grid, Phases, Taps, Tile
from dbb_onnx.tune.sections import Local, Section, connected, is_elementwise
from dbb_onnx.tune.winograd_math import Transforms, transforms

NARROWEST = 24  # channels; below that the transforms cost more than they save
LOWEST = 4  # rows or columns, so that no phase is empty
USUAL = (Axis.padded(1, 1, 3),) * 2


def _sections(graph: Graph) -> Iterable[Section]:
    """Convs that keep the size are connected. Any other is a section by itself."""
    is_new = graph.context.opset >= 10  # before that, a Slice cannot end at a symbolic size
    found = connected(graph, _is_usual_conv, _can_follow)
    sections = [each for each in found if is_new or is_static(each[0].outputs[0].fact.dims[2:])]
    others = (node for node in graph.nodes if _window(node) not in (None, USUAL))
    return sections + [[node] for node in others if is_static(node.inputs[0].fact.dims[2:])]


def _window(node: Node) -> Window | None:
    """Of a Conv whose rows can be transformed, and that has enough work for it."""
    form = filter_form(node) if node.op == "Conv" and node.outputs[0].fact.dtype == TensorProto.FLOAT else None
    if form is None or len(form.lengths) != 2 or min(map(guess, form.lengths)) < LOWEST:
        return None
    _, wiring, (down, across), _ = form.terms[0].filter
    is_wide = wiring.groups == 1 and min(wiring.fan_in * across.taps / 3, wiring.fan_out) >= NARROWEST
    is_plain = down.mode == across.mode == "forward" and down.stride == down.dilation == 1
    return (down, across) if is_wide and is_plain and down.taps in (3, 5) else None


def _is_usual_conv(node: Node) -> bool:
    return _window(node) == USUAL


def _can_follow(node: Node) -> bool:
    if not is_elementwise(node):
        return _is_only_for_convs(node)
    shape = node.outputs[0].fact.dims
    is_image = len(shape) == 4 and isinstance(shape[1], int) and node.outputs[0].fact.dtype == TensorProto.FLOAT
    whole = (tensor.fact for tensor in node.inputs if not _is_flat(tensor))
    return is_image and all(fact.dims[1:] == shape[1:] and fact.dtype == TensorProto.FLOAT for fact in whole)


def _is_only_for_convs(concat: Node) -> bool:
    """Then it is never computed. Each Conv sums over its parts, whose transforms serve every such Concat."""
    if concat.op != "Concat" or (result := concat.outputs[0]).protected:
        return False
    if not (result.readers and all(map(_is_usual_conv, result.readers)) and concat.attributes["axis"] in (1, -3)):
        return False
    shapes = [part.fact.shape or (0, 0) for part in concat.inputs]
    return all(isinstance(s[1], int) and s[1] >= NARROWEST and s[2:] == result.fact.dims[2:] for s in shapes)


def _is_flat(tensor: Tensor) -> bool:
    """Whether it is the same at every pixel."""
    return all(dim == 1 for dim in (tensor.fact.shape or ())[-2:])


def _tiles(section: Section) -> list[Tile]:
    """Larger tiles save more products, and cost more in sums and in weights."""
    _, channels, height, width = section[0].outputs[0].fact.dims
    window = read_window(section[0])
    tiles = [Tile(4), Tile(2)] if guess(height) >= 8 and window[0].taps == 3 else [Tile(2)]
    if window == USUAL and guess(channels) >= 128 and is_static([height, width]):
        tiles += [Tile(4, 2) if guess(height) >= 20 else Tile(2, 2)]
        if guess(width) < 20:
            tiles += [tile._replace(is_unfolded=True) for tile in tiles if tile.columns == 1]
    return tiles


class _Writer(Writer[Grid]):
    def __init__(self, build: Builder, tile: Tile) -> None:
        super().__init__(build)
        first = build.replaced[0]
        window = read_window(first)  # which a section's Convs share
        self.tile, self.window = tile, dict(zip((ROWS, COLUMNS), window, strict=True))
        self.phases = Phases(build, first.inputs[0] if window == USUAL else first.outputs[0], tile)
        self._tiles: dict[Tensor, Grid] = {}
        self._parts: dict[Tensor, list[Tensor]] = {}  # of each Concat

    def enter(self, tensor: Tensor) -> Grid:
        return self.phases.split(tensor.name)

    def leave(self, tensor: Tensor) -> str:
        return self.phases.join(self[tensor])

    def step(self, node: Node) -> Grid:
        if node.op == "Conv":
            return self._conv(node)
        if node.op == "Concat":
            self._parts[node.outputs[0]] = node.inputs
            return []  # only Convs read it, and they go to its parts
        held = {tensor.name: self[tensor] for tensor in node.inputs if not _is_flat(tensor)}

        def on_phase(row: int, column: int) -> str:
            names = {name: grid[row][column] for name, grid in held.items()}
            if needs_a_conv(node):
                return with_a_conv(self.build, node, next(iter(names.values())))
            return self.build.again(node, names)

        return [[on_phase(row, column) for column in range(self.tile.columns)] for row in range(self.tile.rows)]

    def _conv(self, node: Node) -> Grid:
        build, parts = self.build, self._parts.get(node.inputs[0], node.inputs[:1])
        tiles, weights = list(map(self._tiles_of, parts)), self._transformed(node.inputs[1].value())
        ends = np.cumsum([guess(part.fact.dims[1]) for part in parts])
        at_one = (1, min(1, self.tile.columns - 1))
        across = self.window[COLUMNS] if self.tile.columns == 1 and not self.tile.is_unfolded else POINT
        left, right = across.pads
        window = {"pads": [0, left, 0, right], "strides": [1, across.stride], "dilations": [1, across.dilation]}

        def product(row: int, column: int) -> str:
            # The product at the point 1 reaches every output once, so it takes the bias.
            bias = [given.name] if (row, column) == at_one and (given := node.operand(2)) else []
            total = ""
            for grid, weight in zip(tiles, np.split(weights[row, column], ends[:-1], axis=1), strict=True):
                for data, taps in self._terms(grid[row][column], weight):
                    name = build.node("Conv", data, build.weight("weight", taps), *([] if total else bias), **window)
                    total = build.node("Add", name, total) if total else name
            return total

        products = [[product(row, column) for column in range(weights.shape[1])] for row in range(len(weights))]
        rows = [self._to_phases(row, COLUMNS) for row in products]
        return _transposed([self._to_phases(column, ROWS) for column in _transposed(rows)])

    def _terms(self, data: str, weight: Array) -> list[tuple[str, Array]]:
        """The operands of the Convs that add up to one product."""
        if not self.tile.is_unfolded:
            return [(data, weight)]
        return [(self.phases.filter(data, COLUMNS, {at - 1: 1}), weight[..., at, None]) for at in range(3)]

    def _tiles_of(self, data: Tensor) -> Grid:
        """`B x`: a Conv's input for the product at each row and column."""
        if data in self._tiles:
            return self._tiles[data]
        if data in self and not self.phases.have_spare_row:  # which is not zero, as padding must be
            columns = [self._from_phases(column, ROWS) for column in _transposed(self[data])]
            self._tiles[data] = [self._from_phases(row, COLUMNS) for row in _transposed(columns)]
        else:
            self._tiles[data] = [self._from_whole(row, COLUMNS) for row in self._from_whole(self.whole(data), ROWS)]
        return self._tiles[data]

    def _transformed(self, weight: Array) -> Array:
        """`G w`: a Conv's weight for the product at each row and column."""
        rows = np.tensordot(self._transforms(ROWS).weight, weight, (1, 2))[..., None, :]
        if self.tile.columns == 1:
            return rows[:, None]
        return np.tensordot(self._transforms(COLUMNS).weight, rows, (1, -1)).swapaxes(0, 1)[..., None]

    def _from_whole(self, data: str, axis: int) -> list[str]:
        """`B x`, each row of B by one strided Conv. Only the last phase needs the last product."""
        if (step := self.phases.steps[axis]) == 1:
            return [data]
        *others, last = self._data_taps(axis)
        results = [self.phases.filter(data, axis, taps, 0, step) for taps in others]
        return [*results, self.phases.filter(data, axis, last, step - 1, step)]

    def _from_phases(self, phases: Sequence[str], axis: int) -> list[str]:
        """`B x`. The rows for two opposite points are the sum and the difference of the same two halves."""
        if (step := len(phases)) == 1:
            return [*phases]

        def combined(taps: Taps, phase: int = 0) -> str:
            own = [{at // step: gain for at, gain in taps.items() if at % step == index} for index in range(step)]
            return self.phases.sum(zip(phases, own, strict=True), axis, phase)

        first, *middle, last = self._data_taps(axis)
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
        for phase, row in enumerate(self._transforms(axis).result):
            halves = zip(differences if phase % 2 else sums, row[1:-1:2], strict=True)
            terms = [(name, {0: gain}) for name, gain in (*halves, (first, row[0]), (last, row[-1])) if gain]
            results.append(self.phases.sum(terms, axis, phase))
        return results

    def _transforms(self, axis: int) -> Transforms:
        return transforms(self.phases.steps[axis], self.window[axis].taps)

    def _data_taps(self, axis: int) -> list[Taps]:
        """The rows of B, counted from a tile's first output."""
        rows = self._transforms(axis).data.tolist()
        return [{at: gain for at, gain in enumerate(row, self.window[axis].start) if gain} for row in rows]


def _transposed(grid: Grid) -> Grid:
    return [list(column) for column in zip(*grid, strict=True)]


WINOGRAD = Local("Winograd", _sections, _tiles, lambda build, tile: _Writer(build, tile).write())
