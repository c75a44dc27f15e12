"""The nodes of the patterns that the target replaces by one kernel, such as GELU and LayerNorm.

Folding one of their constants into a Conv would save a node and hide the pattern, which is slower.
"""

from dbb_onnx.graph import Graph, Node, match, matched_nodes

LONGEST_TAIL = 5  # nodes of a pattern after the one from which it is sought


def fused_nodes(graph: Graph) -> set[Node]:
    fused = set[Node]()
    for heart, pattern in graph.context.target.fusions.whole.items():
        nodes = [node for node in graph.nodes if node.op == heart]
        for _ in range(LONGEST_TAIL):
            readers = dict.fromkeys(reader for node in nodes for reader in node.outputs[0].readers)
            nodes = [node for node in readers if node.op in ("Add", "Mul", "Div", "Reciprocal", "Cast")]
            for node in nodes:
                fused.update(matched_nodes(match(pattern, node.outputs[0]) or {}))
    return fused
