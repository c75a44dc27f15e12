"""Branches that part and meet again with only weights and data movement between: each is merged or explained."""

from collections.abc import Callable, Container

from dbb_onnx.graph import FILTER_OPS, REALS, Graph, Node, Tensor
from dbb_onnx.graph.operators import REARRANGING
from dbb_onnx.linear.graph import LinearGraph

SUMS = frozenset({"Add", "Sub", "Sum", "Mean"})
MOVES = REARRANGING | {"Pad", "ScatterND", "ScatterElements", "Where", "DepthToSpace", "SpaceToDepth", "Cast"}
REORDERING = frozenset({"Transpose", "Reshape"})  # linear, but not in the layout of the other branch
WITH_CONSTANTS = frozenset({"Mul", "Div", "Neg", "BatchNormalization", "AveragePool"})
LONGEST_WALK = 48  # tensors behind one operand


def has_weights(node: Node) -> bool:
    return node.op in FILTER_OPS and (node.op.startswith("Conv") or not all(t.is_data for t in node.inputs[:2]))


def way_back(tensor: Tensor, longest: int, crosses: Callable[[Node], bool] = lambda _: True) -> list[Tensor]:
    """The tensors behind it along first operands, nearest first. Unlike `Tensor.chain`, it takes bounded time."""
    way: list[Tensor] = []
    while len(way) < longest and (node := tensor.producer) and node.inputs and crosses(node):
        way.append(tensor := node.inputs[0])
    return way


def unmerged_branches(graph: Graph, linear: LinearGraph, explained: Container[Node | None]) -> dict[Node, str]:
    """For each such block that nothing explains yet, a node that the algebra does not cover, and the reason."""
    found: dict[Node, str] = {}
    for meeting in graph.nodes:
        block = _block(meeting)
        if not block or any(node in explained or node in found for node in block):
            continue
        in_the_way = (node for node in block if node.outputs[0] not in linear.ops or node.op in REORDERING)
        stop = next(in_the_way, meeting)
        if stop is meeting and stop.outputs[0] in linear.ops:
            found[stop] = "its branches start from one tensor, but no single layer does their work for less"
        elif (why := linear.refusals.get(stop)) and why.reason:
            found[stop] = why.reason
        else:
            found[stop] = f"it lies on parallel branches, and no layer absorbs this {stop.op}"
    return found


def _block(meeting: Node) -> list[Node]:
    """The nodes from where two branches part to where they are summed, last first, if a layer is among them."""
    if meeting.op in SUMS:
        ends = _data(meeting)
    elif meeting.op in ("ReduceSum", "ReduceMean") and (stack := meeting.inputs[0].producer) and stack.op == "Concat":
        ends = _data(stack)
    else:
        return []
    paths: dict[Tensor, list[Node]] = {}
    for end in ends:
        own = _paths(end)
        for start in (start for start in own if start in paths):
            if any(map(has_weights, nodes := [meeting, *own[start], *paths[start]])):
                return nodes
        paths |= own
    return []


def _paths(end: Tensor) -> dict[Tensor, list[Node]]:
    """Each tensor that `end` is plainly linear in, nearest first, with the nodes on one way back to it."""
    paths, pending = {end: list[Node]()}, [end]
    for tensor in pending:
        if len(pending) <= LONGEST_WALK and (node := tensor.producer):
            operands = _data(node)
            is_layer = len(operands) == 1 and (node.op in WITH_CONSTANTS or node.op in FILTER_OPS)
            if is_layer or node.op in MOVES or node.op in SUMS:
                earlier = [each for each in operands if each not in paths]
                paths |= {each: [*paths[tensor], node] for each in earlier}
                pending += earlier
    return paths


def _data(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.is_data and tensor.fact.dtype in REALS]
