"""What a node keeps of one axis of its data: some positions, or their mean. It can be kept of another tensor too."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import END, Dim, guess
from dbb_onnx.algebra.size import least
from dbb_onnx.algebra.size_functions import sliced
from dbb_onnx.graph import REALS, Builder, Node, Tensor
from dbb_onnx.graph.axes import reduced_axes, slice_bounds
from dbb_onnx.graph.operators import REARRANGING

LAST = 2**63 - 1


class Selection(NamedTuple):
    axis: int
    kept: Dim  # positions
    of: Callable[[Builder, str, int], str]  # writes it for a tensor and its axis, which stays even if one is left
    rest: Callable[[Builder, str], str] = lambda build, name: name  # what else the node does
    is_edge: bool = False  # so many from either end, which is also right for an operand of one that is broadcast
    end: int | None = None  # 0 or -1, if it keeps just that position
    most: int | None = None  # if it keeps so many, or all there are
    is_mean: bool = False
    is_scattered: bool = False  # each position is copied by itself
    is_computed: bool = False  # the positions are not constants
    may_vanish: bool = False  # it can keep nothing of an axis that is not empty
    batch: Dim = 1  # the size of the first axis, if each row picks other positions
    helpers: tuple[Node, ...] = ()  # that spread its indices


def selections(node: Node) -> Iterator[Selection]:
    """Only those that keep no more positions than there are, at any size."""
    data = node.inputs[0]
    if data.is_data and data.fact.shape and node.outputs[0].fact.shape is not None:
        yield from READERS[node.op](node)


def fronts(data: Tensor, readers: list[Node]) -> Iterator[Selection]:
    """The first positions of an axis, if they hold all that several nodes read. Each node then works as before."""
    ends = [_ends(node) if node.op in ("Slice", "Gather") and node.is_plain else {} for node in readers]
    for axis in ends[0] if data.is_data and not any(node.in_call for node in readers) else ():
        if all(axis in each for each in ends) and (end := max(each[axis] for each in ends)) > 0:
            yield Selection(axis, sliced(data.fact.dims[axis], 0, end, 1), _slicing(0, end, 1), is_edge=True, most=end)


def _ends(node: Node) -> dict[int, int]:
    """For each axis on which it counts from the front, how far it reads."""
    if node.op == "Slice":
        return {axis: end for axis, (start, end, step) in slice_bounds(node).items() if min(start, end, step) >= 0}
    indices, axis = node.inputs[1].value(), node.attributes.get("axis", 0) % len(node.inputs[0].fact.dims)
    return {axis: int(indices.max()) + 1} if indices.size and indices.min() >= 0 else {}


def _one_end(axis: int, position: int) -> Selection:
    """The first or the last, of an axis that has one. A Gather's result is known to have a size of one."""

    def of(build: Builder, name: str, at: int) -> str:
        if position and build.opset < 11:
            return build.slice(name, {at: (-1, LAST, 1)})
        return build.node("Gather", name, build.indices("position", [position]), axis=at)

    return Selection(axis, 1, of, is_edge=True, end=position)


def _slice(node: Node) -> Iterator[Selection]:
    bounds = slice_bounds(node) if node.is_plain else {}
    for axis, (start, end, step) in bounds.items():
        length, count = node.inputs[0].fact.dims[axis], node.outputs[0].fact.dims[axis]
        is_edge = step == 1 and ((start == 0 < end) or (start < 0 and end >= END))
        if is_edge and 1 in (end, -start) and least(length) > 0:
            selection = _one_end(axis, start)
        else:
            may_vanish = not is_edge and least(count) < 1
            selection = Selection(axis, count, _slicing(start, end, step), is_edge=is_edge, may_vanish=may_vanish)
            if is_edge:
                most = -start or end
                selection = selection._replace(most=most, end=start if most == 1 else None)
        yield selection._replace(rest=_sliced({at: bound for at, bound in bounds.items() if at != axis}))
    yield from () if bounds else _computed_edge(node)


def _computed_edge(node: Node) -> Iterator[Selection]:
    """Such as `x[:, -k:]`, where `k` follows from sizes."""
    operands = node.operands[1:]
    if len(operands) < 3 or not all(each.fact.is_small and each.fact.elements == 1 for each in operands):
        return
    start, end, axis, *steps = (each.fact.symbolic_value().item() for each in operands)
    is_edge = (start == 0 and least(end) > 0) or (least(-start) > 0 and least(end) >= END)

    def of(build: Builder, name: str, at: int) -> str:
        return build.node(
            "Slice", name, operands[0].name, operands[1].name, build.constant("axis", np.array([at], operands[0].dtype))
        )

    if is_edge and isinstance(axis, int) and steps in ([], [1]):
        axis %= len(node.inputs[0].fact.dims)
        yield Selection(axis, node.outputs[0].fact.dims[axis], of, is_edge=True, is_computed=True)


def _slicing(*bounds: int) -> Callable[[Builder, str, int], str]:
    start, end, step = bounds
    return lambda build, name, at: build.slice(name, {at: (start, end, step)})


def _sliced(bounds: dict[int, tuple[int, int, int]]) -> Callable[[Builder, str], str]:
    return lambda build, name: build.slice(name, bounds) if bounds else name


def _gather(node: Node) -> Iterator[Selection]:
    (data, indices), rank = node.inputs, len(node.inputs[1].fact.shape or ())
    axis = node.attributes.get("axis", 0) % len(data.fact.dims)
    if indices.fact.shape is None or any(size != 1 for size in indices.fact.dims[:-1]):
        return
    if indices.scalar in (0, -1):
        selection = _one_end(axis, int(indices.scalar or 0))
    elif _are_few(indices, count := indices.fact.dims[-1] if rank else 1, data.fact.dims[axis]):
        selection = _by_indices(axis, count, indices)
    else:
        return

    def rest(build: Builder, name: str) -> str:
        if rank > 1:
            return build.with_axes("Unsqueeze", name, range(axis, axis + rank - 1))
        return name if rank else build.with_axes("Squeeze", name, [axis])

    yield selection._replace(rest=rest)


def _by_indices(axis: int, count: Dim, indices: Tensor) -> Selection:
    def of(build: Builder, name: str, at: int) -> str:
        is_list = len(indices.fact.dims) == 1
        flat = indices.name if is_list else build.node("Reshape", indices.name, build.indices("shape", [-1]))
        return build.node("Gather", name, flat, axis=at)

    is_computed = indices.fact.constant is None
    return Selection(axis, count, of, is_scattered=True, is_computed=is_computed, may_vanish=least(count) < 1)


def _are_few(indices: Tensor, count: Dim, length: Dim) -> bool:
    if count == 1 or least(length - count) >= 0:
        return True
    if indices.fact.constant:
        return len(np.unique(indices.value())) == guess(count)
    source = indices.chain(REARRANGING - {"Expand", "Tile", "Concat", "Gather"})[0].producer
    return source is not None and source.op == "TopK"


def _gather_elements(node: Node) -> Iterator[Selection]:
    """Whose indices are the same along every other axis, except perhaps the batch."""
    data, (indices, helpers) = node.inputs[0], node.inputs[1].chain(("Tile", "Expand"))
    dims, own, spread = data.fact.dims, indices.fact.shape or (), node.outputs[0].fact.dims
    axis = node.attributes.get("axis", 0) % len(dims)
    others = [at for at in range(len(dims)) if at != axis]
    if len(own) != len(dims) or own[axis] != spread[axis] or not _are_few(indices, own[axis], dims[axis]):
        return
    if any(spread[at] != dims[at] or own[at] not in ((1,) if at else (1, dims[0])) for at in others):
        return

    def for_each_row(build: Builder, name: str, at: int) -> str:
        if at == 0:  # it has no axis for the batch
            name, at = build.with_axes("Unsqueeze", name, [0]), 1
        rank = len(build[name].fact.dims)
        rows = build.with_axes("Squeeze", indices.name, others[1:]) if others[1:] else indices.name
        laid_out = build.with_axes("Unsqueeze", rows, ones) if (ones := [*range(1, at), *range(at + 1, rank)]) else rows
        if build[name].fact.dims[0] != dims[0]:  # one row for all
            name = build.node("Expand", name, build.sizes([(laid_out, 0), *[1] * (rank - 1)]))
        target = build.sizes([1 if each == at else (name, each) for each in range(rank)])
        return build.node("GatherElements", name, build.node("Expand", laid_out, target), axis=at)

    selection = _by_indices(axis, own[axis], indices)._replace(helpers=tuple(helpers))
    yield selection._replace(of=for_each_row, batch=own[0]) if axis and own[0] != 1 else selection


def _mean(node: Node) -> Iterator[Selection]:
    axes = sorted(reduced_axes(node)) if node.inputs[0].fact.dtype in REALS else []

    def rest(axis: int, build: Builder, name: str) -> str:
        name = build.with_axes("ReduceMean", name, others) if (others := [at for at in axes if at != axis]) else name
        return name if node.attributes.get("keepdims", 1) else build.with_axes("Squeeze", name, axes)

    def of(build: Builder, name: str, at: int) -> str:
        return build.with_axes("ReduceMean", name, [at])

    yield from (Selection(axis, 1, of, partial(rest, axis), is_mean=True) for axis in axes)


READERS: dict[str, Callable[[Node], Iterator[Selection]]] = {
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "ReduceMean": _mean,
}
