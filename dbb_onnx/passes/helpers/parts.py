"""Where the operands of a Concat, and the results of a Split or a Slice, lie along an axis."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from dbb_onnx.algebra import guess, is_static
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.axes import slice_bounds


def spans(tensors: Sequence[Tensor], axis: int) -> list[range]:
    """Of tensors that lie end to end. Empty unless each has a fixed size above zero."""
    sizes = [tensor.fact.shape[axis] if tensor.fact.shape else 0 for tensor in tensors]
    edges = accumulate(map(guess, sizes), initial=0) if is_static(sizes) and all(sizes) else ()
    return [range(*pair) for pair in pairwise(edges)]


def split_parts(split: Node, axis: int) -> dict[Tensor, range]:
    """Empty unless it cuts this axis into fixed sizes."""
    is_along = split.attributes.get("axis", 0) % len(split.inputs[0].fact.dims) == axis
    return dict(zip(split.outputs, spans(split.outputs, axis), strict=False)) if is_along else {}


def sliced_part(node: Node, axis: int, length: int) -> range | None:
    """Of a Slice with constant bounds. None unless it cuts this axis alone, without a step."""
    bounds = slice_bounds(node)
    return range(length)[slice(*bounds[axis])] if list(bounds) == [axis] and bounds[axis][2] == 1 else None
