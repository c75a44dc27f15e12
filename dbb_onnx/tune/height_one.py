"""Convs over one axis as Convs over an image one pixel high, for which onnxruntime has its blocked layout."""

from collections.abc import Iterable

from onnx import TensorProto

from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.passes.helpers.writer import Writer
from dbb_onnx.tune.sections import Section, by_section, connected, is_elementwise


def _is_conv_1d(node: Node) -> bool:
    """The blocked layout takes dense Convs, and depthwise ones whose channels come in fours."""
    if node.op != "Conv" or not (weight := node.inputs[1].fact).constant:
        return False
    groups = node.attributes.get("group", 1)
    fits = groups == 1 or (weight.dims[:2] == (groups, 1) and groups % 4 == 0)
    return weight.dtype == TensorProto.FLOAT and len(weight.dims) == 3 and fits


def _sections(graph: Graph) -> Iterable[Section]:
    return connected(graph, _is_conv_1d, lambda node: is_elementwise(node) and len(node.outputs[0].fact.dims) == 3)


class _Writer(Writer[str]):
    def enter(self, tensor: Tensor) -> str:
        shape = tensor.fact.shape
        if not tensor.name or (shape is not None and len(shape) < 2):  # it broadcasts as it is
            return tensor.name
        if tensor.fact.constant:
            return self.build.constant("values", tensor.value()[..., None, :])
        return self.build.with_axes("Unsqueeze", tensor.name, [len(shape) - 1 if shape else 2])

    def step(self, node: Node) -> str:
        if node.op != "Conv":
            return self.build.again(node, {tensor.name: self[tensor] for tensor in node.inputs})
        attributes = dict(node.attributes)
        for name in attributes.keys() & {"kernel_shape", "strides", "dilations"}:
            attributes[name] = [1, *attributes[name]]
        if "pads" in attributes:
            attributes["pads"] = [0, attributes["pads"][0], 0, attributes["pads"][1]]
        data, weight, *bias = node.operands
        return self.build.node("Conv", self[data], self[weight], *(each.name for each in bias), **attributes)

    def leave(self, tensor: Tensor) -> str:
        return self.build.with_axes("Squeeze", self[tensor], [2])


HEIGHT_ONE = by_section("Conv1d as Conv2d", _sections, lambda build: _Writer(build).write())
