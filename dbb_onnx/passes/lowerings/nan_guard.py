"""`where(isnan(p), 0, p) = ThresholdedRelu(p; alpha=0)` if `p` is never negative, since NaN is not above zero.

PyTorch's attention has this guard after each Softmax. onnxruntime's Where takes five times as long.
"""

from onnx import TensorProto

from dbb_onnx.graph import Builder, Graph, Node, Op, Pattern, Rewrite, match, matched_nodes
from dbb_onnx.passes.base import Pass

p = Pattern()
GUARD = Op("Where", Op("IsNaN", p), 0, p)
OPSETS = range(10, 22)  # at which every onnxruntime that we support has its CUDA kernel


def nan_guard(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    found = match(GUARD, result) if graph.context.opset in OPSETS and result.fact.dtype == TensorProto.FLOAT else None
    if not (found and (softmax := found[p].producer) and softmax.op == "Softmax"):
        return None
    build = Builder(graph, result, [softmax, *matched_nodes(found)])
    return build.finish(build.node("ThresholdedRelu", found[p].name, alpha=0.0))


PASS = Pass(
    "nan-guard",
    "Write the IsNaN and Where after a Softmax as one ThresholdedRelu",
    "guards against NaN shortened",
    rewriters={"Where": nan_guard},
    beyond_blocks=True,
)
