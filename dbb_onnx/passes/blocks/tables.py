"""Looking rows up commutes with whatever is linear in each row: `E[i] + A[i] @ B = (E + A @ B)[i]`."""

from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import kernel
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import guess
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.numpy_ops import NUMPY_OPS
from dbb_onnx.passes.base import Pass


class Lookup(NamedTuple):
    indices: Tensor
    rows: int
    table: Lazy[Array]
    nodes: list[Node]


def _lookups(graph: Graph) -> dict[Tensor, Lookup]:
    """Filled as the sweep goes, which meets producers first."""
    return {}


def _lookup(node: Node, known: dict[Tensor, Lookup]) -> Lookup | None:
    left, right = node.operands
    if node.op == "Gather" and node.attributes.get("axis", 0) == 0 and left.fact.constant and len(left.fact.dims) == 2:
        return Lookup(right, guess(left.fact.dims[0]), Lazy(kernel.widened, left.fact.constant), [node])
    if node.op == "Gather" or (node.op == "MatMul" and not right.fact.constant):
        return None
    found = {each: known.get(each) if each.only_reader else None for each in node.operands if not each.fact.constant}
    parts = [part for part in found.values() if part]
    if not parts or len(parts) < len(found) or len({part[:2] for part in parts}) > 1:
        return None
    ranks = {len(each.fact.dims) for each in node.operands if each.fact.constant}
    if ranks - ({2} if node.op == "MatMul" else {0, 1}):  # it would mix rows
        return None
    operands = [
        part.table if (part := found.get(each)) else Lazy(kernel.widened, each.fact.constant) for each in node.operands
    ]
    table = Lazy(np.matmul if node.op == "MatMul" else NUMPY_OPS[node.op], *operands)
    return parts[0]._replace(table=table, nodes=[*(each for part in parts for each in part.nodes), node])


def add_tables(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    known = graph.memo(_lookups)
    if result.fact.dtype not in REALS or not (found := _lookup(node, known)):
        return None
    known[result] = found
    if node.op not in ("Add", "Sub") or not all(tensor.is_data for tensor in node.inputs):
        return None
    build = Builder(graph, result, found.nodes)
    build.node("Gather", build.weight("table", found.table.get()), found.indices.name)
    return build.finish(channel_axis=None)


PASS = Pass(
    "tables",
    "Add embeddings that are looked up by the same indices, as LoRA's are",
    rewriters=dict.fromkeys(("Gather", "MatMul", "Add", "Sub", "Mul", "Div"), add_tables),
)
