"""Looking rows up commutes with whatever is linear in each row: `E[i] + A[i] @ B = (E + A @ B)[i]`."""

from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import kernel
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import guess
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.numpy_ops import NUMPY_OPS
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass

DEEPEST = 6  # nodes between a lookup and the sum


class Lookup(NamedTuple):
    indices: Tensor
    rows: int
    table: Lazy[Array]
    nodes: list[Node]


def _lookup(tensor: Tensor, depth: int) -> Lookup | None:
    node = tensor.producer
    if not node or node.obstacle or depth > DEEPEST or (depth and not tensor.only_reader) or node.arity != 2:
        return None
    left, right = node.operands
    if node.op == "Gather" and node.attributes.get("axis", 0) == 0 and left.fact.constant and len(left.fact.dims) == 2:
        return Lookup(right, guess(left.fact.dims[0]), Lazy(kernel.widened, left.fact.constant), [node])
    if node.op not in ("MatMul", "Add", "Sub", "Mul", "Div") or (node.op == "MatMul" and not right.fact.constant):
        return None
    found = {each: _lookup(each, depth + 1) for each in node.operands if not each.fact.constant}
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
    is_sum = result.fact.dtype in REALS and all(tensor.is_data for tensor in node.inputs)
    if not (is_sum and (found := _lookup(result, 0))):
        return None
    build = Builder(graph, result, found.nodes)
    build.node("Gather", build.weight("table", found.table.get()), found.indices.name)
    return build.finish(channel_axis=None)


PASS = Pass(
    "tables",
    "Add embeddings that are looked up by the same indices, as LoRA's are",
    rewriters=dict.fromkeys(("Add", "Sub"), add_tables),
)
