"""The one measure that every rewrite must lower, which is why the passes settle. And the guard on the file's size."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from onnx import NodeProto

from dbb_onnx.algebra import cost, volume
from dbb_onnx.files import protos
from dbb_onnx.graph import FILTER_OPS, RESHAPES, Graph, Node, Rewrite, Tensor
from dbb_onnx.linear.filters import filter_form

TENSOR_BYTES = 32  # a stored tensor's name and shape
FREE_BYTES = 2048  # too few to matter, as for a new bias
FREE_SHARE = 0.015  # of the bytes replaced; or, for all that grow in one round, of the whole model's


class Effect:
    """What some rewrites would add to a graph together, and what they would leave unread."""

    def __init__(self, graph: Graph, rewrites: Sequence[Rewrite]) -> None:
        self.rewrites = rewrites
        self.added = [node for rewrite in rewrites for node in rewrite.nodes]
        read = {tensor for rewrite in rewrites for tensor in rewrite.reads}
        self.removed, unread = _left_unread(rewrites, read)
        self.freed_bytes = sum(_stored_bytes(graph, tensor) for tensor in unread)
        new = (tensor for tensor in read if tensor.name not in graph.tensors)
        self.bytes = sum(_stored_bytes(graph, tensor) for tensor in new) - self.freed_bytes
        self.bytes += sum(node.proto.ByteSize() for node in self.added if node.op == "Constant")
        if any(node.has_bodies for node in self.removed):  # a subgraph's weights move out, or go
            self.bytes = min(self.bytes, 0)

    def _change(self, count: Callable[[Node], int]) -> int:
        return sum(map(count, self.added)) - sum(map(count, self.removed))

    @property
    def drawback(self) -> str:
        """Why it is no progress, or nothing. The first count that changes decides."""
        # A rewrite that changes no arithmetic changes no work, whatever the guesses at symbolic sizes say.
        for name, count in _MEASURE.items():
            if not (count is _work and self.rewrites[0].tidies) and (change := self._change(count)):
                return f"it would add {name}" if change > 0 else ""
        return "" if self.bytes < 0 else "it would add stored bytes" if self.bytes else "it would gain nothing"

    @property
    def grows_for_nothing(self) -> bool:
        """Runtimes fold constants and scales as they load a model, so only a Conv or pool less saves real time."""
        if self.bytes <= max(FREE_BYTES, FREE_SHARE * self.freed_bytes):
            return False
        merges = self._change(lambda node: node.op in FILTER_OPS or node.op == "AveragePool") < 0
        credit = sum(rewrite.credit for rewrite in self.rewrites)
        return not (merges and self._change(_work) - credit + cost.BYTE * self.bytes < 0)


def affordable(graph: Graph, growing: list[Effect]) -> list[Effect]:
    """All the small ones or none, so that optimizing again finds no more room."""
    room = FREE_SHARE * graph.memo(_model_bytes) if growing else 0
    small = [effect for effect in growing if effect.bytes <= room]
    return small if sum(effect.bytes for effect in small) <= room else []


def groups(rewrites: Sequence[Rewrite]) -> list[list[Rewrite]]:
    """Rewrites that share a node or a weight pay only together. Each group keeps their order."""
    sharing: dict[object, list[Rewrite]] = defaultdict(list)
    shares = {rewrite: list(_shareable(rewrite)) for rewrite in rewrites}
    for rewrite in rewrites:
        for part in shares[rewrite]:
            sharing[part].append(rewrite)
    leaders: dict[Rewrite, Rewrite] = {}
    found = defaultdict(list)
    for rewrite in rewrites:
        pending = [rewrite]
        while pending:
            if (member := pending.pop()) not in leaders:
                leaders[member] = rewrite
                pending += [other for part in shares[member] for other in sharing.pop(part, ())]
        found[leaders[rewrite]].append(rewrite)
    return list(found.values())


def _shareable(rewrite: Rewrite) -> Iterator[object]:
    yield from (node for node in rewrite.replaced if node.outputs[0].is_data)
    read = (tensor for node in (*rewrite.replaced, *rewrite.nodes) for tensor in node.inputs)
    yield from (tensor.fact for tensor in read if tensor.fact.constant and tensor.fact.bytes > FREE_BYTES // 8)


def _left_unread(rewrites: Sequence[Rewrite], read: set[Tensor]) -> tuple[list[Node], set[Tensor]]:
    """The nodes, and the tensors that have none."""
    replaced = {tensor for rewrite in rewrites for tensor in rewrite.results}
    lost: Counter[Tensor] = Counter()

    def is_unread(tensor: Tensor) -> bool:
        return tensor in replaced or (
            lost[tensor] == len(tensor.readers) and not tensor.protected and tensor not in read
        )

    nodes: dict[Node, None] = {}
    tensors, pending = set(), [*replaced, *(rewrite.tensor for rewrite in rewrites)]
    while pending:
        tensor = pending.pop()
        node = tensor.producer
        if node is None and is_unread(tensor):
            tensors.add(tensor)
        elif node and node not in nodes and all(map(is_unread, node.outputs)):
            nodes[node] = None
            lost.update(node.inputs)
            pending += node.inputs
            tensors.update(node.outputs if node.op == "Constant" else ())
    return list(nodes), tensors


def _operations(node: Node) -> int:
    if node.has_bodies:
        return _nested_operations(node.proto)
    if node.op == "Identity" or not any(
        tensor.is_data or tensor.fact.shape is None for tensor in node.outputs if tensor.name
    ):
        return 0
    return max(1, node.arity - 1) if node.op in ("Sum", "Mean") else 1


def _nested_operations(node: NodeProto) -> int:
    """More than its subgraphs would have if they were inlined, and less for each node that moves out."""
    return 1 + len(node.input) + sum(_nested_operations(inner) for body in protos.bodies(node) for inner in body.node)


def _work(node: Node) -> int:
    if not _operations(node):
        return 0
    if form := filter_form(node):
        return round(cost.term(form.terms[0]))
    moved = sum(volume(tensor.fact.shape or ()) for tensor in (*node.inputs, *node.outputs) if tensor.is_data)
    return round(cost.sweep(moved // 2))


def _sweeps_data(node: Node) -> bool:
    return node.op not in RESHAPES and _operations(node) > 0


def _computed(node: Node) -> int:
    """The operands that are computed though they are no data."""
    return sum(tensor.stored is None and not tensor.is_data for tensor in node.inputs if tensor.name)


_MEASURE: dict[str, Callable[[Node], int]] = {
    "operations on the data": _operations,
    "work": _work,
    "nodes": lambda node: 1,
    "passes over the data": _sweeps_data,
    "operands that are computed from sizes": _computed,
}


def _stored_bytes(graph: Graph, tensor: Tensor) -> int:
    """That would go with a tensor. One from an outer graph goes only if no other subgraph or node reads it."""
    if tensor.stored is not None or (tensor.producer and tensor.producer.op == "Constant"):
        return TENSOR_BYTES + (tensor.fact.bytes if tensor.fact.constant else 0)
    outer = graph.outer.tensors.get(tensor.name) if graph.outer and not tensor.producer else None
    if graph.outer and outer and outer.only_reader and graph.outer.memo(_captures)[outer.name] == 1:
        return _stored_bytes(graph.outer, outer)
    return 0


def _captures(graph: Graph) -> Counter[str]:
    return Counter(
        name for node in graph.nodes for body in protos.bodies(node.proto) for name in protos.free_names(body)
    )


def _model_bytes(graph: Graph) -> int:
    own = (tensor for tensor in graph.tensors.values() if tensor.producer or tensor.stored is not None)
    return sum(_stored_bytes(graph, tensor) for tensor in own)
