"""`max(x, k x) = LeakyRelu(x)` with slope `k`, for `0 < k < 1`. Runtimes fuse that into the Conv before it."""

from dbb_onnx.graph import COMMON_REALS, Builder, Graph, Node, Number, Op, Pattern, Rewrite, match, matched_nodes
from dbb_onnx.passes.base import Pass

x, slope = Pattern(), Number()
SPELLED_OUT = Op("Max", x, x * slope) | Op("Max", x * slope, x)


def leaky_relu(node: Node, graph: Graph) -> Rewrite | None:
    found = match(SPELLED_OUT, node.outputs[0]) if node.outputs[0].fact.dtype in COMMON_REALS else None
    if not (found and 0 < found[slope] < 1):
        return None
    build = Builder(graph, node.outputs[0], matched_nodes(found))
    return build.finish(build.node("LeakyRelu", found[x].name, alpha=found[slope]))


PASS = Pass(
    "leaky-relu",
    "Write the maximum of a tensor and a share of it as LeakyRelu",
    "LeakyRelu written as one node",
    rewriters={"Max": leaky_relu},
    beyond_blocks=True,
)
