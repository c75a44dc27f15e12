"""The linear part of a graph: which tensors are linear in which, and where each keeps its channels."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from math import isfinite
from typing import TypeAlias

from dbb_onnx.algebra import Layout
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import REALS, Graph, Node, Tensor
from dbb_onnx.linear.filters import FILTER_RULES
from dbb_onnx.linear.fused import fused_nodes
from dbb_onnx.linear.op import LinearOp, Rule
from dbb_onnx.linear.pads import crops_of_pads

# For each operator, its rules in order, each with the name of its pass.
Rules: TypeAlias = Mapping[str, Sequence[tuple[str, Rule]]]


class LinearGraph:
    def __init__(self, graph: Graph, rules: Rules, frozen: Collection[str] = ()) -> None:
        """The tensors named in `frozen` stay as they are computed now."""
        self.ops: dict[Tensor, LinearOp] = {}  # producers first
        self.passes: dict[Tensor, frozenset[str]] = {}  # whose rule made each op
        self.pinned: set[Tensor] = set()  # must stay, because something that is not linear needs them
        self.refusals: dict[Node, Refusal] = {}
        self.costs, self.lessons = graph.context.target.costs, graph.context.inference.lessons
        self.fused = graph.memo(fused_nodes)
        self.fills: dict[Tensor, float] = {}  # operands that are one number throughout
        self.crops = crops_of_pads(graph)
        self._rules = {op: [("", rule)] for op, rule in FILTER_RULES.items()} | dict(rules)
        self._match_all(graph, frozen)

        self.layouts = _spread_layouts(self.ops)
        for tensor in [tensor for tensor in self.ops if not self._has_channels(tensor)]:
            self.pinned.update(self.ops.pop(tensor).inputs)

    def _match_all(self, graph: Graph, frozen: Collection[str]) -> None:
        """From the outputs back, so that the inside of an op of many nodes is never looked at."""
        self.pinned.update(tensor for tensor in graph.tensors.values() if tensor.protected)
        needed, found = set(self.pinned), []
        for node in reversed(graph.nodes):
            outputs = [tensor for tensor in node.outputs if tensor in needed]
            if not outputs and any(tensor.readers for tensor in node.outputs):
                continue
            opaque = not outputs
            eligible = node.op in self._rules and node not in self.fused
            for tensor in outputs:
                if eligible and tensor.name not in frozen and (op := self._match(node, tensor)):
                    found.append((tensor, op))
                    needed.update(operand for operand in op.inputs if operand not in self.fills)
                else:
                    opaque = True
            if opaque:
                needed.update(node.inputs)
                self.pinned.update(node.inputs)
        self.ops = dict(reversed(found))

    def _match(self, node: Node, tensor: Tensor) -> LinearOp | None:
        if not tensor.is_data or tensor.fact.dtype not in REALS or len(tensor.fact.shape or ()) < 2:
            return None
        for name, rule in self._rules[node.op]:
            try:
                op = rule(node, tensor)
            except Refusal as refusal:
                self.refuse(tensor, refusal)
                continue
            for operand in op.inputs if op and len(op.inputs) > 1 else ():
                if not operand.is_data and (fill := operand.uniform) is not None and isfinite(fill):
                    self.fills[operand] = fill
            if op and all(
                _alike(each, tensor) and (not each.fact.constant or each in self.fills) for each in op.inputs
            ):
                self.passes[tensor] = frozenset([name] if name else ())
                return op
            if op and all(0 < len(operand.fact.shape or ()) < len(tensor.fact.dims) for operand in op.inputs):
                self.refuse(tensor, Refusal("its constant adds an axis to the tensor, which a layer's bias cannot do"))
        return None

    def refuse(self, tensor: Tensor, refusal: Refusal) -> None:
        if tensor.producer:
            self.refusals.setdefault(tensor.producer, refusal)

    def input_layout(self, tensor: Tensor) -> Layout:
        """The layout in which the op that computes `tensor` sees its inputs."""
        return self.ops[tensor].input_layout(self.layouts[tensor])

    def _has_channels(self, tensor: Tensor) -> bool:
        if len(self.layouts.get(tensor, ())) != len(tensor.fact.dims):
            return False
        axis = self.input_layout(tensor)[1]
        shapes = [operand.fact.dims for operand in self.ops[tensor].inputs]
        return all(isinstance(shape[axis], int) and 0 not in shape for shape in shapes)


def _alike(operand: Tensor, result: Tensor) -> bool:
    same_rank = len(operand.fact.shape or ()) == len(result.fact.dims)
    return same_rank and operand.fact.dtype == result.fact.dtype


def _spread_layouts(ops: dict[Tensor, LinearOp]) -> dict[Tensor, Layout]:
    """From the operators that demand a layout to their neighbours. Arithmetic far from any of them gets none."""
    readers = defaultdict(list)
    for tensor, op in ops.items():
        for operand in op.inputs:
            readers[operand].append(tensor)
    layouts = {tensor: op.layout for tensor, op in ops.items() if op.layout}
    # A Conv knows best: a BatchNormalization may be normalising some other axis of a MatMul's result.
    queue = deque(sorted(layouts, key=lambda tensor: not ops[tensor].is_filter))
    while queue:
        tensor = queue.popleft()
        layout, maker = layouts[tensor], ops.get(tensor)
        neighbours = [(operand, maker.input_layout(layout)) for operand in maker.inputs] if maker else []
        for reader in readers[tensor]:
            perm = ops[reader].perm
            neighbours.append((reader, tuple(map(perm.index, layout)) if perm else layout))
        for neighbour, its_layout in neighbours:
            if neighbour not in layouts:
                layouts[neighbour] = its_layout
                queue.append(neighbour)
    return layouts
