"""A tensor is a crop of itself inside a Pad, and so is a narrower Pad of the same kind.

That gives branches behind reflecting, repeating or wrapping Pads of different widths one source.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dbb_onnx.algebra import END
from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.graph.axes import pad_amounts, slice_bounds

Amounts = Sequence[tuple[int, int]]


class Padded(NamedTuple):
    inside: Tensor
    mode: str
    amounts: Amounts
    nodes: list[Node]


class Crop(NamedTuple):
    whole: Tensor
    amounts: Amounts  # taken off each end of each axis
    nodes: list[Node]  # that compute the whole and the part


def crops_of_pads(graph: Graph) -> dict[Tensor, list[Crop]]:
    padded: dict[Tensor, Padded] = {}
    for node in graph.nodes:
        is_known = node.op in ("Pad", "Concat") and node.outputs[0].is_data and node.outputs[0].fact.shape
        if is_known and (found := _pad(node) if node.op == "Pad" else _wrap(node, padded)):
            padded[node.outputs[0]] = found
    families: dict[tuple[Tensor, str], dict[Tensor, Padded]] = defaultdict(dict)
    for tensor, found in padded.items():
        families[found.inside, found.mode][tensor] = found
    crops = defaultdict(list)
    for (inside, mode), family in families.items():
        whole = max(family, key=lambda tensor: sum(map(sum, padded[tensor].amounts)))
        widest, bare = padded[whole], Padded(inside, mode, [(0, 0)] * len(inside.fact.dims), [])
        for tensor, part in (*family.items(), (inside, bare)):
            amounts = [(a - c, b - d) for (a, b), (c, d) in zip(widest.amounts, part.amounts, strict=True)]
            if tensor is not whole and min(map(min, amounts)) >= 0:
                crops[tensor].append(Crop(whole, amounts, [*widest.nodes, *part.nodes]))
    return crops


def _pad(node: Node) -> Padded | None:
    mode = node.attributes.get("mode", "constant")
    if mode == "constant" or not node.is_plain:
        return None
    amounts = pad_amounts(node)
    return Padded(node.inputs[0], mode, amounts, [node]) if min(map(min, amounts)) >= 0 else None


def _wrap(concat: Node, padded: dict[Tensor, Padded]) -> Padded | None:
    """Before opset 19, exporters wrap an axis as a Concat of the tensor's end, the tensor and its start."""
    if concat.arity != 3:
        return None
    inside, rank = concat.inputs[1], len(concat.outputs[0].fact.dims)
    axis, ends = concat.attributes["axis"] % rank, [concat.inputs[0].producer, concat.inputs[2].producer]
    cuts = [node for node in ends if node and node.op == "Slice" and node.inputs[0] is inside]
    if len(cuts) < 2 or not all(node.is_plain and (not node.operand(4) or node.inputs[4].scalar == 1) for node in cuts):
        return None
    tail, head = map(slice_bounds, cuts)
    if not list(tail) == list(head) == [axis]:
        return None
    length, widths = inside.fact.dims[axis], (-tail[axis][0], head[axis][1])
    is_wrap = head[axis][0] == 0 and tail[axis][1] >= END and min(widths) > 0
    if not is_wrap or max(widths) > (length if isinstance(length, int) else END - 1):
        return None
    earlier = padded.get(inside)
    if not earlier or earlier.mode != "wrap" or any(earlier.amounts[axis]):
        earlier = Padded(inside, "wrap", [(0, 0)] * rank, [])
    amounts = [widths if at == axis else pair for at, pair in enumerate(earlier.amounts)]
    return Padded(earlier.inside, "wrap", amounts, [*earlier.nodes, *cuts, concat])
