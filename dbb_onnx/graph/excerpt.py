"""Some nodes, cut out of their graph to run as a model of their own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, helper

from dbb_onnx.files import protos
from dbb_onnx.graph.facts import Fact
from dbb_onnx.graph.nodes import Node, Tensor


class Excerpt(NamedTuple):
    """It stays as it is when the graph is edited."""

    nodes: list[NodeProto]
    inputs: dict[str, Fact]
    outputs: list[str]

    @staticmethod
    def of(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> "Excerpt":
        outputs, made = list(outputs), {tensor for node in nodes for tensor in node.outputs}
        read = [*(tensor for node in nodes for tensor in node.inputs), *outputs]
        inputs = {tensor.name: tensor.fact for tensor in read if tensor.name and tensor not in made}
        return Excerpt([node.current_proto() for node in nodes], inputs, [tensor.name for tensor in outputs])

    @staticmethod
    def side_by_side(parts: Iterable["Excerpt"]) -> "Excerpt":
        """Each name gets the number of its part in front, as in "0:x"."""
        whole = Excerpt([], {}, [])
        for index, (nodes, inputs, outputs) in enumerate(parts):
            whole.nodes.extend(protos.renamed(nodes, f"{index}:".__add__))
            whole.inputs.update((f"{index}:{name}", fact) for name, fact in inputs.items())
            whole.outputs.extend(f"{index}:{name}" for name in outputs)
        for node in whole.nodes:
            node.ClearField("name")
        return whole

    def model(
        self, opsets: Iterable[OperatorSetIdProto], stored: Mapping[str, TensorProto] | None = None
    ) -> ModelProto:
        """What is not `stored` is an input."""
        stored, graph = stored or {}, GraphProto(name="excerpt", node=self.nodes)
        for name, fact in self.inputs.items():
            if name in stored:
                graph.initializer.add().CopyFrom(stored[name])
            else:
                dims = [dim if isinstance(dim, int) else None for dim in fact.shape or ()]
                graph.input.append(
                    helper.make_tensor_value_info(name, fact.dtype, None if fact.shape is None else dims)
                )
        graph.output.extend(map(helper.make_empty_tensor_value_info, dict.fromkeys(self.outputs)))
        return ModelProto(ir_version=10, graph=graph, opset_import=opsets)
