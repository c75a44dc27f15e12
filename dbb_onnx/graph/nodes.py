"""Nodes and tensors: onnx-graphsurgeon's, which keep both ends of an edge in step, pointing at their protos.

Its importer and exporter drop or change parts of a model, so `view.Graph` builds these itself.
"""

from collections.abc import Container
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper
from onnx_graphsurgeon.util.misc import SynchronizedList

from dbb_onnx import limits
from dbb_onnx.algebra import Array
from dbb_onnx.errors import Refusal
from dbb_onnx.files.protos import CONTROL_FLOW, STANDARD_DOMAINS
from dbb_onnx.graph import operators
from dbb_onnx.graph.facts import Fact

if TYPE_CHECKING:
    from dbb_onnx.graph.context import Context
    from dbb_onnx.graph.view import Graph

UNKNOWN = Fact()


class _ByIdentity:
    """graphsurgeon compares by content, which is slow and makes its objects unhashable."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__


class Tensor(_ByIdentity, gs.Variable):
    type = "tensor_type"
    stored: TensorProto | Array | None = None  # an initializer: from the file, or made by a rewrite
    protected = False  # must keep its name and stay computed: an output, or named by the user
    from_data = True  # depends on the values of the model's inputs, and not only on their sizes
    has_hinted_rank = False  # which only its reader tells
    successor: "Tensor | None" = None  # the equal tensor that its readers were handed over to
    planned_by: "Node | None" = None  # the node of a rewrite that would compute it

    def __init__(self, name: str, fact: Fact = UNKNOWN) -> None:
        self.name: str = name
        self.fact = fact
        self.inputs: list[Node] = []  # type: ignore[assignment]
        self.outputs: list[Node] = []  # type: ignore[assignment]

    @property
    def dtype(self) -> np.dtype[Any] | None:  # type: ignore[override]
        return self.fact.numpy_type if self.fact.dtype else None

    @property
    def shape(self) -> list[int | str] | None:  # type: ignore[override]
        """As graphsurgeon gives it. `fact.shape` also tells which symbolic sizes are equal."""
        return None if self.fact.shape is None else [dim if isinstance(dim, int) else "?" for dim in self.fact.shape]

    @property
    def scalar(self) -> float | None:
        """The value of a constant that has one element."""
        if self.fact.constant and self.fact.elements == 1:
            with suppress(Refusal):
                return float(self.value().item())
        return None

    @property
    def uniform(self) -> float | None:
        """The value of all its elements, if they have one whatever the data."""
        values, pending = set[float](), [self]
        for tensor in pending:
            node = tensor.producer
            if len(pending) > 32:
                return None
            if node and node.op == "ConstantOfShape":
                fill = node.attributes.get("value")
                values.add(0.0 if fill is None else float(numpy_helper.to_array(fill).item()))
            elif node and node.op in operators.REARRANGING:
                pending += node.inputs if node.op == "Concat" else node.inputs[:1]
            elif tensor.fact.constant and tensor.fact.elements <= limits.FOLDED_ELEMENTS:
                with suppress(Refusal):
                    array = tensor.value()
                    if array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all():
                        values.add(float(array.flat[0]))
                        continue
                return None
            else:
                return None
        return values.pop() if len(values) == 1 else None

    @property
    def is_data(self) -> bool:
        return self.from_data and not self.fact.is_known and bool(self.name)

    @property
    def is_computed(self) -> bool:
        return bool(self.inputs) and self.inputs[0].op != "Constant"

    @property
    def producer(self) -> "Node | None":
        return self.inputs[0] if self.inputs else None

    @property
    def readers(self) -> list["Node"]:
        """A node is listed once for each of its inputs that this is."""
        return self.outputs

    @property
    def only_reader(self) -> "Node | None":
        """The one node that needs this tensor, if a rewrite of that node may do away with it."""
        return self.outputs[0] if len(self.outputs) == 1 and not self.protected else None

    @property
    def is_needed(self) -> bool:
        return self.protected or bool(self.outputs)

    @property
    def is_overridable(self) -> bool:
        return self.stored is not None and self.protected and self.fact.constant is None

    def chain(self, ops: Container[str]) -> tuple["Tensor", list["Node"]]:
        """Back through first operands while these operators last: the tensor there, and the nodes from it to here."""
        tensor, nodes = self, list[Node]()
        while (node := tensor.producer) and node.op in ops:
            tensor = node.inputs[0]
            nodes.append(node)
        return tensor, nodes[::-1]

    def value(self) -> Array:
        if self.fact.constant is None:
            raise self.not_constant()
        return self.fact.constant.get()

    def not_constant(self) -> Refusal:
        if self.is_overridable:
            return Refusal(
                "its weight is also an input, which the caller may override",
                "use --freeze-weights",
            )
        if self.producer and self.producer.op == "DequantizeLinear":
            return Refusal("its weight is quantized", "merge before you quantize")
        return Refusal("one of its operands is not a constant that can be read")


@dataclass(eq=False)
class Call:
    """A call to a local function, seen as its body. It is written back as a call while `intact`."""

    proto: NodeProto
    nodes: list["Node"] = field(default_factory=list)
    intact: bool = True


class Node(_ByIdentity, gs.Node):
    """`inputs` holds the node's operands, and then the tensors that its subgraphs read.

    `kind` is its operator. So is `op`, unless the node has an obstacle: then no pass can take it for anything it knows.
    Its tensors know of it only while it is attached, which a rewrite's new nodes are not yet.
    """

    op: str
    name: str
    domain: str | None  # type: ignore[assignment]
    inputs: list[Tensor]  # type: ignore[assignment]
    outputs: list[Tensor]  # type: ignore[assignment]
    call: Call | None = None
    obstacle: Refusal | None = None  # why no rule may touch it
    edited = False  # its tensors differ from those that its proto names
    is_attached = False
    is_disputed = False  # if ONNX's inference knew all that we do, it would reject the node or get its shape wrong
    depth = 0  # no less than that of any node that it reads

    def __init__(self, proto: NodeProto, inputs: list[Tensor], outputs: list[Tensor], context: "Context") -> None:
        self.proto, self.arity, self.inputs, self.outputs = proto, len(proto.input), inputs, outputs
        self.evidence: list[object] = []  # from which `facts` and `bodies` were worked out
        self.facts: list[Fact] = []
        self.bodies: list[Graph] = []
        self.context, self.domain = context, proto.domain or None
        self.name = proto.name if isinstance(proto.name, str) else ""  # bytes, if it is not UTF-8
        is_standard = proto.domain in STANDARD_DOMAINS
        self.op = self.kind = str(proto.op_type) if is_standard else f"{proto.domain}::{proto.op_type}"
        if is_standard and (why := operators.obstacle(proto, context.opset)):
            self.obstruct(why)

    def obstruct(self, why: Refusal) -> None:
        self.obstacle, self.op = why, f"untrusted {self.kind}"

    def attach(self) -> None:
        self.inputs = SynchronizedList(self, "outputs", self.inputs)
        self.outputs = SynchronizedList(self, "inputs", self.outputs)
        self.is_attached = True

    def detach(self) -> None:
        attached = self.inputs, self.outputs
        self.inputs, self.outputs, self.is_attached = [*self.inputs], [*self.outputs], False
        for side in attached:
            side.clear()

    def touch(self) -> None:
        self.edited, self.evidence = True, []
        if self.has_bodies:  # its proto may be another by now
            self.__dict__.pop("attributes", None)
        if self.call:
            self.call.intact = False

    @property
    def attrs(self) -> dict[str, Any]:
        """graphsurgeon's name for them."""
        return self.attributes

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {
            a.name: a.s.decode(errors="replace") if a.type == AttributeProto.STRING else helper.get_attribute_value(a)
            for a in self.proto.attribute
        }

    @property
    def is_custom(self) -> bool:
        return self.domain not in (None, *STANDARD_DOMAINS)

    @property
    def has_bodies(self) -> bool:
        return self.kind in CONTROL_FLOW

    @property
    def in_call(self) -> bool:
        return self.call is not None and self.call.intact

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.proto.output), self.kind)

    @property
    def operands(self) -> list[Tensor]:
        return self.inputs[: self.arity]

    def operand(self, index: int) -> Tensor | None:
        """An optional input. Exporters leave one out by giving it no name, or no elements."""
        is_given = index < self.arity and self.inputs[index].name and self.inputs[index].fact.shape != (0,)
        return self.inputs[index] if is_given else None

    @property
    def is_plain(self) -> bool:
        """Whether its first operand has a known rank, and all others are constants."""
        return self.inputs[0].fact.shape is not None and all(t.fact.constant for t in self.operands[1:] if t.name)

    def parameters(self) -> list[Any]:
        """The values of every operand but the first, which must be constants."""
        return [tensor.value() if tensor.name else None for tensor in self.operands[1:]]

    def current_proto(self) -> NodeProto:
        if not self.edited:
            return self.proto
        proto = deepcopy(self.proto)
        proto.input[:] = [tensor.name for tensor in self.operands]
        proto.output[:] = [tensor.name for tensor in self.outputs]
        return proto
