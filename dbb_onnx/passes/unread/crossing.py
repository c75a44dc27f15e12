"""Whether a selection from a node's result is that node on selections from its operands, and from which."""

from typing import NamedTuple

from dbb_onnx.algebra import Dim
from dbb_onnx.algebra.size import least, product, quotient
from dbb_onnx.algebra.size_functions import stretches_to
from dbb_onnx.graph import ELEMENTWISE, FILTER_OPS, RESHAPES, Node
from dbb_onnx.graph.axes import BROADCAST, roles
from dbb_onnx.graph.operators import RESIZES
from dbb_onnx.passes.unread.selections import Selection

# A mean commutes with these whichever of their operands have its axis, and with the next if only one has.
# Not Sub: the difference of two means has fewer right digits than the mean of small differences.
ADDITIVE = ("Add", "Sum", "Neg", "Transpose", "Concat", "ReduceMean", "ReduceSum")
HOMOGENEOUS = ("Mul", "MatMul", "Gemm", "Conv")
LINEAR_IN_FIRST = ("Div", "BatchNormalization", "Slice", "Gather")
# onnxruntime refuses an empty tensor in many others, such as pools and normalizations.
TAKE_EMPTY = ELEMENTWISE | {"Transpose", "MatMul", "Slice", "Gather"}


class Spot(NamedTuple):
    """Where a tensor has the selected positions: an axis, which a Reshape may have joined with those beside it."""

    axis: int
    length: Dim
    before: Dim = 1
    after: Dim = 1

    @property
    def is_whole(self) -> bool:
        return self.before == 1 == self.after


class Crossing(NamedTuple):
    spots: dict[int, Spot]  # by the position of the operand
    selects_again: bool = False  # the node may join other rows to the selected ones


def crossing(node: Node, spot: Spot, selection: Selection) -> Crossing | None:
    if (
        (len(node.outputs) != 1 and node.op != "Split")
        or node.in_call
        or any(tensor.fact.shape is None for tensor in node.operands if tensor.name)
    ):
        return None
    if selection.may_vanish and node.op not in TAKE_EMPTY:
        return None
    by_rows = selection.batch != 1
    if by_rows and (spot.axis == 0 or node.outputs[0].fact.dims[0] != selection.batch):
        return None
    found = _reshape(node, spot, selection) if node.op in RESHAPES else _by_table(node, spot, selection)
    if found and by_rows and not all(_has_rows_first(node, at, own, selection) for at, own in found.spots.items()):
        return None
    return found


def _has_rows_first(node: Node, at: int, spot: Spot, selection: Selection) -> bool:
    """Or one row that serves all."""
    dims, first = node.inputs[at].fact.dims, roles(node)[at][0]
    if spot.axis == 0:
        return first == 1 and node.op in ELEMENTWISE
    is_for_all = first == BROADCAST and len(dims) == len(node.outputs[0].fact.dims)
    return is_for_all or (first == 0 and dims[0] == selection.batch)


def _by_table(node: Node, spot: Spot, selection: Selection) -> Crossing | None:
    # These state the size of the axis, in an operand or in their number of groups.
    if node.op in (*RESIZES, "Expand") or (
        node.op == "Conv" and spot.axis == 1 and node.attributes.get("group", 1) > 1
    ):
        return None
    length, spots = node.outputs[0].fact.dims[spot.axis], {}
    for at, own in enumerate(roles(node)):
        if spot.axis in own:
            axis = own.index(spot.axis)
            if (size := node.inputs[at].fact.dims[axis]) == length:
                spots[at] = spot._replace(axis=axis)
            elif spot.is_whole and (selection.is_edge or selection.is_mean):  # it may be broadcast
                spots[at] = Spot(axis, size)
            else:
                return None
    if selection.is_mean and not _is_linear(node, list(spots)):
        return None
    if selection.is_computed and node.op in FILTER_OPS and any(node.inputs[at].fact.constant for at in spots):
        return None  # a runtime packs a weight once, and could not pack a part that is picked anew in each run
    return Crossing(spots) if spots else None


def _is_linear(node: Node, operands: list[int]) -> bool:
    if node.op in HOMOGENEOUS:
        return len([at for at in operands if at < 2]) <= 1
    return node.op in ADDITIVE or (node.op in LINEAR_IN_FIRST and operands == [0])


def _reshape(node: Node, spot: Spot, selection: Selection) -> Crossing | None:
    old, new = node.inputs[0].fact.dims, node.outputs[0].fact.dims
    if node.op == "Squeeze" and not (node.operand(1) or node.attributes):
        return None
    before, after = product(new[: spot.axis]) * spot.before, product(new[spot.axis + 1 :]) * spot.after
    places = [(axis, size, product(old[:axis]), product(old[axis + 1 :])) for axis, size in enumerate(old)]
    found = [
        Crossing({0: Spot(axis, size)})
        for axis, size, outer, inner in places
        if (outer == before) + (size == spot.length) + (inner == after) >= 2
    ]
    for axis, size, outer, inner in places if selection.batch == 1 else ():
        # Each row of the result joins whole rows of the operand, so it ends where one of those ends.
        joins_rows = before != 1 and (stretches_to(before, outer) or quotient(outer, before) is not None)
        if joins_rows and inner == after and selection.is_edge and selection.kept == 1 and spot.is_whole:
            found.append(Crossing({0: Spot(axis, size)}, selects_again=True))
        sides = quotient(before, outer), quotient(after, inner)
        if sides[0] is None or sides[1] is None:
            continue
        # Unless the other axes are empty, the number of elements says that this one holds the rest.
        if least(outer * inner) > 0 or size == sides[0] * spot.length * sides[1]:
            found.append(Crossing({0: Spot(axis, spot.length, sides[0], sides[1])}))
    return next((each for each in found if node.op != "Reshape" or _can_aim(node, spot, each, selection)), None)


def aimed_size(spot: Spot, found: Crossing, selection: Selection) -> int | None:
    """What a Reshape's target has to say for the selected axis. None stands for the size of that axis in its input."""
    if found.selects_again or not spot.is_whole:
        return -1
    if selection.kept == 1:
        return 1
    return None if found.spots[0].is_whole else -1


def can_cap(reshape: Node, spot: Spot, found: Crossing, selection: Selection) -> bool:
    """Whether the lesser of its old entry and `selection.most` will do for a -1, which fails on an empty batch."""
    is_literal = (
        reshape.attributes.get("allowzero") and reshape.inputs[1].fact.symbolic_value()[spot.axis] == spot.length
    )
    return bool(is_literal and selection.most and spot.is_whole and not found.selects_again)


def _can_aim(reshape: Node, spot: Spot, found: Crossing, selection: Selection) -> bool:
    """Whether its target can be written for the selection."""
    if not reshape.inputs[1].fact.is_small:
        return False
    target, source = reshape.inputs[1].fact.symbolic_value().tolist(), found.spots[0].axis
    if source != spot.axis and target[source : source + 1] == [0] and not reshape.attributes.get("allowzero"):
        return False
    if target[spot.axis] == -1 or aimed_size(spot, found, selection) != -1 or can_cap(reshape, spot, found, selection):
        return True
    others = (size for axis, size in enumerate(reshape.outputs[0].fact.dims) if axis != spot.axis)
    return -1 not in target and all(least(size) > 0 for size in others)
