"""`softmax(x) = exp(x - max(x)) / sum(...)`. For any axis but the last, onnxruntime's own transposes twice."""

from onnx import TensorProto

from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.passes.base import Pass


def _spell_out(node: Node, graph: Graph) -> Rewrite | None:
    data = node.inputs[0]
    rank, axis = len(data.fact.shape or ()), node.attributes.get("axis", -1)
    # Before opset 13 it runs over all the axes from this one on.
    if graph.context.opset < 13 or data.fact.dtype != TensorProto.FLOAT or not rank or axis in (-1, rank - 1):
        return None
    build = Builder(graph, node.outputs[0], [node])
    top = build.with_axes("ReduceMax", data.name, [axis])
    powers = build.node("Exp", build.node("Sub", data.name, top))
    return build.finish(build.node("Div", powers, build.with_axes("ReduceSum", powers, [axis])))


SOFTMAX = Pass("Softmax spelled out", "", rewriters={"Softmax": _spell_out})
