"""Arithmetic on sizes whose result is known to be some tensors' own sizes, and numbers, is written as just that."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Dim, Size
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import ANY_NODE, Pass


class _Known(NamedTuple):
    """What exists so far in this sweep. Only that is sure not to depend on the node at hand."""

    holders: dict[Dim, tuple[Tensor, int]]  # for each size, an input or a tensor that a Shape reads, and the axis
    values: dict[tuple[Dim, ...], Tensor]  # lists of sizes that are computed already


def _known(graph: Graph) -> _Known:
    known = _Known({}, {})
    for value in graph.proto.input:
        _hold(known, graph.tensors.get(value.name))
    return known


def _hold(known: _Known, tensor: Tensor | None) -> None:
    for axis, dim in enumerate(tensor.fact.shape or () if tensor else ()):
        if tensor and isinstance(dim, Size):
            known.holders.setdefault(dim, (tensor, axis))


def respell(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    sizes = result.fact.sizes
    if sizes is None or sizes.ndim > 1 or (result.fact.dtype != TensorProto.INT64 and node.op != "Shape"):
        return None
    known = graph.memo(_known)
    if known.values.get(tuple(sizes.flat)) is result:  # it has just been written anew
        return None
    if node.op == "Shape":
        _hold(known, node.inputs[0])
    build, dims = Builder(graph, result, [node]), tuple(sizes.flat)
    is_last = result.protected or any(reader.outputs[0].fact.sizes is None for reader in result.readers)
    is_spelled = all(
        not isinstance(dim, Size) or _holder(known, dim, graph) or _value(known, (dim,), graph) for dim in dims
    )
    rewrite = None
    if is_last and is_spelled and (sizes.ndim or _holder(known, dims[0], graph)):
        name = _spell(dims, known, build) if sizes.ndim else _gather(dims, known, build, as_scalar=True)
        rewrite = build.finish(name)
    if sizes.ndim:
        known.values.setdefault(dims, result)
    return rewrite


def _holder(known: _Known, dim: Dim, graph: Graph) -> Tensor | None:
    tensor = known.holders[dim][0] if dim in known.holders else None
    return tensor if tensor and graph.tensors.get(tensor.name) is tensor else None


def _value(known: _Known, dims: tuple[Dim, ...], graph: Graph) -> str:
    tensor = known.values.get(dims)
    return tensor.name if tensor and graph.tensors.get(tensor.name) is tensor else ""


def _spell(dims: tuple[Dim, ...], known: _Known, build: Builder) -> str:
    def source(dim: Dim) -> object:
        return (_holder(known, dim, build.graph) or dim) if isinstance(dim, Size) else None

    parts = []
    for holder, group in groupby(dims, source):
        run = tuple(group)
        if holder is None:
            parts.append(build.indices("sizes", run))
        elif isinstance(holder, Tensor):
            parts.append(_value(known, run, build.graph) or _gather(run, known, build))
        else:
            parts += [_value(known, (dim,), build.graph) for dim in run]
    return parts[0] if len(parts) == 1 else build.node("Concat", *parts, axis=0)


def _gather(dims: tuple[Dim, ...], known: _Known, build: Builder, as_scalar: bool = False) -> str:
    """Sizes that one tensor has."""
    holder, axes = known.holders[dims[0]][0], [known.holders[dim][1] for dim in dims]
    is_range = axes == list(range(axes[0], axes[0] + len(axes)))
    if is_range and not as_scalar and build.opset >= 15:
        return build.node("Shape", holder.name, start=axes[0], end=axes[-1] + 1)
    whole = _value(known, holder.fact.dims, build.graph) or build.node("Shape", holder.name)
    if dims == holder.fact.dims and not as_scalar:
        return whole
    return build.node("Gather", whole, build.indices("axes", np.array(axes[0] if as_scalar else axes)))


PASS = Pass(
    "fold-sizes",
    "Take sizes straight from the tensors that have them",
    "size arithmetic shortened",
    rewriters={ANY_NODE: respell},
    tidies=True,
    beyond_blocks=True,
)
