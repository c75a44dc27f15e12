"""Sequences of tensors, by what their items have in common. PyTorch exports `split` and `unbind` through them."""

from collections.abc import Callable

from dbb_onnx.algebra import guess
from dbb_onnx.algebra.size import newest_unknown, unknown
from dbb_onnx.graph.facts import Fact, common, with_size
from dbb_onnx.graph.nodes import UNKNOWN, Node


def has_plain_parts(node: Node) -> bool:
    """Of a SplitToSequence that is given sizes. ONNX then ignores `keepdims`, and onnxruntime does not always."""
    return bool(node.attributes.get("keepdims", 1)) or len(node.inputs[1].fact.shape or ()) == 1


def _split(node: Node) -> Fact:
    data, axis = node.inputs[0].fact, node.attributes.get("axis", 0)
    if node.arity > 1 and node.inputs[1].name:
        is_plain = has_plain_parts(node)
        return Fact(item=with_size(data, axis, unknown(guess(data.dims[axis]))) if is_plain else Fact(data.dtype))
    dims = list(with_size(data, axis, 1).dims)
    if not node.attributes.get("keepdims", 1):
        del dims[axis]
    return Fact(item=Fact(data.dtype, tuple(dims)))


def _concat(node: Node) -> Fact:
    item, axis = _picked(node), node.attributes["axis"]
    if not node.attributes.get("new_axis"):
        return with_size(item, axis, unknown(guess(item.dims[axis])))
    at = range(len(item.dims) + 1)[axis]
    return Fact(item.dtype, (*item.dims[:at], unknown(), *item.dims[at:]))


def _item(node: Node) -> Fact:
    return node.inputs[0].fact.item or UNKNOWN


def _picked(node: Node) -> Fact:
    """Items differ in the sizes that are unknown, so each pick gets its own."""
    item = _item(node)
    return Fact(item.dtype, tuple(unknown(guess(dim)) if newest_unknown([dim]) else dim for dim in item.dims))


SEQUENCE_RULES: dict[str, Callable[[Node], Fact]] = {
    "SplitToSequence": _split,
    "SequenceConstruct": lambda node: Fact(item=common([tensor.fact for tensor in node.operands])),
    "SequenceInsert": lambda node: Fact(item=common([_item(node), node.inputs[1].fact])),
    "SequenceErase": lambda node: node.inputs[0].fact,
    "SequenceAt": _picked,
    "ConcatFromSequence": _concat,
}
