"""`clip(x + 3, 0, 6) / 6 = HardSigmoid(x)`, which onnxruntime fuses into a Conv where it leaves the four nodes."""

import math

from onnx import TensorProto

from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.matching import Number, Op, Pattern, match, matched_nodes
from dbb_onnx.linear import fused
from dbb_onnx.passes.base import Pass

x, gated, offset, top = Pattern(), Pattern(), Number(), Number()
clipped = Op("Clip", x + offset, 0, top)
PATTERN = clipped / top | (clipped * gated) / top | clipped * (gated / top)


def hard_sigmoid(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    found = match(PATTERN, result) if result.fact.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16) else None
    if not (found and 0 < found[top] < math.inf):
        return None
    if graph.context.opset >= 14:  # OpenVINO fuses a HardSwish, and not a HardSigmoid
        for last in (node, *result.readers[:1]):
            if not last.obstacle and (swish := match(fused.HARD_SWISH, last.outputs[0])):
                build = Builder(graph, last.outputs[0], matched_nodes(swish))
                return build.finish(build.node("HardSwish", swish[fused.x].name))
    build = Builder(graph, result, matched_nodes(found))
    gate = build.node("HardSigmoid", found[x].name, alpha=1 / found[top], beta=found[offset] / found[top])
    if gated in found:
        build.node("Mul", found[gated].name, gate)
    return build.finish()


PASS = Pass(
    "hard-swish",
    "Replace Add, Clip and Div by HardSigmoid or HardSwish, which runtimes fuse",
    rewriters=dict.fromkeys(("Mul", "Div"), hard_sigmoid),
    beyond_blocks=True,
)
