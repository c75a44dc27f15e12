"""The patterns that runtimes replace by one kernel: GELU, HardSwish and LayerNorm.

Folding one of their constants into a Conv would save a node and hide the pattern, which is slower.
"""

from dbb_onnx.graph import Graph, Node
from dbb_onnx.graph.matching import Constant, Number, Op, Pattern, match, matched_nodes, product

x, y = Pattern(), Pattern()
GELU = product(x, (Op("Erf", x * Number() | y) | Op("Tanh", y)) + 1, 1 / 2)
HARD_SWISH = product(x, Op("Clip", x + 3, 0, 6), 1 / 6)
_deviation = Op("Sqrt", y)
_normal = x / _deviation | x * Op("Div", 1, _deviation)
_scaled = (_normal | Op("Cast", _normal)) * Constant()
LAYER_NORM = (_scaled | _normal) + Constant() | _scaled
FUSED = GELU | HARD_SWISH | LAYER_NORM

HEARTS = ("Erf", "Tanh", "Clip", "Sqrt")  # each pattern has one
LONGEST_TAIL = 5  # nodes after it


def fused_nodes(graph: Graph) -> set[Node]:
    fused: set[Node] = set()
    nodes = [node for node in graph.nodes if node.op in HEARTS]
    for _ in range(LONGEST_TAIL):
        readers = dict.fromkeys(reader for node in nodes for reader in node.outputs[0].readers)
        nodes = [node for node in readers if node.op in ("Add", "Mul", "Div", "Reciprocal", "Cast")]
        for node in nodes:
            fused.update(matched_nodes(match(FUSED, node.outputs[0]) or {}))
    return fused
