"""Remove nodes and weights that no output depends on. A custom operator may have side effects, so it stays."""

from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass


def remove_dead(graph: Graph) -> int:
    return graph.prune(
        [
            tensor
            for tensor in graph.tensors.values()
            if not tensor.is_needed and not ((node := tensor.producer) and (node.is_custom or node.in_call))
        ]
    )


PASS = Pass("remove-dead", "Remove nodes and weights that nothing reads", tidy=remove_dead)
