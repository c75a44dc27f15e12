"""One graph as linked nodes and tensors with their facts: read from a proto, edited, and written back.

The protos that it was read from are never changed.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from dbb_onnx.algebra import Array, guess
from dbb_onnx.algebra.size import least
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import hints, ordering
from dbb_onnx.graph.concrete import likely_inputs
from dbb_onnx.graph.context import Context, InputShapes
from dbb_onnx.graph.control_flow import read_bodies
from dbb_onnx.graph.facts import Fact, declared, input_fact, likely_shape, of_rank
from dbb_onnx.graph.nodes import UNKNOWN, Call, Node, Tensor
from dbb_onnx.graph.onnx_inference import rejects_as_declared
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.twins import Twins
from dbb_onnx.graph.validity import Invalid

T = TypeVar("T")
ROOMY = 8  # times the shortest input that runs: the likely length, where the usual one is too short


class Graph:
    def __init__(
        self,
        proto: GraphProto,
        context: Context,
        outer: "Graph | None" = None,
        owner: Node | None = None,
        place: str = "",
        given: Mapping[str, Fact] | None = None,
    ) -> None:
        """A subgraph belongs to its `owner`, a node of `outer`. It is `given` the facts of what comes from there."""
        self.proto, self.context, self.outer, self.owner = proto, context, outer, owner
        self.place = place  # tells it from the model's other graphs
        self._given = given or {}
        self.tensors: dict[str, Tensor] = {}
        self.removed: list[Node] = []
        self._nodes: list[Node] = []
        self._placed: dict[Node, list[Node]] | None = None  # new nodes, by the one that they go before
        self._memos: dict[Callable[[Graph], Any], Any] = {}
        self._declarations = {value.name: value.type for value in (*proto.value_info, *proto.output)}
        self._read_inputs()
        self._read_nodes()
        annotated = [
            n
            for a in proto.quantization_annotation
            for n in (a.tensor_name, *(p.value for p in a.quant_parameter_tensor_names))
        ]
        for name in [*context.keep, *annotated]:
            if name in self.tensors:
                self.tensors[name].protected = True
        for value in proto.output:
            self._find(value.name, "The graph's output list").protected = True
        self.infer_all()
        if not outer:
            self._lengthen_guesses()

    @staticmethod
    def of(model: ModelProto, storage: Storage, input_shapes: InputShapes | None = None) -> "Graph":
        """A model's main graph, to look at."""
        return Graph(model.graph, Context(model, storage, input_shapes=input_shapes))

    def _read_inputs(self) -> None:
        context, overridable = self.context, set(self.context.trainable)
        likely = {} if self.outer else likely_inputs(self.proto.input, context.input_shapes)
        for value in self.proto.input:
            if self.outer:
                fact = self._given.get(value.name, UNKNOWN)
                self._define(value.name).fact = Fact(fact.dtype or declared(value.type)[0], fact.shape)
            else:
                self._define(value.name).fact = input_fact(value.type, likely[value.name], context.has_zeros)
            # Up to IR 3 every initializer is listed as an input, and is a constant all the same.
            if context.model.ir_version > 3 or self.outer:
                overridable.add(value.name)
        for initializer in self.proto.initializer:
            tensor = self.tensors.get(initializer.name) or self._define(initializer.name)
            tensor.stored = initializer
            if tensor.name in overridable:
                tensor.protected = True
            else:
                tensor.fact = context.inference.stored(initializer)
        for sparse in self.proto.sparse_initializer:
            if sparse.values.name not in self.tensors:
                self._define(sparse.values.name).fact = Fact(sparse.values.data_type, tuple(sparse.dims))

    def _lengthen_guesses(self) -> None:
        """Costs mean nothing at sizes at which the model does not run."""
        values = [value for value in self.proto.input if value.name not in self.context.input_shapes]
        shapes = {value.name: self.tensors[value.name].fact.shape or () for value in values}
        if short := [value for value in values if any(guess(dim) < least(dim) for dim in shapes[value.name])]:
            for value in short:
                likely = [
                    ROOMY * int(least(dim)) if guess(dim) < least(dim) else guess(dim) for dim in shapes[value.name]
                ]
                self.tensors[value.name].fact = input_fact(value.type, likely, self.context.has_zeros)
            self.infer_all()

    def _read_nodes(self) -> None:
        for proto, reads in ordering.in_order(self.proto.node):
            body = self.context.functions.expand(proto) if self.context.functions else None
            if not body:
                self._nodes.append(self._link(proto, reads))
                continue
            call = Call(proto)
            # The call still names the arguments that its body ignores, so something has to read them.
            used = {name for inner in body for name in (*inner.input, *protos.captured_names(inner))}
            ignored = [name for name in dict.fromkeys(reads) if name and name not in used]
            body[:0] = [helper.make_node("Identity", [name], [self.context.fresh_name(name)]) for name in ignored]
            for inner, inner_reads in ordering.in_order(body):
                call.nodes.append(self._link(inner, inner_reads))
                call.nodes[-1].call = call
            self._nodes += call.nodes
        for depth, node in enumerate(self._nodes):
            node.depth = depth

    def _define(self, name: str) -> Tensor:
        tensor = Tensor(name)
        if name and self.tensors.setdefault(name, tensor) is not tensor:
            raise InputError(f"Tensor '{name}' is defined twice; export the model again.")
        return tensor

    def _find(self, name: str, reader: str) -> Tensor:
        if name and name not in self.tensors:
            if name not in self._given:
                raise InputError(f"{reader} reads '{name}', which nothing defines; export the model again.")
            self._define(name).fact = self._given[name]
        return self.tensors[name] if name else Tensor("")

    def _link(self, proto: NodeProto, reads: Iterable[str]) -> Node:
        inputs = [self.tensors.get(name) or self._find(name, f"Node '{proto.name or proto.op_type}'") for name in reads]
        node = Node(proto, inputs, [self._define(name) for name in proto.output], self.context)
        node.attach()
        return node

    @property
    def nodes(self) -> list[Node]:
        """Producers first."""
        if self._placed is not None:
            self._nodes, self._placed = ordering.reordered(self._nodes, self._placed), None
        return self._nodes

    def infer_all(self) -> None:
        self.forget()
        hints.infer_with_hints(self.nodes, self.tensors.values(), self.infer)

    def infer(self, node: Node) -> None:
        inference = self.context.inference
        evidence = [inference.lessons, *[tensor.fact for tensor in node.inputs]]
        if evidence != node.evidence:
            node.evidence, node.facts = evidence, self._work_out(node)
            if not self.outer and node.is_attached and node.facts:  # any other node may never run
                inference.learn(node)
        from_data = node.op != "Shape" and any(tensor.is_data for tensor in node.inputs)
        for tensor, fact in zip(node.outputs, node.facts, strict=False):
            tensor.fact, tensor.from_data = fact, from_data

    def _work_out(self, node: Node) -> list[Fact]:
        facts = self.context.inference.outputs(node)
        if isinstance(node.obstacle, Invalid):
            node.is_disputed = not rejects_as_declared(node, self.context.opset, self._declarations)
        if node.has_bodies:
            node.bodies, found = read_bodies(node, partial(self.read_body, node), self.context.unsteady)
            facts = [*found, *facts[len(found) :]]
        return [
            fact if fact.shape is not None else self._as_declared(node, tensor, fact)
            for tensor, fact in zip(node.outputs, facts, strict=False)
        ]

    def _as_declared(self, node: Node, tensor: Tensor, fact: Fact) -> Fact:
        """Runtimes enforce a declared type, but no declared shape.

        Of an operator that we do not know, the declared rank is all the specification that there is.
        """
        if tensor.name not in self._declarations:
            return fact
        dtype, dims = declared(self._declarations[tensor.name])
        is_foreign = node.is_custom or (node.obstacle and not isinstance(node.obstacle, Invalid))
        if is_foreign and dims and all(each.fact.shape is not None for each in node.operands if each.name):
            return of_rank(dtype, likely_shape(dims))
        return fact if fact.dtype else Fact(dtype)

    def read_body(self, node: Node, index: int, inputs: Mapping[str, Fact]) -> "Graph":
        given = {tensor.name: tensor.fact for tensor in node.inputs[node.arity :]}
        body = protos.bodies(node.proto)[index]
        given |= {value.name: inputs.get(value.name, UNKNOWN) for value in body.input}
        return Graph(body, self.context, self, node, f"{self.place}/{node.label}/{index}", given)

    @contextmanager
    def unmasked(self) -> Iterator[None]:
        """While users' rewrites run, nodes with an obstacle show their operator."""
        masked = {node: node.op for node in self.nodes if node.obstacle}
        for node in masked:
            node.op = node.kind
        yield
        for node, mask in masked.items():
            node.op = mask

    def forget(self) -> None:
        self._memos.clear()

    def memo(self, work: Callable[["Graph"], T]) -> T:
        """What a function makes of the whole graph. It is kept for one sweep, which may edit the graph meanwhile."""
        if work not in self._memos:
            self._memos[work] = work(self)
        result: T = self._memos[work]
        return result

    def new_constant(self, name: str, array: Array) -> Tensor:
        """A large one may wait on disk, so that memory does not grow with the model."""
        storage = self.context.storage
        stored = storage.parked(array) if not self.outer or storage.data_files else None
        tensor = Tensor(name, Fact.of(array) if stored is None else self.context.inference.stored(stored))
        tensor.stored = array if stored is None else stored
        return tensor

    def first_equal(self, constant: Tensor) -> Tensor:
        """Among the stored constants, and those that pending rewrites would store."""
        first = self.memo(_twins).first(constant)
        while first.successor:
            first = first.successor
        return first

    @property
    def inner_names(self) -> set[str]:
        """Names in subgraphs. This graph may reuse them further down, so their definitions here must not move up."""
        return self.memo(_inner_names)

    def can_hand_over(self, old: Tensor, new: Tensor) -> bool:
        """Whether `old` can go in favour of an equal tensor, with no Identity between them."""
        if not old.protected:
            return self._can_rename(old, new)
        # Its name has to stay, so the node that makes the other takes it over.
        is_free = not new.protected and self._can_rename(new, old) and old.name not in self.inner_names
        return is_free and new.producer is not None and not new.producer.in_call

    def _can_rename(self, old: Tensor, new: Tensor) -> bool:
        """A call is written back as it was, and a subgraph may have a tensor of its own with either name."""
        is_captured = any(old in node.inputs[node.arity :] for node in old.readers)
        is_shadowed = is_captured and not self.inner_names.isdisjoint((old.name, new.name))
        return not is_shadowed and not any(node.in_call for node in old.readers)

    def apply(self, rewrites: Sequence[Rewrite]) -> list[list[Node]]:
        """Put each replacement where its tensor's node stood. Returns the nodes that each one left unread."""
        self._placed = self._placed or {}
        stale = [self._put_in(rewrite, self._placed) for rewrite in rewrites]
        return [self.prune(tensors) for tensors in stale]

    def _put_in(self, rewrite: Rewrite, placed: dict[Node, list[Node]]) -> list[Tensor]:
        """Returns the tensors that may no longer be needed."""
        stale = [] if rewrite.results else [tensor for node in rewrite.replaced for tensor in node.outputs]
        if rewrite.nodes and rewrite.tensor.producer:
            placed.setdefault(rewrite.tensor.producer, []).extend(rewrite.nodes)
        made = {tensor for node in rewrite.nodes for tensor in node.outputs}
        depth = min((old.producer.depth for old in rewrite.results if old.producer), default=0)
        readers = [reader for old in rewrite.results for reader in old.readers]
        for old, new in rewrite.results.items():
            if new in made:
                new.successor = old
                old.fact = new.fact if old.fact.shape is None or new.fact.is_known else old.fact
                old.from_data = new.from_data
                stale += [self._release(old), old]
            elif not new.name:
                stale += [self._release(old), old]
                old.stored, old.fact = new.stored, new.fact
            else:
                stale += self._hand_over(old, self._current(new))
        for node in rewrite.nodes:
            node.inputs, node.outputs = [*map(self._current, node.inputs)], [*map(self._current, node.outputs)]
            node.attach()
            node.touch()
            node.depth = depth
        ordering.deepen(reversed([*rewrite.nodes, *(reader for reader in readers if reader.is_attached)]))
        return stale

    def _current(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor by now, entered in the graph if it is new."""
        while tensor.successor:
            tensor = tensor.successor
        return self.tensors.setdefault(tensor.name, tensor) if tensor.name else tensor

    def _release(self, tensor: Tensor) -> Tensor:
        """Take a tensor from its node, or out of storage. Returns the unread one that the node writes instead."""
        if not (node := tensor.producer):
            tensor.stored = None
            return Tensor("")
        stub = self._define(self.context.fresh_name(f"{tensor.name}_unused") if len(node.outputs) > 1 else "")
        stub.fact, node.outputs[node.outputs.index(tensor)] = tensor.fact, stub
        node.touch()
        return stub

    def _hand_over(self, old: Tensor, new: Tensor) -> list[Tensor]:
        stale = []
        if old.protected:
            node = new.producer
            assert node is not None
            stale.append(self._release(old))
            node.outputs[node.outputs.index(new)] = old
            node.touch()
            del self.tensors[new.name]
            old, new = new, old
        old.successor = new
        for node in dict.fromkeys(old.readers):
            if old in node.inputs[node.arity :]:
                (node.proto,) = protos.renamed([node.proto], lambda name: new.name if name == old.name else name)
            for index in [index for index, tensor in enumerate(node.inputs) if tensor is old]:
                node.inputs[index] = new
            node.touch()
        return [*stale, old]

    def prune(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Remove those of these tensors that nothing needs, then whatever only they needed."""
        pending, nodes = list(tensors), []
        while pending:
            tensor = pending.pop()
            node = tensor.producer
            if node is None:
                if tensor.stored is not None and not tensor.is_needed:
                    self.tensors.pop(tensor.name, None)
            elif not any(output.is_needed for output in node.outputs):
                nodes.append(node)
                node.touch()
                node.detach()
                for output in node.outputs:
                    self.tensors.pop(output.name, None)
                pending += node.inputs
        self.removed += nodes
        self._placed = self._placed or {}
        return nodes

    def bodies(self, node: Node) -> list["Graph"]:
        """Views of a node's subgraphs. To edit one is to edit the node, which only `rewrite_bodies` may do."""
        if node.has_bodies and not node.evidence:
            self.infer(node)
        return node.bodies

    def with_subgraphs(self) -> list["Graph"]:
        """At any depth, outer ones first."""
        graphs = [self]
        for graph in graphs:
            graphs += [body for node in graph.nodes for body in graph.bodies(node)]
        return graphs

    def rewrite_bodies(self, rewrite: Callable[["Graph"], bool]) -> bool:
        """Call `rewrite` on a view of each subgraph, and keep those that it says it changed."""
        any_changed = False
        for node in [node for node in self.nodes if node.has_bodies]:
            changed = {
                at: body for at, body in enumerate(self.bodies(node) if node.is_attached else ()) if rewrite(body)
            }
            if not changed:
                continue
            node.proto, any_changed = copy.deepcopy(node.proto), True
            for at, graph in changed.items():
                (body := protos.bodies(node.proto)[at]).Clear()
                graph.write(body)
            captured = [node.inputs.pop() for _ in node.inputs[node.arity :]]
            node.inputs.extend([self.tensors[name] for name in protos.captured_names(node.proto)])
            node.touch()
            self.prune(captured)
            self.forget()
        return any_changed

    def to_model(self) -> ModelProto:
        """The model with this as its main graph, less the functions whose every call was merged away."""
        source, functions, model = self.context.model, self.context.functions, ModelProto()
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
        own = {initializer.name for initializer in source.initializer}
        for initializer in source.initializer:
            if initializer.name in self.tensors and self.tensors[initializer.name].stored is not None:
                target.initializer.add().CopyFrom(initializer)  # `append` would serialize it first
        for name, tensor in self.tensors.items():
            if tensor.stored is not None and name not in own:
                self._write_constant(target, tensor)
        for node in self.nodes:
            if node.call is None or not node.call.intact:
                target.node.append(node.current_proto())
            elif node is node.call.nodes[-1]:
                target.node.append(node.call.proto)

    def _write_constant(self, target: GraphProto, constant: Tensor) -> None:
        name, stored, dtype = constant.name, constant.stored, constant.fact.dtype
        if self.context.model.ir_version > 3:
            tensor = target.initializer.add()
        elif self.outer:  # where an initializer would have to be an input, which changes the body's signature
            tensor = target.node.add(op_type="Constant", output=[name]).attribute.add(name="value", type="TENSOR").t
        else:
            tensor = target.initializer.add()
            target.input.append(helper.make_tensor_value_info(name, dtype, constant.shape))
        if isinstance(stored, TensorProto):
            tensor.CopyFrom(stored)
        elif stored is not None:
            tensor.data_type, tensor.raw_data = dtype, stored.tobytes()
            tensor.dims.extend(stored.shape)
        tensor.name = name


def _inner_names(graph: Graph) -> set[str]:
    return protos.inner_names(node.proto for node in graph.nodes if node.has_bodies)


def _twins(graph: Graph) -> Twins:
    usable = (tensor for tensor in graph.tensors.values() if tensor.name not in graph.inner_names)
    return Twins(usable, graph.context.storage)
