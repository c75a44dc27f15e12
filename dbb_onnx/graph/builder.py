"""Collects the nodes and constants of a rewrite under fresh, readable names."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from dbb_onnx.algebra import Array, kernel
from dbb_onnx.files import protos
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.operators import FILTER_OPS
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph


class Builder:
    """The last node added computes `tensor`, in place of the nodes in `replaced`."""

    def __init__(self, graph: Graph, tensor: Tensor, replaced: Sequence[Node]) -> None:
        self.graph, self.tensor, self.replaced, self.opset = graph, tensor, replaced, graph.context.opset
        self.nodes: list[Node] = []
        self._tensors: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        """A tensor of the graph, or a new one."""
        tensor = self._tensors.get(name) or self.graph.tensors.get(name) if name else Tensor("")
        if tensor is None:
            raise ValueError(f"The replacement for '{self.tensor.name}' reads '{name}', which does not exist.")
        return tensor

    @cached_property
    def module(self) -> str:
        return _module(self.replaced) or self.tensor.name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add(helper.make_node(op, inputs, ["result"], **attributes))[0]

    def add(self, proto: NodeProto, is_named: bool = False) -> list[str]:
        """Unless it `is_named`, the node and its outputs are given fresh names."""
        if not is_named:
            fresh_name = self.graph.context.fresh_name
            proto.name = fresh_name(f"{self.module}/Merged{proto.op_type}")
            proto.output[:] = [name and fresh_name(f"{proto.name}_output") for name in proto.output]
        reads = [self[name] for name in (*proto.input, *protos.captured_names(proto))]
        node = Node(proto, reads, [Tensor(name) for name in proto.output], self.graph.context)
        for tensor in node.outputs:
            tensor.planned_by = node
        self.graph.infer(node)
        self.nodes.append(node)
        self._tensors.update((tensor.name, tensor) for tensor in node.outputs)
        return list(proto.output)

    def again(self, node: Node, names: Mapping[str, str]) -> str:
        """An existing node once more, with other names for some of its operands."""
        return self.again_at(node, {at: names[t.name] for at, t in enumerate(node.operands) if t.name in names})

    def again_at(self, node: Node, operands: Mapping[int, str]) -> str:
        """Likewise, by the positions of the operands."""
        return self.all_again(node, operands)[0]

    def all_again(self, node: Node, operands: Mapping[int, str]) -> list[str]:
        """Likewise, for each of its results."""
        inputs, outputs = [operands.get(at, t.name) for at, t in enumerate(node.operands)], node.proto.output
        return self.add(NodeProto(op_type=node.op, input=inputs, output=outputs, attribute=node.proto.attribute))

    def repeat(self, nodes: Sequence[Node], names: Mapping[str, str]) -> str:
        """Existing nodes once more, with other names for some of what they read. Returns the last one's result."""
        names = dict(names)
        for node in nodes:
            names[node.outputs[0].name] = self.again(node, names)
        return next(reversed(names.values()))

    def with_operands(self, node: Node, operands: Mapping[int, str]) -> Rewrite:
        """A node as it is, with its name and notes, but for some operands."""
        proto = copy.deepcopy(node.current_proto())
        for index, name in operands.items():
            proto.input[index] = name
        while not proto.input[-1]:
            proto.input.pop()
        proto.output[:] = [name and self.graph.context.fresh_name(f"{name}_new") for name in proto.output]
        outputs = zip(node.outputs, self.add(proto, is_named=True), strict=True)
        return self.finish({old: new for old, new in outputs if old.name})

    def slice(self, data: str, bounds: Mapping[int, tuple[int, int, int]]) -> str:
        """Given a start, end and step for each axis."""
        starts, ends, steps = map(list, zip(*bounds.values(), strict=True))
        operands = {"starts": starts, "ends": ends, "axes": list(bounds)} | (
            {} if set(steps) == {1} else {"steps": steps}
        )
        if self.opset < 10:
            return self.node("Slice", data, **operands)
        return self.node("Slice", data, *(self.indices(*each) for each in operands.items()))

    def split(self, data: str, axis: int, sizes: Sequence[int]) -> list[str]:
        if self.opset < 13:
            return self.add(helper.make_node("Split", [data], ["part"] * len(sizes), axis=axis, split=sizes))
        return self.add(
            helper.make_node("Split", [data, self.indices("sizes", sizes)], ["part"] * len(sizes), axis=axis)
        )

    def sizes(self, entries: Sequence[int | tuple[str, int]]) -> str:
        """A list of sizes, each a number or a tensor's along an axis."""
        parts = [
            self.indices("size", [each])
            if isinstance(each, int)
            else self.node("Gather", self.node("Shape", each[0]), self.indices("axis", [each[1]]))
            for each in entries
        ]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts or [self.indices("sizes", [])], axis=0)

    def with_axes(self, op: str, data: str, axes: Sequence[int]) -> str:
        """A Squeeze, Unsqueeze or reduction, whose axes were once an attribute."""
        if self.opset < (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.node(op, data, axes=list(axes))
        return self.node(op, data, self.indices("axes", axes))

    def adopt(self, name: str, constant: Tensor) -> None:
        """A stored tensor from elsewhere, such as a subgraph, under a fresh name."""
        self._tensors[name] = Tensor(name, constant.fact)
        self._tensors[name].stored = constant.stored

    def constant(self, role: str, array: Array) -> str:
        """Equal constants are stored once."""
        name = self.graph.context.fresh_name(f"{self.module}/merged_{role}")
        tensor = self.graph.first_equal(self.graph.new_constant(name, np.asarray(array)))
        self._tensors[tensor.name] = tensor
        return tensor.name

    def weight(self, role: str, array: Array, is_kernel: bool = False) -> str:
        """A float64 array as a constant of the tensor's own type."""
        return self.constant(role, kernel.rounded(array, self.tensor.fact.numpy_type, is_kernel))

    def indices(self, role: str, values: Any) -> str:
        return self.constant(role, np.array(values, np.int64))

    def finish(self, results: str | Mapping[Tensor, str] = "", channel_axis: int | None = None) -> Rewrite:
        """`results` names the new value of `tensor` if it is not the last node's, or those of several tensors."""
        if isinstance(results, str):
            results = {self.tensor: results or self.nodes[-1].outputs[0].name}
        made = {tensor for node in self.nodes for tensor in node.outputs}
        unclaimed, values = set(made), dict[Tensor, Tensor]()
        for old, name in results.items():
            new = self[name]
            is_taken = new in made or new in values.values()
            if new not in unclaimed and (is_taken or old.protected or not self.graph.can_hand_over(old, new)):
                new = self[self.node("Identity", name)]
            unclaimed.discard(new)
            values[old] = new
        return Rewrite(values, self.replaced, self.nodes, channel_axis=channel_axis, name=self.module)


def _module(nodes: Sequence[Node]) -> str:
    """The module that the nodes came from: exporters put it in node names, in metadata or in weight names."""
    filters = [node for node in nodes if node.op in FILTER_OPS]
    by_weights = _shared_path(".", [node.inputs[1].name for node in filters])
    if module := _shared_path("/", [node.name for node in filters or nodes]):
        return module
    if by_weights and len(filters) == 1:  # torch.export files a Conv under the BatchNorm that it folded into it
        return by_weights
    scopes = [found for node in filters or nodes if (found := _scopes(node))]
    first = scopes[0] if scopes else []
    shared = [scope for scope in first if all(f"{other[-1]}.".startswith(f"{scope}.") for other in scopes)]
    return shared[-1] if shared else by_weights or "".join(first[-1:])


def _shared_path(separator: str, names: Sequence[str]) -> str:
    levels = zip(*(name.split(separator)[:-1] for name in names), strict=False)
    return separator.join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _scopes(node: Node) -> list[str]:
    """The modules round a node, outermost first. torch.export writes "['', 'stem', 'stem.conv', 'conv2d']"."""
    for entry in node.proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and isinstance(entry.value, str):
            return [scope for scope in re.findall(r"'([^']*)'", entry.value)[:-1] if scope]
    module, is_ours, _ = node.name.rpartition("/Merged")
    return [module] if is_ours and "." in module and "/" not in module else []
