"""The linear part of a graph: which tensors are linear in which, and where each keeps its channels."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from dbb_onnx.algebra.term import Layout
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.constants import MALFORMED
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph
from dbb_onnx.merge.fused import fused_nodes
from dbb_onnx.passes.base import Link, Pass, Rule
from dbb_onnx.passes.kernels import FILTER_RULES


class Links:
    def __init__(self, graph: Graph, passes: Sequence[Pass], frozen: Collection[str]) -> None:
        self.links: dict[Tensor, Link] = {}  # producers first
        self.passes: dict[Tensor, frozenset[str]] = {}  # whose rule made each link
        self.pinned: set[Tensor] = set()  # must stay, because something that is not linear needs them
        self.refusals: dict[Node, Refusal] = {}
        self._rules: dict[str, list[tuple[frozenset[str], Rule]]] = defaultdict(list)
        for names, rules in [((), FILTER_RULES), *(([each.name], each.rules) for each in passes)]:
            for op, rule in rules.items():
                self._rules[op].append((frozenset(names), rule))
        self.fused = fused_nodes(graph)
        self._match_all(graph, frozen)

        self.layouts = _spread_layouts(self.links)
        for tensor in [tensor for tensor in self.links if not self._has_channels(tensor)]:
            self.pinned.update(self.links.pop(tensor).inputs)

    def _match_all(self, graph: Graph, frozen: Collection[str]) -> None:
        """From the outputs back, so that the inside of a link of many nodes is never looked at."""
        self.pinned.update(tensor for tensor in graph.tensors.values() if tensor.protected)
        needed, found = set(self.pinned), []
        for node in reversed(graph.nodes):
            outputs = [tensor for tensor in node.outputs if tensor in needed]
            if not outputs and any(tensor.readers for tensor in node.outputs):
                continue
            opaque = not outputs
            for tensor in outputs:
                eligible = node.op in self._rules and node not in self.fused and tensor.name not in frozen
                if eligible and (link := self._match(node, tensor)):
                    found.append((tensor, link))
                    needed.update(link.inputs)
                else:
                    opaque = True
            if opaque:
                needed.update(node.inputs)
                self.pinned.update(node.inputs)
        self.links = dict(reversed(found))

    def _match(self, node: Node, tensor: Tensor) -> Link | None:
        if not tensor.is_data or tensor.fact.dtype not in REALS or len(tensor.fact.shape or ()) < 2:
            return None
        for names, rule in self._rules[node.op]:
            try:
                link = rule(node, tensor)
            except Refusal as refusal:
                self.refusals.setdefault(node, refusal)
                continue
            except MALFORMED:  # a node that breaks its operator's schema is left for the runtime to reject
                continue
            if link and all(_alike(operand, tensor) for operand in link.inputs):
                self.passes[tensor] = names
                return link
            if link and all(0 < len(operand.fact.shape or ()) < len(tensor.fact.dims) for operand in link.inputs):
                self.refusals.setdefault(node, Refusal("its constant adds an axis to the tensor"))
        return None

    def input_layout(self, tensor: Tensor) -> Layout:
        """The layout in which the link that computes `tensor` sees its inputs."""
        return _before(self.links[tensor], self.layouts[tensor])

    def _has_channels(self, tensor: Tensor) -> bool:
        if tensor not in self.layouts:
            return False
        axis = self.input_layout(tensor)[1]
        return all(
            isinstance(operand.fact.dims[axis], int) and 0 not in operand.fact.dims
            for operand in self.links[tensor].inputs
        )


def _alike(operand: Tensor, result: Tensor) -> bool:
    same_rank = len(operand.fact.shape or ()) == len(result.fact.dims)
    return same_rank and operand.fact.dtype == result.fact.dtype and operand.fact.constant is None


def _before(link: Link, layout: Layout) -> Layout:
    return tuple(link.perm[axis] for axis in layout) if link.perm else layout


def _spread_layouts(links: dict[Tensor, Link]) -> dict[Tensor, Layout]:
    """From the operators that demand a layout to their neighbours. Arithmetic far from any of them gets none."""
    readers = defaultdict(list)
    for tensor, link in links.items():
        for operand in link.inputs:
            readers[operand].append(tensor)
    layouts = {tensor: link.layout for tensor, link in links.items() if link.layout}
    # A Conv knows best: a BatchNormalization may be normalising some other axis of a MatMul's result.
    queue = deque(sorted(layouts, key=lambda tensor: links[tensor].sweeps is not None))
    while queue:
        tensor = queue.popleft()
        layout = layouts[tensor]
        neighbours = (
            [(operand, _before(links[tensor], layout)) for operand in links[tensor].inputs] if tensor in links else []
        )
        for reader in readers[tensor]:
            perm = links[reader].perm
            neighbours.append((reader, tuple(map(perm.index, layout)) if perm else layout))
        for neighbour, its_layout in neighbours:
            if neighbour not in layouts:
                layouts[neighbour] = its_layout
                queue.append(neighbour)
    return layouts
