"""Nodes and tensors: onnx-graphsurgeon's, which keep both ends of an edge in step, pointing at their protos.

Its importer and exporter drop or change parts of a model, so `view.Graph` builds these itself.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx_graphsurgeon as gs
from onnx import AttributeProto, NodeProto, TensorProto, helper

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.protos import CONTROL_FLOW, STANDARD_DOMAINS

UNKNOWN = Fact()


class _ByIdentity:
    """graphsurgeon compares by content, which is slow and makes its objects unhashable."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__


class Tensor(_ByIdentity, gs.Variable):
    name: str
    fact: Fact = UNKNOWN
    stored: TensorProto | Array | None = None  # an initializer: from the file, or made by a rewrite
    protected = False  # must keep its name and stay computed: an output, or named by the user
    from_data = True  # depends on the values of the model's inputs, and not only on their sizes

    @property
    def is_data(self) -> bool:
        return self.from_data and not self.fact.is_known and bool(self.name)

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

    def value(self) -> Array:
        if self.fact.constant is None:
            raise self.not_constant()
        return self.fact.constant.get()

    def not_constant(self) -> Refusal:
        if self.is_overridable:
            return Refusal(
                "its weight is also an input, which the caller may override",
                "export with keep_initializers_as_inputs=False",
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
    """`inputs` holds the node's operands, and then the tensors that its subgraphs read."""

    op: str
    name: str
    inputs: list[Tensor]  # type: ignore[assignment]
    outputs: list[Tensor]  # type: ignore[assignment]
    call: Call | None = None
    edited = False  # its tensors differ from those that its proto names

    def __init__(self, proto: NodeProto, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        # A custom operator gets a qualified name, so that no rule takes it for a standard one.
        op = proto.op_type if proto.domain in STANDARD_DOMAINS else f"{proto.domain}::{proto.op_type}"
        name = proto.name if isinstance(proto.name, str) else ""  # bytes, if it is not UTF-8
        super().__init__(op, name, {}, [*inputs], [*outputs])
        self.proto = proto
        self.arity = len(proto.input)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {
            a.name: a.s.decode(errors="replace") if a.type == AttributeProto.STRING else helper.get_attribute_value(a)
            for a in self.proto.attribute
        }

    @property
    def is_custom(self) -> bool:
        return "::" in self.op

    @property
    def has_bodies(self) -> bool:
        return self.op in CONTROL_FLOW

    @property
    def in_call(self) -> bool:
        return self.call is not None and self.call.intact

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.proto.output), self.op)

    @property
    def operands(self) -> list[Tensor]:
        return self.inputs[: self.arity]

    def operand(self, index: int) -> Tensor | None:
        """An optional input."""
        return self.inputs[index] if index < self.arity and self.inputs[index].name else None

    def parameters(self) -> list[Any]:
        """The values of every operand but the first, which must be constants."""
        return [tensor.value() if tensor.name else None for tensor in self.operands[1:]]

    def current_proto(self) -> NodeProto:
        if not self.edited:
            return self.proto
        proto = NodeProto()
        proto.CopyFrom(self.proto)
        proto.input[:] = [tensor.name for tensor in self.operands]
        proto.output[:] = [tensor.name for tensor in self.outputs]
        return proto
