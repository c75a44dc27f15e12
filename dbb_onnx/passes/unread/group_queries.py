"""`q repeat(k) = ungroup(group(q) k)`: the queries that share a head of keys or values become more rows for that head.

And `q (k s) = (q s) k`. Both spare copies of a cache that is far larger than the queries.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Dim, Size, guess, volume
from dbb_onnx.algebra.size import least, made_by
from dbb_onnx.algebra.size_functions import stretches_to, unless_zero
from dbb_onnx.graph import Builder, Graph, Node, Number, Pattern, Rewrite, Tensor, match
from dbb_onnx.graph.axes import permutation
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.shapes import only_data_reader, shape_readers, shapes_anew

_data, _factor = Pattern(), Number()
SCALED = _data * _factor
HEADS = 1  # their axis in a product


class _Repeat(NamedTuple):
    """A tensor whose heads each come `times` in a row."""

    nodes: list[Node]
    source: Tensor  # without the repeats
    times: int


def copy_less(node: Node, graph: Graph) -> Rewrite | None:
    """The way from the keys to the product is Transposes and scales."""
    left, right = node.inputs
    if not (left.is_data and right.is_data and len(left.fact.shape or ()) == len(right.fact.shape or ()) == 4):
        return None
    way, order, scale, keys = list[Node](), [0, 1, 2, 3], 1.0, right
    while (maker := keys.producer) and only_data_reader(keys) and keys.fact.shape:
        if maker.op == "Transpose":
            order, keys = [permutation(maker)[axis] for axis in order], maker.inputs[0]
        elif (found := match(SCALED, keys)) and _may_scale_instead(left, found[_factor]):
            scale, keys = scale * found[_factor], found[_data]
        else:
            break
        way.insert(0, maker)
    repeat = _repeat(keys, order[HEADS]) if only_data_reader(keys) and len(keys.fact.shape or ()) == 4 else None
    if repeat and isinstance(left.fact.dims[HEADS], int) and left.fact.dims[HEADS] != right.fact.dims[HEADS]:
        repeat = None
    is_cache = isinstance(right.fact.dims[-1], Size) and volume(right.fact.dims) > volume(left.fact.dims)
    if not repeat and (scale == 1 or not is_cache):
        return None
    return _Writer(node, graph, way, keys, repeat).write(order, scale)


def _may_scale_instead(queries: Tensor, factor: float) -> bool:
    """In a 16-bit type, the scale is split between the two so that neither leaves its range."""
    return queries.fact.dtype in (TensorProto.FLOAT, TensorProto.DOUBLE) and 2**-10 < abs(factor) < 2**10


def _repeat(keys: Tensor, axis: int) -> _Repeat | None:
    last, dims = keys.producer, keys.fact.dims
    if not last or not isinstance(heads := dims[axis], int) or last.inputs[0].fact.shape is None:
        return None
    source = last.inputs[0]
    if (
        last.op == "Gather"
        and last.is_plain
        and len(source.fact.dims) == 4
        and last.attributes.get("axis", 0) % 4 == axis
    ):
        times = heads // max(1, guess(source.fact.dims[axis]))
        is_repeat = source.fact.dims[axis] * times == heads and times > 1
        return (
            _Repeat([last], source, times)
            if is_repeat and np.array_equal(last.inputs[1].value(), np.arange(heads) // times)
            else None
        )
    spread = source.producer if last.op == "Reshape" and only_data_reader(source) else None
    if not spread or spread.op not in ("Expand", "Tile") or not spread.inputs[1].fact.is_small:
        return None
    few, many = list(spread.inputs[0].fact.shape or ()), list(source.fact.dims)
    if len(few) != 5 or len(many) != 5 or few[axis + 1] != 1 or isinstance(many[axis + 1], Size):
        return None
    times = guess(many.pop(axis + 1))
    if times < 2 or many[axis] * times != heads or (spread.op == "Tile" and few[: axis + 1] + few[axis + 2 :] != many):
        return None
    others = [(many[at], dims[at]) for at in range(4) if at != axis]
    return _Repeat([spread, last], spread.inputs[0], times) if all(_stays(*pair) for pair in others) else None


def _stays(before: Dim, after: Dim) -> bool:
    """In a Reshape, unless it is empty. None of these sizes can grow, so none can shrink either."""
    symbol = made_by(unless_zero, after)
    is_copied = symbol is not None and symbol.operands[0] == before
    return is_copied or stretches_to(after, before) or least(before - after) >= 0


class _Writer:
    def __init__(self, product: Node, graph: Graph, way: list[Node], keys: Tensor, repeat: _Repeat | None) -> None:
        self.product, self.keys, self.repeat, self.way = product, keys, repeat, way
        queries = product.inputs[0]
        self.scaled = match(SCALED, queries) if queries.only_reader else None
        nodes = [*(repeat.nodes if repeat else ()), *way]
        own = [queries.producer] if self.scaled and queries.producer else []
        self.build = Builder(graph, product.outputs[0], [*nodes, *shape_readers(nodes), *own, product])

    def write(self, order: list[int], scale: float) -> Rewrite:
        build, queries, axis = self.build, self.product.inputs[0].name, order[HEADS]
        if scale != 1:
            queries, own = (self.scaled[_data].name, self.scaled[_factor]) if self.scaled else (queries, 1)
            queries = build.node("Mul", queries, build.weight("scale", np.array(scale * own)))
        keys = self._unrepeated(self.repeat, axis) if self.repeat else self.keys.name
        results = self._shapes(keys, axis)
        keys = keys if order == sorted(order) else build.node("Transpose", keys, perm=order)
        if self.repeat:
            heads = self.keys.fact.dims[axis]
            if build[queries].fact.dims[HEADS] != heads:  # it could be one, to be broadcast
                queries = build.node("Expand", queries, build.indices("heads", [heads, 1, 1]))
            grouped = self._regrouped(queries, [1, 1, self.repeat.times, 1], [1, self.repeat.times, 1, 1])
            result = build.node("MatMul", grouped, keys)
            result = self._regrouped(result, [1, self.repeat.times, 1, 1], [1, 1, self.repeat.times, 1])
        else:
            result = build.node("MatMul", queries, keys)
        return build.finish({self.product.outputs[0]: result} | results)

    def _regrouped(self, name: str, times: list[int], over: list[int]) -> str:
        build = self.build
        grown = build.node("Mul", build.node("Shape", name), build.indices("times", times))
        return build.node("Reshape", name, build.node("Div", grown, build.indices("over", over)))

    def _unrepeated(self, repeat: _Repeat, axis: int) -> str:
        build, name, first = self.build, repeat.source.name, repeat.nodes[0]
        if first.op == "Gather":
            return name
        few, many = repeat.source.fact.dims, first.outputs[0].fact.dims
        if any(few[at] != many[at] for at in range(5) if at != axis + 1):  # it may stretch other axes too
            entries = len(first.inputs[1].fact.symbolic_value())
            once = [repeat.times if at == axis + 1 else 1 for at in range(5 - entries, 5)]
            name = build.node("Expand", name, build.node("Div", first.inputs[1].name, build.indices("over", once)))
        return build.with_axes("Squeeze", name, [axis + 1])

    def _shapes(self, keys: str, axis: int) -> dict[Tensor, str]:
        """For the tensors that go, whose sizes are those of the keys or are numbers."""
        results, sources = dict[Tensor, str](), [(keys, at) for at in range(4)]
        for node in self.repeat.nodes if self.repeat else ():
            is_spread = len(node.outputs[0].fact.dims) == 5
            results |= shapes_anew(node.outputs[0], sources[: axis + 1] + sources[axis + 1 - is_spread :], self.build)
        for node in self.way:
            sources = [sources[at] for at in permutation(node)] if node.op == "Transpose" else sources
            results |= shapes_anew(node.outputs[0], sources, self.build)
        return results


PASS = Pass(
    "group-queries",
    "Group the queries in place of repeating heads of keys and values, and scale them in place of the keys",
    "copies of keys and values spared",
    rewriters={"MatMul": copy_less},
    beyond_blocks=True,
)
