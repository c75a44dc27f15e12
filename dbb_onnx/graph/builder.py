"""Collects the nodes and constants of a rewrite under fresh, readable names."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from dbb_onnx.algebra import kernel
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite

FILTER_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


class Builder:
    """The last node added computes `tensor`, in place of the nodes in `replaced`."""

    def __init__(self, graph: Graph, tensor: Tensor, replaced: Sequence[Node]) -> None:
        self.tensor, self.replaced, self.opset = tensor, replaced, graph.scope.opset
        self._fresh_name = graph.scope.fresh_name
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, Array] = {}

    @cached_property
    def scope(self) -> str:
        return _scope(self.replaced) or self.tensor.name

    @property
    def is_empty(self) -> bool:
        return not self._nodes

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh_name(f"{self.scope}/Merged{op}")
        self._nodes.append(helper.make_node(op, inputs, [self._fresh_name(f"{name}_output")], name, **attributes))
        return self._nodes[-1].output[0]

    def repeat(self, nodes: Sequence[Node], old: Tensor, new: str, others: Mapping[str, str] | None = None) -> str:
        """Existing nodes once more, reading `new` where they read `old`, and likewise for any `others`."""
        names = {old.name: new, **(others or {})}
        for node in nodes:
            new = names[node.outputs[0].name] = self.node(node.op, *(names.get(t.name, t.name) for t in node.operands))
            self._nodes[-1].attribute.extend(node.proto.attribute)
        return new

    def constant(self, role: str, array: Array) -> str:
        name = self._fresh_name(f"{self.scope}/merged_{role}")
        self._constants[name] = np.asarray(array)
        return name

    def weight(self, role: str, array: Array, is_kernel: bool = False) -> str:
        """A float64 array as a constant of the tensor's own type."""
        return self.constant(role, kernel.rounded(array, self.tensor.fact.numpy_type, is_kernel))

    def indices(self, role: str, values: Any) -> str:
        return self.constant(role, np.array(values, np.int64))

    def finish(self, *passes: str, channel_axis: int | None = 1) -> Rewrite:
        self._nodes[-1].output[0] = self.tensor.name
        return Rewrite(
            self.tensor, self.replaced, self._nodes, self._constants, frozenset(passes), channel_axis, self.scope
        )


def _scope(nodes: Sequence[Node]) -> str:
    """The module that the nodes came from: some exporters put it in node names, others in weight names."""
    filters = [node for node in nodes if node.op in FILTER_OPS]
    for separator, names in (
        ("/", [node.name for node in filters or nodes]),
        (".", [node.inputs[1].name for node in filters]),
    ):
        levels = zip(*(name.split(separator)[:-1] for name in names), strict=False)
        if scope := separator.join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)):
            return scope
    return ""
