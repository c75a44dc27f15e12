"""The shapes of results, for operators that do arithmetic on sizes or on which ONNX's inference is wrong.

A rule returns the shape of the first output, as onnxruntime computes it. It raises `Refusal` if it cannot tell, and
`ValueError` if the operands do not fit.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import numpy as np

from dbb_onnx.algebra import Dim, Shape, Size, guess, is_static, volume
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.size import least, product, unknown
from dbb_onnx.algebra.size_functions import broadcast, broadcast_shapes, divide, maximum, sliced
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import INDICES
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import margins, slices
from dbb_onnx.graph.operators import BROADCASTING, SAME_SHAPE
from dbb_onnx.graph.reshapes import reshaped
from dbb_onnx.graph.windows import read_window

HIGHEST_RANK = 32


def _values(tensors: Sequence[Tensor]) -> list[Any]:
    if not all(tensor.fact.is_small for tensor in tensors if tensor.name):
        raise Refusal("an operand is unknown")
    return [tensor.fact.symbolic_value().tolist() if tensor.name else None for tensor in tensors]


def _target(tensor: Tensor, likely: Sequence[Dim] = ()) -> list[Dim]:
    """A shape given as a tensor. If its value is unknown, its length still tells the rank."""
    if tensor.fact.is_small:
        return list(tensor.fact.symbolic_value().ravel().tolist())
    (rank,) = tensor.fact.dims
    if isinstance(rank, Size) or rank > HIGHEST_RANK:
        raise Refusal("the rank is unknown")
    likely = [1] * rank + list(likely)
    return [unknown(guess(size)) for size in likely[len(likely) - rank :]]


def _broadcast(*shapes: Sequence[Dim]) -> Shape:
    for axis in range(1, max(map(len, shapes)) + 1):
        _check_equal([shape[-axis] for shape in shapes if len(shape) >= axis and shape[-axis] != 1])
    return broadcast_shapes(*shapes)


def _check_equal(dims: Sequence[Dim]) -> None:
    if len(numbers := {dim for dim in dims if isinstance(dim, int)}) > 1:
        raise ValueError(f"sizes {min(numbers)} and {max(numbers)} do not fit each other")


def _elementwise(node: Node) -> Shape:
    shapes = {tensor.fact.dims for tensor in node.operands}
    return _broadcast(*shapes) if len(shapes) > 1 else shapes.pop()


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
        return (batch, channels, *_unplaced(node, lengths))
    sizes = windows.outputs(window, tuple(lengths))
    if node.op != "Conv" and is_same and any(axis.dilation > 1 for axis in window):
        sizes = tuple(unknown(guess(size)) for size in sizes)  # onnxruntime leaves the dilation out of the padding
    elif ceil_mode:  # ONNX's inference may count a last window that starts in the padding
        plain = read_window(node, honour_ceil_mode=False)
        counted = [
            (size + axis.extra + axis.stride - 1) // axis.stride for axis, size in zip(plain, lengths, strict=True)
        ]
        sizes = tuple(a if a == b else unknown(guess(a)) for a, b in zip(sizes, counted, strict=True))
    elif node.op.endswith("Pool") and not is_same:  # onnxruntime rounds towards zero, so it may pool a short input once
        sizes = tuple(
            size if isinstance(size, int) else divide(length + axis.extra - axis.stride, axis.stride) + 1
            for axis, length, size in zip(window, lengths, sizes, strict=True)
        )
    return (batch, channels, *(unknown(1) if isinstance(size, int) and size < 1 else size for size in sizes))


def _unplaced(node: Node, lengths: Sequence[Dim]) -> list[Dim]:
    """The lengths behind a window whose place is not known."""
    attributes, count = node.attributes, len(lengths)
    strides, is_same = attributes.get("strides") or [1] * count, attributes.get("auto_pad", "").startswith("SAME")
    if node.op == "Conv" and is_same:
        return [(length + (stride - 1)) // stride for length, stride in zip(lengths, strides, strict=True)]
    if node.op != "ConvTranspose":
        return [unknown(guess(length)) for length in lengths]
    if len(given := attributes.get("output_shape", ())) == count:
        return list(given)
    # SAME gives the length times the stride, but onnxruntime stops at what the kernel reaches.
    is_plain = is_same and not given and not any(attributes.get("output_padding", ()))
    sizes = zip(lengths, strides, node.inputs[1].fact.dims[2:], strict=True)
    return [
        length * stride if is_plain and least(taps) >= stride else unknown(guess(length) * stride)
        for length, stride, taps in sizes
    ]


def _pad(node: Node) -> Shape:
    dims = node.inputs[0].fact.dims
    pads, axes = (_values([tensor])[0] if tensor else None for tensor in (node.operand(1), node.operand(3)))
    amounts = margins(len(dims), pads or node.attributes.get("pads", ()), axes=_numbers(axes))
    return tuple(dim + before + after for dim, (before, after) in zip(dims, amounts, strict=True))


def _numbers(axes: Sequence[Dim] | None) -> Sequence[Dim] | None:
    if axes is not None and not is_static(axes):
        raise Refusal("its axes are unknown")
    return axes


def _slice(node: Node) -> Shape:
    dims, operands = list(node.inputs[0].fact.dims), node.operands[1:]
    if all(tensor.fact.is_small for tensor in operands if tensor.name):
        values = _values(operands)
        _numbers(values[2] if len(values) > 2 else None)
        for axis, bounds in slices(len(dims), *values, **node.attributes).items():
            dims[axis] = sliced(dims[axis], *bounds)
        return tuple(dims)
    given = node.operand(3)
    for axis in map(guess, _numbers(_values([given])[0] if given else range(len(_target(operands[0])))) or ()):
        dims[axis] = unknown(guess(dims[axis]))
    return tuple(dims)


def _concat(node: Node) -> Shape:
    shapes = [tensor.fact.dims for tensor in node.operands]
    columns = list(
        zip(*([shape for shape in shapes if 0 not in shape] or shapes), strict=True)
    )  # onnxruntime skips those
    joined = range(len(columns))[node.attributes["axis"]]
    for column in columns[:joined] + columns[joined + 1 :]:
        _check_equal(column)
    dims = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns]
    dims[joined] = sum(shape[joined] for shape in shapes)
    return tuple(dims)


def _reshape(node: Node) -> Shape:
    dims, target = node.inputs[0].fact.shape, node.inputs[1]
    if not target.fact.is_small:
        return tuple(_target(target, _alike(dims or (), guess(target.fact.dims[0]))))
    return reshaped(dims, _target(target), **node.attributes)


def _alike(dims: Shape, rank: int) -> list[Dim]:
    """As many elements in so many axes, so that a guess does not grow from one Reshape to the next."""
    return [volume(dims[: 1 - rank or None]), *dims[1 - rank :]][:rank] if len(dims) > rank else list(dims)


def _transpose(node: Node) -> Shape:
    dims = node.inputs[0].fact.dims
    return tuple(dims[axis] for axis in node.attributes.get("perm") or reversed(range(len(dims))))


def _flatten(node: Node) -> Shape:
    dims, axis = node.inputs[0].fact.dims, node.attributes.get("axis", 1)
    return product(dims[:axis]), product(dims[axis:])


def _matmul(node: Node) -> Shape:
    left, right = (tensor.fact.dims for tensor in node.operands)
    inner = right[-2] if len(right) > 1 else right[0]
    if is_static((left[-1], inner)) and left[-1] != inner:
        raise ValueError(f"it multiplies rows of {left[-1]} by columns of {inner}")
    return (*_broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


def _einsum(node: Node) -> Shape:
    """A label of size one is broadcast."""
    operands, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    unnamed: Shape = ()
    for labels, tensor in zip(operands.split(","), node.operands, strict=True):
        (before, _, after), dims = labels.partition("..."), tensor.fact.dims
        end = len(dims) - len(after)
        unnamed = _broadcast(unnamed, dims[len(before) : end])
        for label, size in zip(before + after, dims[: len(before)] + dims[end:], strict=True):
            sizes[label] = broadcast(sizes.get(label, 1), size)
    if not arrow:
        result = "..." + "".join(sorted(label for label in sizes if operands.count(label) == 1))
    before, dots, after = result.partition("...")
    if not sizes.keys() >= set(before + after):
        raise ValueError("its result has a label that no operand has")
    return (*(sizes[label] for label in before), *(unnamed if dots else ()), *(sizes[label] for label in after))


def _top_k(node: Node) -> Shape:
    dims, axis, given = list(node.inputs[0].fact.dims), node.attributes.get("axis", -1), node.operand(1)
    (count,) = _target(given, [dims[axis]]) if given else [node.attributes["k"]]
    dims[axis] = count if least(count) >= 0 else unknown(guess(dims[axis]))
    return tuple(dims)


def _range(node: Node) -> Shape:
    if not all(tensor.fact.is_known and tensor.fact.elements == 1 for tensor in node.operands):
        return (unknown(),)
    start, limit, delta = (tensor.fact.symbolic_value().item() for tensor in node.operands)
    if node.inputs[0].fact.dtype not in INDICES:  # runtimes subtract in either precision
        spans = limit - start, float(np.float32(limit) - np.float32(start))
        counts = {max(0, ceil(span / delta)) for span in spans}
        return (counts.pop() if len(counts) == 1 else unknown(max(counts)),)
    if isinstance(delta, Size):
        return (unknown(max(0, guess(limit - start) // (guess(delta) or 1))),)
    span = limit - start if delta > 0 else start - limit
    return (maximum((span + (abs(delta) - 1)) // abs(delta), 0),)


def _resize(node: Node) -> Shape:
    dims, attributes = list(node.inputs[0].fact.dims), node.attributes
    axes, sizes = attributes.get("axes", range(len(dims))), node.operand(3)
    given = [dims[axis] for axis in axes]
    if sizes and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        resized = _target(sizes, given)
    elif sizes or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        resized = [unknown(guess(dim)) for dim in given]
    else:
        scales = attributes.get("scales") or _values([node.operand(2) or node.inputs[1]])[0] or ()
        resized = [_scaled(dim, scale) for dim, scale in zip(given, scales, strict=True)]
    for axis, size in zip(axes, resized, strict=True):
        dims[axis] = size
    return tuple(dims)


def _scaled(dim: Dim, scale: float) -> Dim:
    if scale == int(scale):
        return dim * int(scale)
    # onnxruntime multiplies in float32 and ONNX in float64, so 10 times 0.7 is 7 for one and 6 for the other.
    size = int(np.float32(guess(dim)) * np.float32(scale))
    return size if isinstance(dim, int) and size == int(dim * scale) else unknown(size)


SHAPE_RULES: dict[str, Callable[[Node], Shape]] = {
    **dict.fromkeys(BROADCASTING, _elementwise),
    **dict.fromkeys(SAME_SHAPE, lambda node: node.inputs[0].fact.dims),
    **dict.fromkeys(("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"), _windowed),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "ConstantOfShape": lambda node: tuple(_target(node.inputs[0])),
    "Einsum": _einsum,
    "Expand": lambda node: _broadcast(node.inputs[0].fact.dims, _target(node.inputs[1])),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Tile": lambda node: tuple(a * b for a, b in zip(node.inputs[0].fact.dims, _target(node.inputs[1]), strict=True)),
}
