"""`f(x A) B = f(x A[:, used]) B[used]`, where B's other rows are zero: a channel without weight need not be made."""

from math import gcd

import numpy as np

from dbb_onnx.algebra import Array, guess
from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Tensor, Way, walk
from dbb_onnx.graph.axes import MIXED, roles
from dbb_onnx.graph.patches import Place
from dbb_onnx.graph.twins import first_bytes
from dbb_onnx.linear.filters import filter_op
from dbb_onnx.passes.base import Pass

LAYERS = ("Conv", "Gemm", "MatMul")
CROSSED = ELEMENTWISE | {"Transpose", "Squeeze", "Unsqueeze"}  # none of them states the number of channels
VECTOR = 16  # channels; a layer that stopped filling whole ones could get slower
PEEK = 1 << 14  # bytes of a weight, which hold a zero if many of its channels do


def drop_unweighted(last: Node, graph: Graph) -> Rewrite | None:
    data, weight = last.inputs[:2]
    if not (data.only_reader and weight.only_reader and weight.stored is not None and weight.fact.constant):
        return None
    if not (_starts_with_a_zero(weight, graph) and _is_dense(last)):
        return None
    channels, reads = (own.index(MIXED) for own in roles(last)[:2])
    place = Place(channels, guess(weight.fact.dims[reads]))
    patch = walk(data, Way.UP, lambda node: node.op in CROSSED or _is_dense(node), place)
    # A part of a constant that is computed, or lies in an outer graph, would be stored beside it.
    if patch.exits != [data] or any(tensor.stored is None or not tensor.fact.constant for tensor in patch.entries):
        return None
    if (kept := _kept(weight.value(), reads)) is None:
        return None
    build = Builder(graph, last.outputs[0], [*patch.nodes, last])
    axes = {tensor: own.axis for tensor in patch.entries if (own := patch.places[tensor])} | {weight: reads}
    parts = {tensor.name: build.constant("weight", tensor.value().take(kept, axis)) for tensor, axis in axes.items()}
    names: dict[Tensor, str] = {}
    for node, linked in (*patch.links.items(), (last, [data, weight])):
        operands = {tensor.name: names.get(tensor) or parts[tensor.name] for tensor in linked}
        names[node.outputs[0]] = build.again(node, operands)
    return build.finish()


def _is_dense(node: Node) -> bool:
    return node.op in LAYERS and node.attributes.get("group", 1) == 1 and filter_op(node) is not None


def _starts_with_a_zero(weight: Tensor, graph: Graph) -> bool:
    """Reading every weight of a large model would take longer than all else."""
    return not np.frombuffer(first_bytes(weight, graph.context.storage, PEEK), weight.fact.numpy_type).all()


def _kept(weight: Array, axis: int) -> Array | None:
    """The channels that have a weight, and others to fill the last vector, if an eighth or more are left over."""
    is_used = np.moveaxis(weight != 0, axis, -1).any(tuple(range(weight.ndim - 1)))
    step = gcd(len(is_used), VECTOR)
    count = -(-is_used.sum() // step) * step
    # A single channel would be broadcast or squeezed.
    return np.sort(np.argsort(~is_used, kind="stable")[:count]) if 1 < count <= 7 / 8 * len(is_used) else None


PASS = Pass(
    "zero-weights",
    "Do not compute channels to which the next layer gives no weight",
    "channels without weight dropped",
    rewriters=dict.fromkeys(LAYERS, drop_unweighted),
    beyond_blocks=True,
)
