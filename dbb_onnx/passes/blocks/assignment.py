"""`t[:, a:b] = u` along the channels is `concat(t[:, :a], u, t[:, b:])`. Exporters write it as a ScatterND."""

from functools import reduce
from itertools import groupby

import numpy as np

from dbb_onnx.algebra import Array, Dim, Form, Shape
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import RESHAPES, Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass

MOST_PIECES = 16


def assignment(node: Node, output: Tensor) -> LinearOp | None:
    data, indices, updates = node.operands
    if (
        not updates.is_data
        or node.attributes.get("reduction", "none") != "none"
        or not (data.is_data or data.uniform is not None)
    ):
        return None
    dims = data.fact.dims
    positions = _positions(indices, dims)
    partial = {axis: places for axis, places in enumerate(positions) if places is not None}
    if len(partial) != 1 or len(updates.fact.dims) != len(dims):
        raise Refusal("it assigns to more than a set of channels")
    ((axis, places),) = partial.items()

    def apply(base: Form, new: Form) -> Form:
        if axis != base.layout[1] or new.channels != len(places):
            raise Refusal("it assigns along another axis than the channels")
        if (np.diff(places) < 1).any() or not 0 <= places[0] <= places[-1] < base.channels:
            raise Refusal("it assigns to channels out of order")
        pieces, start, taken = [], 0, 0
        for is_new, run in groupby(np.isin(np.arange(base.channels), places)):
            count = len(list(run))
            pieces.append(
                new.sliced(range(taken, taken + count)) if is_new else base.sliced(range(start, start + count))
            )
            start, taken = start + count, taken + count * bool(is_new)
            if len(pieces) > MOST_PIECES:
                raise Refusal("the channels that it assigns to are too scattered")
        return reduce(Form.concat, pieces)

    return LinearOp([data, updates], apply)


def _positions(indices: Tensor, dims: Shape) -> list[Array | None]:
    """For each axis of a grid of indices, its places along that axis; None where that is all of them, in order."""
    grid, maker = indices.fact.dims[:-1], indices.producer
    if indices.fact.dims[-1:] != (len(grid),) or not 0 < len(grid) <= len(dims):
        raise Refusal("its positions are not a grid")
    if maker and maker.op == "Concat" and maker.arity == len(grid) > 1 and maker.attributes["axis"] in (-1, len(grid)):
        lines = [_line(tensor, axis, grid) for axis, tensor in enumerate(maker.inputs)]
    elif indices.fact.constant:
        lines = [_along(part, axis) for axis, part in enumerate(np.moveaxis(indices.value(), -1, 0))]
    else:
        raise Refusal("its positions depend on the data")
    return [None if _is_all(line, size) else _known(line, size) for line, size in zip(lines, dims, strict=False)]


def _line(tensor: Tensor, axis: int, grid: Shape) -> Array | Dim:
    """One coordinate of a grid, which is a list spread along its own axis. A length stands for a Range up to it."""
    node, shape = tensor.producer, tensor.fact.dims[:-1]
    if node and node.op == "Unsqueeze" and node.inputs[0].fact.shape == shape:
        tensor = node.inputs[0]
        node = tensor.producer
    if node and node.op == "Expand":
        tensor = node.inputs[0]
        node = tensor.producer
        shape = (1,) * (len(grid) - len(tensor.fact.dims)) + tensor.fact.dims
    if tensor.fact.constant:
        return np.broadcast_to(_along(tensor.value().reshape(shape), axis), grid[axis])  # type: ignore[arg-type]
    node = tensor.chain(RESHAPES)[0].producer
    is_line = shape == tuple(size if at == axis else 1 for at, size in enumerate(grid))
    if not (is_line and node and node.op == "Range" and (node.inputs[0].scalar, node.inputs[2].scalar) == (0, 1)):
        raise Refusal("its positions are not a grid")
    return grid[axis]


def _along(coordinates: Array, axis: int) -> Array:
    lines = np.moveaxis(coordinates, axis, -1).reshape(-1, coordinates.shape[axis] or 1)
    if not lines.size or (lines != lines[0]).any():
        raise Refusal("its positions are not a grid")
    return np.asarray(lines[0])


def _is_all(line: Array | Dim, size: Dim) -> bool:
    if isinstance(line, np.ndarray):
        return len(line) == size and np.array_equal(line, np.arange(len(line)))
    return line == size


def _known(line: Array | Dim, size: Dim) -> Array:
    if not (isinstance(line, np.ndarray) and isinstance(size, int)):
        raise Refusal("it assigns to part of a symbolic size")
    return np.where(line < 0, line + size, line)


PASS = Pass(
    "assignment",
    "Merge through an assignment to some channels, as LoRA on part of a layer has",
    "assignment to channels merged",
    rules={"ScatterND": assignment},
)
