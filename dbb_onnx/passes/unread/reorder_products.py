"""`(A B) C = A (B C)`, in whichever order is cheaper at every size.

With heads: `q (x Wk)^T = (q Wk^T) x^T` and `p (x Wv) = (p x) Wv`. So a single query needs no keys or values formed.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Array, Dim, Shape, Size, cost, guess, is_static, volume
from dbb_onnx.algebra.size import least, product, substituted
from dbb_onnx.algebra.size_functions import broadcast_shapes
from dbb_onnx.graph import Builder, Graph, Node, Number, Pattern, Rewrite, Tensor, match
from dbb_onnx.graph.axes import permutation
from dbb_onnx.passes.base import Pass

WIDE = (TensorProto.FLOAT, TensorProto.DOUBLE)  # in float16, another order could overflow
ADDED_NODES = 8
_factor = Number()
SCALED = Pattern() * _factor


def reorder(node: Node, graph: Graph) -> Rewrite | None:
    if node.outputs[0].fact.dtype not in WIDE or any(len(tensor.fact.shape or ()) < 2 for tensor in node.inputs):
        return None
    return _without_projection(node, graph) or _regrouped(node, graph, 0) or _regrouped(node, graph, 1)


def _product(left: Shape, right: Shape) -> tuple[Shape, Dim]:
    """Its shape and its multiply-adds."""
    shape = (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    return shape, product(shape) * (left[-1] if isinstance(left[-1], int) else right[-2])


def _regrouped(outer: Node, graph: Graph, side: int) -> Rewrite | None:
    inner = outer.inputs[side].producer if outer.inputs[side].only_reader else None
    if not inner or inner.op != "MatMul" or any(len(tensor.fact.shape or ()) < 2 for tensor in inner.inputs):
        return None
    factors = [*outer.inputs[:side], *inner.inputs, *outer.inputs[side + 1 :]]
    if not (
        factors[1].is_data or (factors[0].is_data and factors[2].is_data)
    ):  # two weights in a row are the algebra's
        return None
    a, b, c = (tensor.fact.dims for tensor in factors)
    (ab, first), (bc, second) = _product(a, b), _product(b, c)
    works = [first + _product(ab, c)[1], second + _product(a, bc)[1]]
    if 2 * guess(works[1 - side]) > guess(works[side]) or not _is_never_negative(works[side] - works[1 - side]):
        return None
    build, (x, y, z) = Builder(graph, outer.outputs[0], [inner, outer]), (tensor.name for tensor in factors)
    if side:
        return build.finish(build.node("MatMul", build.node("MatMul", x, y), z))
    return build.finish(build.node("MatMul", x, build.node("MatMul", y, z)))


def _is_never_negative(work: Dim) -> bool:
    """For sizes from one up."""
    return (
        least(substituted(work, {each: each.size + 1 for each in work.symbols}) if isinstance(work, Size) else work)
        >= 0
    )


class _Projection(NamedTuple):
    """`(x W + bias) * scale`, split into heads and laid out for a product."""

    nodes: list[Node]
    weight: Array  # by input, head and output of the head
    bias: Array | None  # by head and output of the head
    split: Node | None
    is_turned: bool  # its positions come last, as those of keys do


def _projection(tensor: Tensor) -> _Projection | None:
    nodes, order, scale = list[Node](), list(range(len(tensor.fact.dims))), 1.0
    while (node := tensor.producer) and tensor.only_reader and (node.op == "Transpose" or match(SCALED, tensor)):
        found = match(SCALED, tensor)
        scale *= found[_factor] if found else 1
        order = order if found else [permutation(node)[axis] for axis in order]
        nodes, tensor = [node, *nodes], next(each for each in node.inputs if each.is_data)
    heads, steps = tensor.fact.dims[2:], dict[str, Node]()
    for op in ("Reshape", "Add", "MatMul"):
        if (node := tensor.producer) and node.op == op and tensor.only_reader and any(t.is_data for t in node.inputs):
            steps[op], nodes = node, [node, *nodes]
            tensor = next(each for each in node.inputs if each.is_data)
    layer, split = steps.get("MatMul"), steps.get("Reshape")
    if not layer or not _is_own_weight(weight := layer.inputs[1]) or len(tensor.fact.shape or ()) != 3:
        return None
    if not is_static(heads) or len(heads) != 1 + bool(split) or weight.fact.dims[1:] != (volume(heads),):
        return None
    if order not in ([[0, 2, 3, 1], [0, 2, 1, 3]] if split else [[0, 2, 1], [0, 1, 2]]):
        return None
    biases = [each for each in steps["Add"].inputs if each is not layer.outputs[0]] if "Add" in steps else []
    if any(not each.fact.constant or each.fact.shape != weight.fact.dims[1:] for each in biases):
        return None
    layout = (-1, guess(heads[-1]))
    bias = biases[0].value().reshape(layout) * np.float64(scale) if biases else None
    values = weight.value().reshape(len(weight.value()), *layout) * np.float64(scale)
    return _Projection(nodes, values, bias, split, order[-1] == 1)


def _is_own_weight(tensor: Tensor) -> bool:
    return bool(tensor.fact.constant and tensor.stored is not None and tensor.only_reader)


def _without_projection(node: Node, graph: Graph) -> Rewrite | None:
    query, table = node.inputs
    if query.fact.dims[-2] != 1 or not query.is_data or len(query.fact.dims) != len(table.fact.dims):
        return None
    if not table.is_data or not (found := _projection(table)):
        return None
    (inputs, heads, width), rows = found.weight.shape, found.nodes[0].inputs[0]
    positions = volume(rows.fact.dims[:2])
    saved = inputs * heads * (width * (positions - guess(rows.fact.dims[0])) - positions)
    if (found.split and query.fact.dims[1] != heads) or width < 4 or saved < ADDED_NODES * cost.NODE:
        return None
    build = Builder(graph, node.outputs[0], [*found.nodes, node])
    return build.finish(_written(found, query, build))


def _written(found: _Projection, query: Tensor, build: Builder) -> str:
    """The heads take the place of the query's one row. For each head, the whole batch meets its weight at once."""

    def by_weight(name: str, weight: Array) -> str:
        by_head = build.node("MatMul", build.node("Transpose", name, perm=[1, 0, 2]), build.weight("weight", weight))
        return build.node("Transpose", by_head, perm=[1, 0, 2])

    rows, heads = found.nodes[0].inputs[0].name, query.name
    if split := found.split:
        heads = build.with_axes("Squeeze", heads, [2])
        if split.outputs[0].fact.dims[:2] != split.inputs[0].fact.dims[:2]:
            leading = build.node("Gather", split.inputs[1].name, build.indices("entries", [0, 1]))
            target = build.node("Concat", leading, build.indices("size", [len(found.weight)]), axis=0)
            rows = build.node("Reshape", rows, target, **split.attributes)
    if found.is_turned:
        mixed = by_weight(heads, found.weight.transpose(1, 2, 0))
        result = build.node("MatMul", mixed, build.node("Transpose", rows, perm=[0, 2, 1]))
    else:
        result = by_weight(build.node("MatMul", heads, rows), found.weight.transpose(1, 0, 2))
    if found.bias is not None:
        bias = build.weight("bias", found.bias)
        if found.is_turned:
            shift = build.with_axes("ReduceSum", build.node("Mul", heads, bias), [2])
        else:
            shift = build.node("Mul", build.with_axes("ReduceSum", heads, [2]), bias)
        result = build.node("Add", result, shift)
    return build.with_axes("Unsqueeze", result, [2]) if found.split else result


PASS = Pass(
    "reorder-products",
    "Multiply a chain of matrices in the cheaper order, so that a single query needs no keys or values",
    "products reordered",
    rewriters={"MatMul": reorder},
    beyond_blocks=True,
)
