"""The nodes of the patterns that the target replaces by one kernel, such as GELU and LayerNorm.

Folding one of their constants into a Conv would save a node and hide the pattern, which is slower.
"""

from dbb_onnx.graph import Graph, Node, match, matched_nodes

LONGEST_TAIL = 5  # nodes of a pattern after its heart


def fused_nodes(graph: Graph) -> set[Node]:
    fusions, fused = graph.context.target.fusions, set[Node]()
    nodes = [node for node in graph.nodes if node.op in fusions.hearts]
    for _ in range(LONGEST_TAIL):
        readers = dict.fromkeys(reader for node in nodes for reader in node.outputs[0].readers)
        nodes = [node for node in readers if node.op in ("Add", "Mul", "Div", "Reciprocal", "Cast")]
        for node in nodes:
            fused.update(matched_nodes(match(fusions.whole, node.outputs[0]) or {}))
    return fused
