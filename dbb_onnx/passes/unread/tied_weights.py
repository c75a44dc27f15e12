"""A weight that is an embedding table transposed becomes a Transpose of it, which runtimes fold on loading."""

import numpy as np

from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.facts import SMALL
from dbb_onnx.graph.flat import all_nodes
from dbb_onnx.graph.twins import first_bytes
from dbb_onnx.passes.base import INITIALIZER, Pass

MOST_BYTES = 1 << 30  # onnxruntime folds no larger constant, and would transpose it in every run
BAND = 64  # rows that are compared at a time, which keeps the other table's columns in the cache


def _tables(graph: Graph) -> list[Tensor]:
    names = dict.fromkeys(node.inputs[0].name for node in all_nodes(graph) if node.op == "Gather")
    return [table for name in names if (table := graph.tensors.get(name)) and _is_matrix(table, graph)]


def _is_matrix(tensor: Tensor, graph: Graph) -> bool:
    is_stored = tensor.stored is not None and tensor.fact.constant is not None and len(tensor.fact.dims) == 2
    return is_stored and tensor.fact.elements > SMALL and tensor.name not in graph.inner_names


def tie(node: Node, graph: Graph) -> Rewrite | None:
    (weight,) = node.outputs
    if weight.protected or graph.context.model.ir_version <= 3 or not _is_matrix(weight, graph):
        return None
    tables = graph.memo(_tables) if weight.fact.bytes <= MOST_BYTES else []
    for table in tables if weight not in tables else ():
        if (table.fact.dtype, table.fact.dims[::-1]) == (weight.fact.dtype, weight.fact.dims) and _are_tied(
            table, weight, graph
        ):
            build = Builder(graph, weight, [node])
            return build.finish(build.node("Transpose", table.name, perm=[1, 0]))
    return None


def _are_tied(table: Tensor, weight: Tensor, graph: Graph) -> bool:
    size = table.fact.numpy_type.itemsize
    if len({first_bytes(each, graph.context.storage, size) for each in (table, weight)}) > 1:
        return False
    rows, columns = (each.value().view(f"u{size}") for each in (table, weight))
    return all(np.array_equal(rows[at : at + BAND], columns[:, at : at + BAND].T) for at in range(0, len(rows), BAND))


PASS = Pass(
    "tied-weights",
    "Store a tied embedding once, where the export holds its transpose too",
    "tied weights stored once",
    rewriters={INITIALIZER: tie},
    tidies=True,
    beyond_blocks=True,
)
