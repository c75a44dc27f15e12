"""Keeping nodes in an order in which they can run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from operator import attrgetter

from onnx import NodeProto

from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.graph.nodes import Node, Tensor


def would_loop(results: Mapping[Tensor, Tensor]) -> bool:
    """Whether a tensor would depend on itself once these were replaced, each old one by its new one."""
    floor = min((old.producer.depth for old in results if old.producer), default=0)
    needs: dict[Tensor, list[Tensor]] = {}
    pending = list(results)
    for tensor in pending:
        if tensor not in needs:
            node = tensor.producer or tensor.planned_by
            if tensor in results or tensor.successor:
                needs[tensor] = [results.get(tensor) or tensor.successor or tensor]
            else:  # what lies above all the old tensors cannot depend on them
                needs[tensor] = node.inputs if node and (not node.is_attached or node.depth >= floor) else []
            pending += needs[tensor]
    if results.keys().isdisjoint(pending[len(results) :]):
        return False
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        return True
    return False


def deepen(nodes: Iterable[Node]) -> None:
    """Restore the rule that no node is less deep than one that it reads, from these nodes on."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        needed = max((tensor.producer.depth for tensor in node.inputs if tensor.producer), default=0)
        if needed > node.depth:
            node.depth = needed
            pending += [reader for tensor in node.outputs for reader in tensor.readers]


def producers_first(nodes: Collection[Node]) -> list[Node]:
    """In the graph's own order, as far as their depths tell it."""
    if len({node.depth for node in nodes}) == len(nodes):
        return sorted(nodes, key=attrgetter("depth"))
    needs = {node: [maker for t in node.inputs if (maker := t.producer) and maker in nodes] for node in nodes}
    return sorted(TopologicalSorter(needs).static_order(), key=attrgetter("depth"))


def reordered(nodes: list[Node], placed: dict[Node, list[Node]]) -> list[Node]:
    """The attached nodes, each new one in its place. A node moves up only if an earlier one has come to read it."""
    ordered: dict[Node, None] = {}
    pending = nodes[::-1]
    while pending:
        node = pending.pop()
        if node in placed:
            pending += [node, *reversed(placed.pop(node))]
        elif node.is_attached and node not in ordered:
            if missing := [maker for t in node.inputs if (maker := t.producer) and maker not in ordered]:
                pending += [node, *reversed(missing)]
            else:
                ordered[node] = None
    return list(ordered)


def in_order(nodes: Sequence[NodeProto]) -> list[tuple[NodeProto, list[str]]]:
    """Each node with every name that it reads, producers first. An order that is already valid is kept."""
    entries = [(node, [*node.input, *protos.captured_names(node)]) for node in nodes]
    position = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    if all(position.get(name, -1) < index for index, (_, reads) in enumerate(entries) for name in reads):
        return entries
    needs = {index: [position[name] for name in reads if name in position] for index, (_, reads) in enumerate(entries)}
    try:
        return [entries[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        name = nodes[error.args[1][0]].output[0]
        raise InputError(f"The graph has a cycle through '{name}'; export the model again.") from None
