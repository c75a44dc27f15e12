"""One graph as linked nodes and tensors with their facts: read from a proto, edited, and written back.

The protos that it was read from are never changed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.errors import InputError
from dbb_onnx.graph import hints, protos
from dbb_onnx.graph.facts import Fact, hinted_fact, input_fact
from dbb_onnx.graph.nodes import Call, Node, Tensor
from dbb_onnx.graph.scope import ModelScope
from dbb_onnx.report.record import Anatomy


@dataclass(eq=False)
class Rewrite:
    """Another way to compute `tensor`. The last of `nodes` writes it; with no nodes, it is one of `constants`."""

    tensor: Tensor
    replaced: Sequence[Node]  # the nodes that compute it now, from the tensors that the new nodes read
    nodes: Sequence[NodeProto] = ()
    constants: Mapping[str, Array] = field(default_factory=dict)
    passes: frozenset[str] = frozenset()
    channel_axis: int | None = 1  # so that a check can hold each channel to its own range
    name: str = ""  # of the block
    author: str = "dbb-onnx"
    anatomy: Anatomy | None = None


class Graph:
    def __init__(self, proto: GraphProto, scope: ModelScope, outer: "Graph | None" = None) -> None:
        self.proto, self.scope, self.outer = proto, scope, outer
        self.tensors: dict[str, Tensor] = {}
        self.nodes: list[Node] = []
        self.removed: dict[Node, None] = {}
        self._declarations = {value.name: value.type for value in (*proto.value_info, *proto.output)}
        self._read_inputs()
        self._read_nodes()
        annotated = [
            n
            for a in proto.quantization_annotation
            for n in (a.tensor_name, *(p.value for p in a.quant_parameter_tensor_names))
        ]
        for name in [*scope.keep, *annotated]:
            if name in self.tensors:
                self.tensors[name].protected = True
        for value in proto.output:
            self._find(value.name, "The graph's output list").protected = True
        self.infer_all()

    def _read_inputs(self) -> None:
        scope, overridable = self.scope, set(self.scope.trainable)
        for value in self.proto.input:
            given = scope.input_shapes.get(value.name)
            self._define(value.name).fact = hinted_fact(value.type) if self.outer else input_fact(value.type, given)
            # Up to IR 3 every initializer is listed as an input, and is a constant all the same.
            if scope.model.ir_version > 3 or self.outer:
                overridable.add(value.name)
        for initializer in self.proto.initializer:
            tensor = self.tensors.get(initializer.name) or self._define(initializer.name)
            tensor.stored = initializer
            if tensor.name in overridable:
                tensor.protected = True
            else:
                tensor.fact = scope.inference.stored(initializer)
        for sparse in self.proto.sparse_initializer:
            if sparse.values.name not in self.tensors:
                self._define(sparse.values.name).fact = Fact(sparse.values.data_type, tuple(sparse.dims))

    def _read_nodes(self) -> None:
        for proto, reads in _in_order(self.proto.node):
            body = self.scope.functions.expand(proto) if self.scope.functions else None
            if not body:
                self.nodes.append(self._link(proto, reads))
                continue
            call = Call(proto)
            ordered = _in_order(body)
            # The call still names the arguments that its body ignores.
            used = {name for _, inner_reads in ordered for name in inner_reads}
            ordered[0][1].extend(name for name in reads if name and name not in used)
            for inner, inner_reads in ordered:
                call.nodes.append(self._link(inner, inner_reads))
                call.nodes[-1].call = call
            self.nodes += call.nodes

    def _define(self, name: str) -> Tensor:
        tensor = Tensor(name)
        if name and self.tensors.setdefault(name, tensor) is not tensor:
            raise InputError(f"Tensor '{name}' is defined twice; export the model again.")
        return tensor

    def _find(self, name: str, reader: str) -> Tensor:
        if name and name not in self.tensors:
            if self.outer is None:
                raise InputError(f"{reader} reads '{name}', which nothing defines; export the model again.")
            self._define(name).fact = self.outer._find(name, reader).fact
        return self.tensors[name] if name else Tensor("")

    def _link(self, proto: NodeProto, reads: Iterable[str], outputs: list[Tensor] | None = None) -> Node:
        inputs = [self.tensors.get(name) or self._find(name, f"Node '{proto.name or proto.op_type}'") for name in reads]
        return Node(proto, inputs, [self._define(name) for name in proto.output] if outputs is None else outputs)

    def infer_all(self) -> None:
        hints.infer_with_hints(self.nodes, self.tensors.values(), self._infer)

    @cached_property
    def inner_names(self) -> set[str]:
        """Names in subgraphs. This graph may reuse them further down, so their definitions here must not move up."""
        bodies = [body for node in self.nodes if node.has_bodies for body in protos.bodies(node.proto)]
        inner = [graph for body in bodies for graph in protos.scopes(body) if isinstance(graph, GraphProto)]
        return set().union(*map(protos.defined_names, inner))

    def _infer(self, node: Node) -> None:
        from_data = node.op != "Shape" and any(tensor.is_data for tensor in node.inputs)
        for tensor, fact in zip(node.outputs, self.scope.inference.outputs(node), strict=False):
            if fact.shape is None and tensor.name in self._declarations:
                hinted = hinted_fact(self._declarations[tensor.name])
                fact = Fact(fact.dtype or hinted.dtype, hinted.shape or None)
            tensor.fact, tensor.from_data = fact, from_data

    def apply(self, rewrites: Iterable[Rewrite]) -> list[tuple[list[Node], list[Node]]]:
        """Put each replacement where its tensor's node stood, and remove what that leaves unread.

        Returns the nodes that each rewrite added and removed.
        """
        placed: dict[Node, list[Node]] = {}
        added: dict[Tensor, list[Node]] = {}  # by what is left of the old output
        for rewrite in rewrites:
            tensor, old = rewrite.tensor, rewrite.tensor.producer
            assert old is not None
            stub = self._define(self.scope.fresh_name(f"{tensor.name}_unused") if len(old.outputs) > 1 else "")
            stub.fact = tensor.fact
            old.outputs[old.outputs.index(tensor)] = stub
            added[stub] = []
            self._touch(old)
            for name, array in rewrite.constants.items():
                constant = tensor if name == tensor.name else self._define(name)
                constant.stored = array
                constant.fact = Fact.of(array)
            for proto in rewrite.nodes:
                is_last = proto is rewrite.nodes[-1]
                node = self._link(proto, proto.input, [tensor] if is_last else None)
                if not is_last:
                    self._infer(node)
                added[stub].append(node)
            placed.setdefault(old, []).extend(added[stub])
        changes = [(nodes, self._remove([stub])) for stub, nodes in added.items()]
        self.nodes = [node for old in self.nodes for node in (*placed.get(old, ()), old) if node not in self.removed]
        return changes

    def reroute(self, old: Tensor, new: Tensor) -> None:
        """Make every reader of `old` read `new`. None may read it from inside a subgraph or a call."""
        for node in dict.fromkeys(old.readers):
            for index in [index for index, tensor in enumerate(node.inputs) if tensor is old]:
                node.inputs[index] = new
            self._touch(node)

    def store_operand(self, node: Node, index: int, array: Array) -> None:
        """Give a node a new constant in place of one operand."""
        constant = self._define(self.scope.fresh_name(f"{node.inputs[index].name}_stored"))
        constant.stored, constant.fact = array, Fact.of(array)
        node.inputs[index] = constant
        self._touch(node)

    def swap_producers(self, a: Tensor, b: Tensor) -> None:
        first, second = a.producer, b.producer
        assert first is not None
        assert second is not None
        for node, old, new in ((first, a, b), (second, b, a)):
            node.outputs[node.outputs.index(old)] = new
            self._touch(node)

    def prune(self, tensors: Iterable[Tensor]) -> int:
        """Remove those of these tensors that nothing needs, then whatever only they needed. Returns how many."""
        before = len(self.tensors)
        if self._remove(tensors):
            self.nodes = [node for node in self.nodes if node not in self.removed]
        return before - len(self.tensors)

    def _remove(self, tensors: Iterable[Tensor]) -> list[Node]:
        pending, nodes = list(tensors), []
        while pending:
            tensor = pending.pop()
            node = tensor.producer
            if node is None:
                if tensor.stored is not None and not tensor.is_needed:
                    self.tensors.pop(tensor.name, None)
            elif node not in self.removed and not any(output.is_needed for output in node.outputs):
                nodes.append(node)
                self.removed[node] = None
                self._touch(node)
                for output in node.outputs:
                    self.tensors.pop(output.name, None)
                pending += node.inputs
                node.inputs.clear()
        return nodes

    def bodies(self, node: Node) -> list["Graph"]:
        return [Graph(body, self.scope, self) for body in protos.bodies(node.proto)] if node.has_bodies else []

    def rewrite_bodies(self, node: Node, rewrite: Callable[["Graph"], bool]) -> bool:
        """Call `rewrite` on a view of each subgraph of a node, and keep those that it says it changed."""
        graphs = self.bodies(node)
        changed = [rewrite(graph) for graph in graphs]
        if any(changed):
            proto = NodeProto()
            proto.CopyFrom(node.proto)
            for body, graph, is_changed in zip(protos.bodies(proto), graphs, changed, strict=True):
                if is_changed:
                    body.Clear()
                    graph.write(body)
            node.proto = proto
            captured = [node.inputs.pop() for _ in node.inputs[node.arity :]]
            node.inputs.extend([self.tensors[name] for name in protos.captured_names(proto)])
            self._touch(node)
            self.prune(captured)
        return any(changed)

    @staticmethod
    def _touch(node: Node) -> None:
        node.edited = True
        if node.call:
            node.call.intact = False

    def to_model(self) -> ModelProto:
        """The model with this as its main graph, less the functions whose every call was merged away."""
        source, functions, model = self.scope.model, self.scope.functions, ModelProto()
        protos.copy_fields(source, model, {"graph", "functions"})
        self.write(model.graph)
        if functions:
            gone = functions.called_from(source.graph) - functions.called_from(model.graph)
            model.functions.extend(f for f in source.functions if (f.domain, f.name, f.overload) not in gone)
        return model

    def write(self, target: GraphProto) -> None:
        source = self.proto
        protos.copy_fields(source, target, {"node", "initializer", "input", "value_info"})
        target.value_info.extend(value for value in source.value_info if value.name in self.tensors)
        target.input.extend(value for value in source.input if value.name in self.tensors)
        for initializer in source.initializer:
            if initializer.name in self.tensors:
                target.initializer.add().CopyFrom(initializer)  # `append` would serialize it first
        for name, tensor in self.tensors.items():
            if isinstance(array := tensor.stored, np.ndarray):
                self._write_constant(target, name, array, tensor.fact.dtype)
        for node in self.nodes:
            if node.call is None or not node.call.intact:
                target.node.append(node.current_proto())
            elif node is node.call.nodes[-1]:
                target.node.append(node.call.proto)

    def _write_constant(self, target: GraphProto, name: str, array: Array, dtype: int) -> None:
        if self.scope.model.ir_version > 3:
            tensor = target.initializer.add()
        elif self.outer:  # where an initializer would have to be an input, which changes the body's signature
            attribute = target.node.add(op_type="Constant", output=[name]).attribute.add(name="value", type="TENSOR")
            tensor = attribute.t
        else:
            tensor = target.initializer.add()
            target.input.append(helper.make_tensor_value_info(name, dtype, array.shape))
        tensor.name, tensor.data_type, tensor.raw_data = name, dtype, array.tobytes()
        tensor.dims.extend(array.shape)


def _in_order(nodes: Sequence[NodeProto]) -> list[tuple[NodeProto, list[str]]]:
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
