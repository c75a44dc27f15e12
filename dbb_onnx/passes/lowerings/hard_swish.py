"""`x * clip(x + 3, 0, 6) / 6 = HardSwish(x)`, and `clip(x + 3, 0, 6) / 6 = HardSigmoid(x)`."""

import math
from dataclasses import replace

from dbb_onnx.graph import COMMON_REALS, Builder, Graph, Node, Number, Op, Pattern, Rewrite, match, matched_nodes
from dbb_onnx.graph.matching import product
from dbb_onnx.passes.base import Pass

x, gated, offset, top = Pattern(), Pattern(), Number(), Number()
SPELLED_OUT = product(x, Op("Clip", x + 3, 0, 6), 1 / 6)
gate = Op("HardSigmoid", x)
clipped = Op("Clip", x + offset, 0, top)
ANY_GATE = clipped / top | (clipped * gated) / top | clipped * (gated / top)


def hard_swish(node: Node, graph: Graph, pattern: Pattern = SPELLED_OUT | x * gate) -> Rewrite | None:
    result = node.outputs[0]
    if graph.context.opset < 14 or result.fact.dtype not in COMMON_REALS or not (found := match(pattern, result)):
        return None
    settings = found[gate].attributes if gate in found else {"alpha": 1 / 6}
    if not (math.isclose(settings.get("alpha", 0.2), 1 / 6, rel_tol=1e-6) and settings.get("beta", 0.5) == 0.5):
        return None
    build = Builder(graph, result, matched_nodes(found))
    return build.finish(build.node("HardSwish", found[x].name), channel_axis=1)


def or_hard_sigmoid(node: Node, graph: Graph) -> Rewrite | None:
    """onnxruntime fuses a HardSigmoid into the Conv before it, where it leaves the four nodes."""
    result = node.outputs[0]
    found = match(ANY_GATE, result) if result.fact.dtype in COMMON_REALS else None
    if not (found and 0 < found[top] < math.inf):
        return None
    for last in (node, *result.readers[:1]):
        if rewrite := hard_swish(last, graph, SPELLED_OUT):
            return rewrite
    build = Builder(graph, result, matched_nodes(found))
    name = build.node("HardSigmoid", found[x].name, alpha=1 / found[top], beta=found[offset] / found[top])
    return build.finish(build.node("Mul", found[gated].name, name) if gated in found else name, channel_axis=1)


PASS = Pass(
    "hard-swish",
    "Write a spelled-out hard swish as HardSwish or, for onnxruntime, with a HardSigmoid",
    "hard swish shortened",
    rewriters=dict.fromkeys(("Mul", "Div"), hard_swish),
    beyond_blocks=True,
)
OR_HARD_SIGMOID = replace(PASS, rewriters=dict.fromkeys(("Mul", "Div"), or_hard_sigmoid))
