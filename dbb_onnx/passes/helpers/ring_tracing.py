"""Find out whether some nodes make a ring, by running them on a tensor of distinct markers."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dbb_onnx import limits
from dbb_onnx.algebra import END, Array, Shape, Size, is_static, volume
from dbb_onnx.algebra.lazy import force
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import REALS, Node, Tensor, concrete
from dbb_onnx.graph.axes import slice_bounds
from dbb_onnx.graph.constants import MISFITS
from dbb_onnx.graph.numpy_ops import NUMPY_OPS
from dbb_onnx.graph.operators import COMPARISONS

FILLERS = frozenset({"ScatterND", "Where", "Concat", "Add"})
MOVERS = FILLERS | {"Pad", "Transpose", "Slice", "Reshape", "Expand", "Identity", "Squeeze", "Unsqueeze", "Cast"}
# With no quotient among them, and products only of fill values, positions stay a fixed distance from an edge.
HELPERS = (
    MOVERS | COMPARISONS | {"Shape", "Gather", "Range", "Mul", "Sub", "And", "Or", "Not", "ConstantOfShape", "Tile"}
)
MARKER = 2.0**200  # beyond any float32, so that no constant is taken for a marker
WIDEST_REACH = 16


class Ring(NamedTuple):
    amounts: list[tuple[int, int]]
    fill: Array


class Tracer:
    """The nodes that compute `end` from `start`, from constants and from the sizes of `start`."""

    def __init__(self, start: Tensor, end: Tensor) -> None:
        self.start, self.end = start, end
        parts = [dim.split() for dim in start.fact.dims if isinstance(dim, Size)]
        self.bases = dict(sorted(parts, key=lambda part: -part[1]))  # each with its least shift
        self.nodes: list[Node] = []
        leaves: list[Tensor] = []
        seen, stack = {start}, [(end, False)]
        while stack:
            tensor, is_ready = stack.pop()
            node = tensor.producer
            if is_ready and node:
                self.nodes.append(node)
            elif tensor.name and tensor not in seen:
                seen.add(tensor)
                if self._is_leaf(tensor):
                    leaves.append(tensor)
                elif node is None or node.op not in (MOVERS if tensor.is_data else HELPERS):
                    raise Refusal("it looks like hand-built padding, but its width could not be shown to be fixed")
                else:
                    stack += [(tensor, True), *((operand, False) for operand in node.operands)]
        if max(volume(tensor.fact.shape or ()) for tensor in seen) > limits.TRACED_ELEMENTS:
            raise Refusal("it looks like hand-built padding, but the tensor is too large to check that")
        self.sizes = {leaf: leaf.fact.sizes for leaf in leaves if leaf.fact.sizes is not None}
        constants = {leaf: leaf.fact.constant for leaf in leaves if leaf.fact.constant}
        self.constants = {
            leaf: value.astype(np.float64) if leaf.fact.dtype in REALS else value
            for leaf, value in zip(constants, force(*constants.values()), strict=True)
        }
        self.copies = sum(node.outputs[0].is_data and node.op != "Identity" for node in self.nodes)

    def _is_leaf(self, tensor: Tensor) -> bool:
        if tensor.fact.sizes is None:
            return tensor.fact.constant is not None
        return all(dim.split()[0] in self.bases for dim in tensor.fact.sizes.flat if isinstance(dim, Size))

    def ring(self) -> Ring:
        """The ring that the nodes make at every size at which they run."""
        found = [self._trace(sizes) for sizes in self._samples()]
        if not all(found):  # sizes were baked in at export, so try the size that its constants tell
            baked = concrete.fitted(pair for node in self.nodes for pair in concrete.baked_sizes(node))
            likely = {base: concrete.evaluate(base, baked) for base in self.bases}
            found += [
                self._trace(likely | change) for change in ({}, *({base: likely[base] + 3} for base in self.bases))
            ]
        rings = [ring for ring in found if ring]
        if not rings:
            raise Refusal(
                "it looks like hand-built padding, but runs only at the size that it was exported at",
                "give the model's input size with --input-shape" if self.bases else "",
            )
        if any(ring.amounts != rings[0].amounts or not np.array_equal(ring.fill, rings[0].fill) for ring in rings):
            raise Refusal("it looks like hand-built padding, but what it adds depends on the input size")
        return rings[0]

    def _samples(self) -> Iterator[dict[Size, int]]:
        """Try each size at which slices from opposite edges can overlap, then a large one on each axis."""
        if not self.bases:
            yield {}
            return
        bounds = self._bounds()
        reach = max(bounds, default=0)
        if reach > WIDEST_REACH:
            raise Refusal(
                "it looks like hand-built padding, but is too wide to check at every input size", "use --fix-shape"
            )
        for size in range(1, 2 * reach + 2):
            yield {base: size - shift for base, shift in self.bases.items()}
        for large in self.bases:
            yield {
                base: (min(sum(bounds), 4 * WIDEST_REACH) + 2 * reach + 3 if base == large else 2) - shift
                for base, shift in self.bases.items()
            }

    def _bounds(self) -> list[int]:
        """The integers at which the nodes could change their ways as a size grows. Any other misfit is an error."""
        decisive: dict[Tensor, None] = {}
        for node in reversed(self.nodes):
            if node.op == "Mul" and (node.outputs[0].fact.dtype not in REALS or node.outputs[0] in decisive):
                raise Refusal("it looks like hand-built padding, but its width could not be shown to be fixed")
            if node.op == "Slice":
                if not (node.is_plain and is_static(node.inputs[0].fact.dims[axis] for axis in slice_bounds(node))):
                    decisive |= dict.fromkeys(node.operands[1:3] + node.operands[4:])
                    if node.attributes:
                        raise Refusal(
                            "before opset 10, a Slice of a symbolic size cannot be read as padding",
                            "use --opset 13 or --fix-shape",
                        )
                if node.outputs[0] in decisive:
                    decisive[node.inputs[0]] = None
            elif node.op in COMPARISONS or node.op == "Range" or (node.outputs[0] in decisive and node.op != "Shape"):
                decisive |= dict.fromkeys(node.operands)
        values = [np.unique(self.constants[tensor]).tolist() for tensor in decisive if tensor in self.constants]
        for sizes in (self.sizes[tensor] for tensor in decisive if tensor in self.sizes):
            values.append([dim.split()[1] - self.bases[dim.split()[0]] for dim in sizes.flat if isinstance(dim, Size)])
            values.append([dim for dim in sizes.flat if not isinstance(dim, Size)])
        return [max((int(abs(value)) for value in group if abs(value) < END), default=0) for group in values]

    def _trace(self, sizes: dict[Size, int]) -> Ring | None:
        """None if the nodes fail at these sizes, as they would in a runtime."""

        def resolve(dims: Shape) -> list[int]:
            return [sizes[dim.split()[0]] + dim.split()[1] if isinstance(dim, Size) else dim for dim in dims]

        shape = resolve(self.start.fact.dims)
        if min(shape) < 1:
            return None
        if prod(shape) > limits.TRACED_ELEMENTS:
            raise Refusal("it looks like hand-built padding, but the tensor is too large to check that")
        markers = np.arange(MARKER, MARKER * (prod(shape) + 1), MARKER).reshape(shape)
        values = {self.start: markers, **self.constants}
        for leaf, dims in self.sizes.items():
            values[leaf] = np.array(resolve(tuple(dims.flat)), leaf.fact.numpy_type).reshape(dims.shape)
        reads_left = Counter(tensor for node in self.nodes for tensor in node.operands)
        copies = {node.outputs[0] for node in self.nodes if node.op in ("Pad", "ScatterND")}
        spare = {tensor for tensor in copies if reads_left[tensor] == 1}  # which may be written over
        try:
            for node in self.nodes:
                operands = [values.get(tensor) for tensor in node.operands]
                values[node.outputs[0]] = _compute(node, operands, node.inputs[0] in spare)
                reads_left.subtract(node.operands)
                for tensor in (tensor for tensor in node.operands if not reads_left[tensor]):
                    values.pop(tensor, None)
        except ValueError:
            return None
        except (*MISFITS, MemoryError) as error:
            raise Refusal("it looks like hand-built padding, but its width could not be shown to be fixed") from error
        return _ring_round(markers, values[self.end])


def _compute(node: Node, operands: list[Any], may_overwrite: bool) -> Array:
    if node.op == "Cast" and node.inputs[0].is_data:  # to its own type, which a marker would overflow
        return np.asarray(operands[0])
    options = {"copy": not may_overwrite} if node.op == "ScatterND" else {}
    result = np.asarray(NUMPY_OPS[node.op](*operands, **node.attributes, **options))
    if node.op == "Add" and node.outputs[0].is_data and (np.logical_and(*operands) & (result >= MARKER)).any():
        raise Refusal(
            "it looks like hand-built padding, but changes the pixels inside the border too"
        )  # which a marker would swallow
    return result


def _ring_round(markers: Array, result: Array) -> Ring:
    if result.ndim != markers.ndim or not result.size:
        raise Refusal("")  # it is no padding, which is no near miss
    corner = np.unravel_index(np.argmax(result == MARKER), result.shape)
    amounts = [
        (int(at), outer - inner - int(at)) for at, inner, outer in zip(corner, markers.shape, result.shape, strict=True)
    ]
    inside = tuple(slice(at, at + size) for at, size in zip(corner, markers.shape, strict=True))
    fill = result[tuple(slice(1) if before else slice(-1, None) if after else slice(None) for before, after in amounts)]
    matches = result == fill
    matches[inside] = True
    if not (np.array_equal(result[inside], markers) and matches.all() and (np.abs(fill) < MARKER).all()):
        raise Refusal("")  # it is no padding, which is no near miss
    for axis in range(fill.ndim):
        if (fill == (first := fill.take([0], axis))).all():
            fill = first
    return Ring(amounts, fill)
