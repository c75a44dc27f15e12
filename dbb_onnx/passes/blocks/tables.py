"""Looking rows up commutes with whatever is linear in each row: `E[i] + A[i] @ B = (E + A @ B)[i]`."""

import numpy as np

from dbb_onnx.algebra import Array, kernel
from dbb_onnx.graph import REALS, Builder, Graph, Node, Rewrite, Tensor, Way, walk
from dbb_onnx.graph.axes import works_on_rows
from dbb_onnx.passes.base import Pass

ARITHMETIC = {"MatMul": np.matmul, "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def add_tables(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    if result.fact.dtype not in REALS or not all(tensor.is_data and tensor.only_reader for tensor in node.inputs):
        return None
    if not graph.memo(_has_twin_lookups):
        return None
    patch = walk(result, Way.UP, lambda each: each.op in ARITHMETIC and works_on_rows(each))
    lookups = [maker for tensor in patch.entries if (maker := tensor.producer) and _is_lookup(maker)]
    if len(lookups) < len(patch.entries) or patch.exits != [result]:
        return None
    if len({(each.inputs[1], each.inputs[0].fact.dims[0]) for each in lookups}) != 1:
        return None
    tables: dict[Tensor, Array] = {each.outputs[0]: kernel.widened(each.inputs[0].value()) for each in lookups}
    for step in patch.nodes:
        operands = [tables[each] if each.is_data else kernel.widened(each.value()) for each in step.inputs]
        tables[step.outputs[0]] = ARITHMETIC[step.op](*operands)
    build = Builder(graph, result, [*lookups, *patch.nodes])
    return build.finish(build.node("Gather", build.weight("table", tables[result]), lookups[0].inputs[1].name))


def _is_lookup(node: Node | None) -> bool:
    table = node.inputs[0].fact if node and node.op == "Gather" and node.attributes.get("axis", 0) == 0 else None
    return bool(table and table.constant and len(table.dims) == 2)


def _has_twin_lookups(graph: Graph) -> bool:
    indices = [node.inputs[1] for node in graph.nodes if _is_lookup(node)]
    return len(set(indices)) < len(indices)


PASS = Pass(
    "tables",
    "Add embeddings that are looked up by the same indices, as LoRA's are",
    "embeddings added",
    rewriters=dict.fromkeys(("Add", "Sub"), add_tables),
)
