"""`f(x A) B = f(x A[:, used]) B[used]`, where B's other rows are zero: a channel without weight need not be made."""

from math import gcd
from typing import NamedTuple, TypeAlias

import numpy as np

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.operators import POINTWISE
from dbb_onnx.graph.ordering import producers_first
from dbb_onnx.graph.twins import first_bytes
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.blocks.across_transposes import permutation

LAYERS = ("Conv", "Gemm", "MatMul")
VECTOR = 16  # channels; a layer that stopped filling whole ones could get slower
PEEK = 1 << 14  # bytes of a weight, which hold a zero if many of its channels do
Axes: TypeAlias = dict[Tensor, int]  # where each tensor has the channels, counted from the end


class _Layer(NamedTuple):
    """Axes, counted from the end."""

    channels: int  # of its input and its result
    reads: int  # of its weight
    writes: int


def drop_unweighted(last: Node, graph: Graph) -> Rewrite | None:
    data, weight = last.inputs[:2]
    if not data.only_reader or not (layer := _dense(last)):
        return None
    if not (nodes := _makers(last, {data: layer.channels, weight: layer.reads})):
        return None
    if not _starts_with_a_zero(weight, graph) or (kept := _kept(weight.value(), layer.reads)) is None:
        return None
    build, made = Builder(graph, last.outputs[0], [*nodes]), dict[str, str]()
    for node, operands in nodes.items():
        names = {
            each.name: made.get(each.name) or build.constant("weight", each.value().take(kept, axis))
            for each, axis in operands.items()
        }
        made[node.outputs[0].name] = build.again(node, names)
    return build.finish(channel_axis=None)


def _dense(node: Node) -> _Layer | None:
    weight, attributes = node.inputs[1].fact, node.attributes
    constants = {each for each in node.operands[1:] if each.fact.constant or not each.name} - {node.inputs[0]}
    is_stored = len(constants) == node.arity - 1  # each for one role
    if not is_stored or weight.dtype not in REALS or attributes.get("group", 1) > 1 or attributes.get("transA"):
        return None
    rank = len(weight.dims)
    if node.op == "Conv":
        return _Layer(1 - rank, 1 - rank, -rank)
    return None if rank != 2 else _Layer(-1, -1, -2) if attributes.get("transB") else _Layer(-1, -2, -1)


def _makers(last: Node, its_operands: Axes) -> dict[Node, Axes] | None:
    """From the layers that make the channels to `last`, each node with its operands that have them."""
    axes, nodes, pending = dict[Tensor, int](), {last: its_operands}, list(its_operands.items())
    while pending:
        tensor, axis = pending.pop()
        if axes.get(tensor, axis) != axis or tensor.protected:
            return None
        if tensor in axes:
            continue
        axes[tensor], node = axis, tensor.producer
        if tensor.fact.constant:  # a part of one that is computed, or lies in an outer graph, would be stored beside it
            if tensor.stored is None:
                return None
        elif node and not node.obstacle and not node.in_call and (operands := _with_channels(node, axis)):
            nodes[node] = operands
            pending += operands.items()
        else:
            return None
    # Any other use of a tensor or a weight needs all its channels.
    if not all(each in nodes.get(by, ()) for each in axes for by in each.readers):
        return None
    return {node: nodes[node] for node in producers_first(nodes)}


def _with_channels(node: Node, axis: int) -> Axes:
    """The operands that have a part for each channel of a node's result, if no channel needs another's part."""
    operands = [tensor for tensor in node.operands if tensor.name]
    if not operands or any(tensor.fact.shape is None for tensor in (*operands, *node.outputs)):
        return {}
    data, result = operands[0], node.outputs[0].fact.dims
    if node.op in POINTWISE:
        return _not_broadcast(operands, axis)
    if node.op in LAYERS and (layer := _dense(node)) and layer.channels == axis:
        return {operands[1]: layer.writes} | _not_broadcast(operands[2:], -1)
    if node.op == "Transpose" and len(result) >= -axis:
        return {data: permutation(node)[axis] - len(result)}
    if node.op in ("Squeeze", "Unsqueeze"):
        old, new = ([at - len(dims) for at, dim in enumerate(dims) if dim != 1] for dims in (data.fact.dims, result))
        return {data: old[new.index(axis)]} if len(old) == len(new) and axis in new else {}
    return {}


def _not_broadcast(tensors: list[Tensor], axis: int) -> Axes:
    return {
        tensor: axis for tensor in tensors if len(tensor.fact.dims) >= -axis and tensor.fact.dims[axis] not in (0, 1)
    }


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
    rewriters=dict.fromkeys(LAYERS, drop_unweighted),
    beyond_blocks=True,
)
