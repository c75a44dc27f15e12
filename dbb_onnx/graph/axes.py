"""The table of axes: for each operator, which axis of its result each axis of an operand becomes.

An axis is carried if position `i` of the result depends on position `i` of the operand alone. So a slice, a scale or
another order along it can move across the node. It is broadcast if its one position serves all, and otherwise mixed.
"""

from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from dbb_onnx.algebra.size import product
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import margins, slices
from dbb_onnx.graph.operators import ELEMENTWISE, POOLS, REDUCTIONS, RESHAPES, RESIZES

MIXED, BROADCAST = -1, -2
Roles: TypeAlias = list[int]  # for each axis of an operand: the result's axis that carries it, MIXED or BROADCAST


def roles(node: Node) -> list[Roles]:
    """For each operand. What is not known counts as mixed, as do settings such as a Reshape's target."""
    try:
        found = _TABLE[node.op](node) if node.op in _TABLE else []
    except (Refusal, IndexError):  # in a broken model, a reader may give a result a rank that its operands rule out
        found = []
    return [*found, *([MIXED] * len(tensor.fact.shape or ()) for tensor in node.operands[len(found) :])]


def is_tabled(node: Node) -> bool:
    return node.op in _TABLE


def works_on_rows(node: Node) -> bool:
    """Whether it does the same to each row, where the rows lie along all axes but the last."""
    rows = list(range(len(node.outputs[0].fact.shape or ()) - 1))
    return bool(rows) and all(
        own[:-1] == rows if tensor.is_data else tensor.fact.constant and set(own).isdisjoint(rows) and len(own) < 3
        for tensor, own in zip(node.operands, roles(node), strict=True)
        if tensor.name
    )


def permutation(transpose: Node) -> list[int]:
    return transpose.attributes.get("perm") or list(range(_rank(transpose.inputs[0])))[::-1]


def reduced_axes(node: Node) -> set[int]:
    """Of a Reduce operator. Empty if it reduces all, or they are unknown."""
    given, rank = node.operand(1), len(node.inputs[0].fact.shape or ())
    axes = (given.value() if given.fact.constant else ()) if given else node.attributes.get("axes", ())
    return {int(axis) % rank for axis in axes} if rank else set()


def slice_bounds(node: Node) -> dict[int, tuple[int, int, int]]:
    """The start, end and step for each axis that a Slice names. Raises `Refusal` unless they are constants."""
    found = slices(_rank(node.inputs[0]), *node.parameters(), **node.attributes)
    return {axis: (int(start), int(end), step) for axis, (start, end, step) in found.items()}


def pad_amounts(node: Node) -> list[tuple[int, int]]:
    """Before and after, for every axis. Raises `Refusal` unless they are constants."""
    return margins(_rank(node.inputs[0]), *node.parameters(), **node.attributes)


def _rank(tensor: Tensor) -> int:
    return len(tensor.fact.dims)


def _axis(node: Node, default: int) -> int:
    return int(node.attributes.get("axis", default) % max(1, _rank(node.inputs[0])))


def _from_axis(node: Node, default: int) -> range:
    return range(_axis(node, default), _rank(node.inputs[0]))


def _all_but(node: Node, mixed: Container[int]) -> Roles:
    """For a first operand that has the result's rank."""
    return [MIXED if axis in mixed else axis for axis in range(_rank(node.inputs[0]))]


def _aligned(node: Node, tensor: Tensor, axes: Iterable[int]) -> Roles:
    """For the leading axes of an operand, which are broadcast to these axes of the result."""
    pairs, result = zip(tensor.fact.dims, axes, strict=False), node.outputs[0].fact.dims
    return [BROADCAST if size == 1 != result[axis] else axis for size, axis in pairs]


def _trailing(node: Node, tensor: Tensor) -> Roles:
    rank = _rank(node.outputs[0])
    return _aligned(node, tensor, range(rank - _rank(tensor), rank)) if tensor.name else []


def _spatial(node: Node) -> range:
    return range(2, _rank(node.inputs[0]))


def _normalization(node: Node) -> list[Roles]:
    """Those with a scale and a bias for each channel."""
    if node.op == "InstanceNormalization":
        return [_all_but(node, _spatial(node)), [1], [1]]
    if node.attributes.get("training_mode") or not node.attributes.get("spatial", 1) or len(node.outputs) > 1:
        return []
    return [_all_but(node, ()), *[[1]] * 4]


def _softmax(node: Node) -> list[Roles]:
    return [_all_but(node, [_axis(node, -1)] if node.context.opset >= 13 else _from_axis(node, 1))]


def _reduction(node: Node) -> list[Roles]:
    reduced = reduced_axes(node) if node.op in REDUCTIONS else {_axis(node, 0)}
    own = _all_but(node, reduced or range(_rank(node.inputs[0])))
    if node.attributes.get("keepdims", 1):
        return [own]
    return [[axis if axis == MIXED else axis - sum(each < axis for each in reduced) for axis in own]]


def _matmul(node: Node) -> list[Roles]:
    (left, right), rank = node.operands, _rank(node.outputs[0])
    if min(_rank(left), _rank(right)) < 2:
        return []
    return [[*_trailing(node, left)[:-2], rank - 2, MIXED], [*_trailing(node, right)[:-2], MIXED, rank - 1]]


def _gemm(node: Node) -> list[Roles]:
    left = [MIXED, 0] if node.attributes.get("transA") else [0, MIXED]
    right = [1, MIXED] if node.attributes.get("transB") else [MIXED, 1]
    return [left, right, *(_trailing(node, bias) for bias in node.operands[2:])]


def _layer_norm(node: Node) -> list[Roles]:
    """Its scale and bias may have more axes than it normalizes."""
    mixed = _from_axis(node, -1)
    return [[MIXED if axis in mixed else axis for axis in _trailing(node, tensor)] for tensor in node.operands]


def _einsum(node: Node) -> list[Roles]:
    operands, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow or "." in operands or any(len(set(labels)) < len(labels) for labels in operands.split(",")):
        return []
    sizes = node.outputs[0].fact.dims
    pairs = (
        zip(labels, tensor.fact.dims, strict=True)
        for labels, tensor in zip(operands.split(","), node.operands, strict=True)
    )
    return [
        [
            MIXED
            if label not in result
            else BROADCAST
            if size == 1 != sizes[result.index(label)]
            else result.index(label)
            for label, size in own
        ]
        for own in pairs
    ]


def _attention(node: Node) -> list[Roles]:
    """Only the positions of its queries, and those only if no attribute counts them."""
    if node.arity > 4 or set(node.attributes) - {"scale", "softcap", "q_num_heads", "kv_num_heads"} - _unset(node):
        return []
    rows = _rank(node.inputs[0]) - 2
    found = [[MIXED] * len(tensor.fact.dims) if tensor.name else [] for tensor in node.operands]
    for own, tensor in zip(found[::3], node.operands[::3], strict=True):
        own[-2:-1] = [
            BROADCAST if size == 1 != node.outputs[0].fact.dims[rows] else rows for size in tensor.fact.dims[-2:-1]
        ]
    return found


def _unset(node: Node) -> set[str]:
    return {name for name, value in node.attributes.items() if value == (-1 if "window" in name else 0)}


def _conv(node: Node) -> list[Roles]:
    """Each row of a dense weight gives one channel. A depthwise Conv carries channels too, and one tap its axis."""
    groups, weight = node.attributes.get("group", 1), node.inputs[1].fact.dims
    is_depthwise = groups > 1 and weight[:2] == (groups, 1)
    channels, taps = 1 if groups == 1 or is_depthwise else MIXED, [MIXED] * (len(weight) - 2)
    biases = [[channels] if bias.name else [] for bias in node.operands[2:]]
    pads, strides = node.attributes.get("pads", ()), node.attributes.get("strides", ())
    places = [
        2 + at if size == 1 and not any(pads[at :: len(taps)]) and strides[at : at + 1] in ([1], ()) else MIXED
        for at, size in enumerate(weight[2:])
    ]
    return [[0, 1 if is_depthwise else MIXED, *places], [channels, MIXED, *taps], *biases]


def _reshape(node: Node) -> list[Roles]:
    """An axis is carried if it keeps its size, and as many elements lie on one side of it."""
    old, new = node.inputs[0].fact.dims, node.outputs[0].fact.dims
    own = [MIXED] * len(old)
    for axis, size in enumerate(old):
        before, after = product(old[:axis]), product(old[axis + 1 :])
        for at in (at for at, other in enumerate(new) if other == size and at not in own):
            if product(new[:at]) == before or product(new[at + 1 :]) == after:
                own[axis] = at
                break
    return [own]


def _slice(node: Node) -> list[Roles]:
    if given := node.operand(3):  # its bounds may be computed
        return [_all_but(node, {int(axis) % _rank(node.inputs[0]) for axis in given.value()})]
    return [_all_but(node, slice_bounds(node))]


def _gather(node: Node) -> list[Roles]:
    axis, count = _axis(node, 0), _rank(node.inputs[1])
    return [[at + count - 1 if at > axis else at for at in _all_but(node, [axis])], list(range(axis, axis + count))]


def _resize(node: Node) -> list[Roles]:
    old, new = node.inputs[0].fact.dims, node.outputs[0].fact.dims
    if node.attributes.get("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        return []
    mixed = {axis for axis, size in enumerate(old) if size != new[axis]}
    if not node.operand(3):  # a scale of 1.1 can leave a size as it is, and still move the values
        scales = node.attributes.get("scales") or (node.operand(2) or node.inputs[1]).value()
        axes = node.attributes.get("axes", range(len(old)))
        mixed |= {axis % len(old) for axis, scale in zip(axes, scales, strict=False) if scale != 1}
    return [_all_but(node, mixed)]


_TABLE: dict[str, Callable[[Node], list[Roles]]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: [_trailing(node, tensor) for tensor in node.operands]),
    **dict.fromkeys(POOLS, lambda node: [_all_but(node, _spatial(node))]),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin"), _reduction),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _normalization),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    "Concat": lambda node: [_all_but(node, [_axis(node, 0)])] * node.arity,
    "Attention": _attention,
    "Conv": _conv,
    "Einsum": _einsum,
    "Expand": lambda node: [_trailing(node, node.inputs[0])],
    "Gather": _gather,
    "Gemm": _gemm,
    "LpNormalization": lambda node: [_all_but(node, [_axis(node, -1)])],
    "MatMul": _matmul,
    "Pad": lambda node: [_all_but(node, [axis for axis, pair in enumerate(pad_amounts(node)) if any(pair)])],
    "Slice": _slice,
    "Split": lambda node: [_all_but(node, [_axis(node, 0)])],
    "Transpose": lambda node: [[permutation(node).index(axis) for axis in range(_rank(node.inputs[0]))]],
}
