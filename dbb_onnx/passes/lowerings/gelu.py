"""`x * (1 + erf(x / sqrt(2))) / 2 = Gelu(x)`, and likewise for its approximation by a tanh."""

from math import pi, sqrt

from dbb_onnx.graph import COMMON_REALS, Builder, Graph, Node, Op, Pattern, Rewrite, match, matched_nodes
from dbb_onnx.graph.matching import product
from dbb_onnx.passes.base import Pass

x, GAIN, BEND = Pattern(), sqrt(2 / pi), 0.044715
_cubic = (x + (Op("Pow", x, 3) * BEND | product(x * x, x, BEND))) * GAIN | product(x, product(x, x, BEND) + 1, GAIN)
PATTERNS = {
    "none": product(x, Op("Erf", x / sqrt(2)) + 1, 1 / 2),
    "tanh": product(x, Op("Tanh", _cubic) + 1, 1 / 2),
}


def gelu(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    for approximate, pattern in PATTERNS.items() if graph.context.opset >= 20 else ():
        if result.fact.dtype in COMMON_REALS and (found := match(pattern, result)):
            build = Builder(graph, result, matched_nodes(found))
            return build.finish(build.node("Gelu", found[x].name, approximate=approximate))
    return None


PASS = Pass(
    "gelu",
    "Write a spelled-out GELU as Gelu, from opset 20",
    "GELU written as one node",
    rewriters=dict.fromkeys(("Mul", "Div"), gelu),
    beyond_blocks=True,
)
