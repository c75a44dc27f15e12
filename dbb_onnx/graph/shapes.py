"""Output shapes for the operators that do arithmetic on sizes, where ONNX's own inference gives up on symbols.

A rule returns the shape of the first output, or raises `Refusal` to leave the node to ONNX.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.size import Dim, Shape, Size, disputed, guess, is_static, product, quotient, unknown, volume
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import at_least
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import END, margins, slices
from dbb_onnx.graph.operators import COMPARISONS
from dbb_onnx.graph.windows import read_window

# Operators that keep the order of the elements.
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _values(tensors: Sequence[Tensor]) -> list[Any]:
    if not all(tensor.fact.is_small for tensor in tensors if tensor.name):
        raise Refusal("an operand is unknown")
    return [tensor.fact.symbolic_value().tolist() if tensor.name else None for tensor in tensors]


def _target(tensor: Tensor) -> list[Dim]:
    """A shape given as a tensor. If its value is unknown, its length still tells the rank."""
    if tensor.fact.is_small:
        return list(tensor.fact.symbolic_value().ravel().tolist())
    (rank,) = tensor.fact.dims
    if isinstance(rank, Size) or rank > 32:
        raise Refusal("the rank is unknown")
    return [unknown() for _ in range(rank)]


def _broadcast(a: Sequence[Dim], b: Sequence[Dim]) -> Shape:
    rank = max(len(a), len(b))
    return tuple(map(_broadcast_dim, [1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b]))


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    if isinstance(a, Size) and isinstance(b, Size):
        return unknown(max(guess(a), guess(b)))
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    return b if isinstance(a, Size) else a


def _elementwise(node: Node) -> Shape:
    return reduce(_broadcast, (tensor.fact.dims for tensor in node.operands))


def _windowed(node: Node) -> Shape:
    batch, channels, *lengths = node.inputs[0].fact.dims
    if node.op == "Conv":
        channels = node.inputs[1].fact.dims[0]
    elif node.op == "ConvTranspose":
        channels = node.inputs[1].fact.dims[1] * node.attributes.get("group", 1)
    is_same, ceil_mode = node.attributes.get("auto_pad", "").startswith("SAME"), node.attributes.get("ceil_mode")
    try:
        window = read_window(node)
    except Refusal:
        if is_same and node.op.endswith("Pool"):  # ONNX's inference cannot be trusted with these either
            return (batch, channels, *map(disputed, lengths))
        raise
    sizes = windows.outputs(window, tuple(lengths))
    if node.op != "Conv" and is_same and any(axis.dilation > 1 for axis in window):
        sizes = tuple(map(disputed, sizes))  # onnxruntime leaves the dilation out of the padding
    # onnxruntime may pool once where the window is larger than the input.
    sizes = tuple(disputed(1) if isinstance(size, int) and size < 1 else size for size in sizes)
    if ceil_mode:  # ONNX's inference may count a last window that starts in the padding
        plain = read_window(node, honour_ceil_mode=False)
        counted = [
            (length + axis.extra + axis.stride - 1) // axis.stride for axis, length in zip(plain, lengths, strict=True)
        ]
        sizes = tuple(a if a == b else disputed(a) for a, b in zip(sizes, counted, strict=True))
    return (batch, channels, *sizes)


def _pad(node: Node) -> Shape:
    dims = node.inputs[0].fact.dims
    pads, axes = (_values([tensor])[0] if tensor else None for tensor in (node.operand(1), node.operand(3)))
    amounts = margins(len(dims), pads or node.attributes.get("pads", ()), axes=axes)
    return tuple(dim + before + after for dim, (before, after) in zip(dims, amounts, strict=True))


def _slice(node: Node) -> Shape:
    dims = list(node.inputs[0].fact.dims)
    for axis, bounds in slices(len(dims), *_values(node.operands[1:]), **node.attributes).items():
        dims[axis] = _sliced(dims[axis], *bounds)
    return tuple(dims)


def _sliced(length: Dim, start: Dim, end: Dim, step: int) -> Dim:
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(length)[max(start, -length) : end : step])
    edges = [_edge(length, bound) for bound in (start, end)]
    if step > 0 and edges[0] is not None and edges[1] is not None:
        count = (edges[1] - edges[0] + (step - 1)) // step
        if at_least(count) >= 0:
            return count
    return unknown(len(range(guess(length))[guess(start) : guess(end) : step]))


def _edge(length: Dim, bound: Dim) -> Dim | None:
    """Where a Slice bound falls, if it is clamped at no size."""
    if isinstance(bound, Size):
        gap = length - bound if isinstance(length, Size) else None
        return bound if isinstance(gap, int) and gap >= 0 and at_least(bound) >= 0 else None
    if bound >= END:
        return length
    return None if abs(bound) > at_least(length) else length + bound if bound < 0 else bound


def _concat(node: Node) -> Shape:
    columns = list(zip(*(tensor.fact.dims for tensor in node.operands), strict=True))
    dims = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns]
    dims[node.attributes["axis"]] = sum(columns[node.attributes["axis"]])
    return tuple(dims)


def _reshape(node: Node) -> Shape:
    target, dims = _target(node.inputs[1]), node.inputs[0].fact.shape
    if not node.attributes.get("allowzero"):
        target = [(dims[axis] if dims else unknown()) if dim == 0 else dim for axis, dim in enumerate(target)]
    if -1 in target:
        rest = _missing(dims, [dim for dim in target if dim != -1]) if dims is not None else unknown()
        target[target.index(-1)] = rest
    return tuple(target)


def _transpose(node: Node) -> Shape:
    dims = node.inputs[0].fact.dims
    return tuple(dims[axis] for axis in node.attributes.get("perm") or reversed(range(len(dims))))


def _flatten(node: Node) -> Shape:
    dims, axis = node.inputs[0].fact.dims, node.attributes.get("axis", 1)
    return product(dims[:axis]), product(dims[axis:])


def _missing(whole: Shape, given: list[Dim]) -> Dim:
    """The size that makes up the volume of `whole`."""
    if 0 in whole:
        return 0
    exact = quotient(whole, given)
    return unknown(volume(whole) // volume(given)) if exact is None else exact


def _matmul(node: Node) -> Shape:
    left, right = (tensor.fact.dims for tensor in node.operands)
    if min(len(left), len(right)) < 2:
        raise Refusal("left to ONNX")
    if is_static((left[-1], right[-2])) and left[-1] != right[-2]:
        raise ValueError(f"it multiplies rows of {left[-1]} by columns of {right[-2]}")
    return (*_broadcast(left[:-2], right[:-2]), left[-2], right[-1])


def _range(node: Node) -> Shape:
    start, limit, delta = _values(node.operands)
    if is_static((start, limit, delta)) or (start, delta) != (0, 1) or at_least(limit) < 0:
        raise Refusal("left to ONNX")
    return (limit,)


def _resize(node: Node) -> Shape:
    dims, attributes = list(node.inputs[0].fact.dims), node.attributes
    axes, sizes = attributes.get("axes", range(len(dims))), node.operand(3)
    if sizes and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        resized = _target(sizes)
    elif sizes or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        resized = [disputed(dims[axis]) for axis in axes]
    else:
        scales = attributes.get("scales") or _values([node.operand(2) or node.inputs[1]])[0] or ()
        resized = [_scaled(dims[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, resized, strict=True):
        dims[axis] = size
    return tuple(dims)


def _scaled(dim: Dim, scale: float) -> Dim:
    if scale == int(scale):
        return dim * int(scale)
    # onnxruntime multiplies in float32 and ONNX in float64, so 10 times 0.7 is 7 for one and 6 for the other.
    size = int(np.float32(guess(dim)) * np.float32(scale))
    return unknown(size) if isinstance(dim, Size) else size if size == int(dim * scale) else disputed(size)


SHAPE_RULES: dict[str, Callable[[Node], Shape]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Pow"), _elementwise),
    **dict.fromkeys(("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"), _windowed),
    **dict.fromkeys(
        ("Relu", "Clip", "Sigmoid", "Identity", "BatchNormalization", "ScatterND"),
        lambda node: node.inputs[0].fact.dims,
    ),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(COMPARISONS | {"And", "Or", "Xor"}, _elementwise),
    "Concat": _concat,
    "Expand": lambda node: _broadcast(node.inputs[0].fact.dims, _target(node.inputs[1])),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Transpose": _transpose,
    "Tile": lambda node: tuple(a * b for a, b in zip(node.inputs[0].fact.dims, _target(node.inputs[1]), strict=True)),
    # These two take their element type from elsewhere than their first operand.
    "ConstantOfShape": lambda node: tuple(_target(node.inputs[0])),
    "Where": _elementwise,
}


def baked_sizes(node: Node) -> dict[Size, int]:
    """The values that symbolic sizes must have for a constant to be reshaped to them, as a trace leaves behind."""
    if node.op not in ("Reshape", "Expand") or node.obstacle or not node.inputs[0].fact.constant:
        return {}
    have, wanted = node.inputs[0].fact.dims, node.inputs[1].fact.sizes
    if wanted is None or wanted.shape != (len(have),):
        return {}
    pairs = [(size, guess(dim)) for size, dim in zip(wanted, have, strict=True) if node.op == "Reshape" or dim != 1]
    fits = all(isinstance(size, Size) or size == dim for size, dim in pairs)
    return {size: dim for size, dim in pairs if fits and isinstance(size, Size)}
