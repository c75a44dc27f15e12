"""A row of Reshapes, Flattens, Squeezes, Unsqueezes and Transposes is one Transpose and one Reshape at most."""

from dbb_onnx.algebra import Shape
from dbb_onnx.algebra.size import product
from dbb_onnx.graph import RESHAPES, VIEWS, Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.axes import permutation, works_on_rows
from dbb_onnx.graph.reshapes import constant_target
from dbb_onnx.passes.base import Pass

LONGEST_ROW = 8


def join(node: Node, graph: Graph) -> Rewrite | None:
    row = [node]
    while (maker := row[0].inputs[0].producer) and maker.op in VIEWS and len(row) < LONGEST_ROW:
        # Transposes that cancel go even if the first stays for another reader.
        if not (maker.outputs[0].only_reader or maker.op == "Transpose" == node.op):
            break
        row.insert(0, maker)
    while row[1:] or (row and node.op == "Reshape" and not node.inputs[1].fact.constant):
        build = Builder(graph, node.outputs[0], row)
        if name := _as_one(row, build):
            return build.finish(name)
        row = row[1:]
    return _unwrapped(node, graph) if node.op == "Reshape" else None


def _unwrapped(back: Node, graph: Graph) -> Rewrite | None:
    """A Softmax of rows needs no Reshapes round it, such as those that onnx's converter adds."""
    softmax = back.inputs[0].producer if back.inputs[0].only_reader else None
    there = softmax.inputs[0].producer if softmax and softmax.op in ("Softmax", "LogSoftmax", "Hardmax") else None
    if not (softmax and there and there.op in RESHAPES and works_on_rows(softmax) and back.inputs[1].fact.is_small):
        return None
    data, target = there.inputs[0], tuple(back.inputs[1].fact.symbolic_value().tolist())
    if not data.fact.shape or data.fact.shape not in (target, back.outputs[0].fact.shape):
        return None
    build = Builder(graph, back.outputs[0], [there, softmax, back])
    is_same = data.fact.dims[-1] == there.outputs[0].fact.dims[-1]
    return build.finish(build.node(softmax.op, data.name, axis=len(data.fact.dims) - 1)) if is_same else None


def _as_one(row: list[Node], build: Builder) -> str | None:
    data, last = row[0].inputs[0], row[-1]
    if all(node.op == "Transpose" and "perm" in node.attributes for node in row):  # which holds at any rank and size
        perm = list(range(len(last.attributes["perm"])))
        for node in row:
            perm = [perm[axis] for axis in node.attributes["perm"]]
        return build.node("Transpose", data.name, perm=perm) if perm != sorted(perm) else data.name
    if all(node.op in RESHAPES for node in row) and last.op == "Reshape" and _is_absolute(last):
        return build.again(last, {last.inputs[0].name: data.name})
    if any(tensor.fact.shape is None for tensor in (data, *(node.outputs[0] for node in row))):
        return None
    dims, wanted, order = data.fact.dims, last.outputs[0].fact.dims, _order_of_axes(row)
    if order is None:
        return None
    if order != sorted(order):
        ones = iter(axis for axis, dim in enumerate(dims) if dim == 1)
        if len(dims) == len(wanted) and [dims[axis] for axis in order] == [dim for dim in wanted if dim != 1]:
            others = iter(order)
            return build.node("Transpose", data.name, perm=[next(ones if dim == 1 else others) for dim in wanted])
        if len(row) < 3:
            return None
        data = build[build.node("Transpose", data.name, perm=[*ones, *order])]
    return _reshaped(data, wanted, build)


def _is_absolute(reshape: Node) -> bool:
    """Whether its target copies no size from its input."""
    target = reshape.inputs[1].fact
    return bool(reshape.attributes.get("allowzero") or (target.constant and target.value().all()))


def _order_of_axes(row: list[Node]) -> list[int] | None:
    """In which order the row leaves its input's axes in memory, those of size one aside. None if it cuts one up."""
    dims = row[0].inputs[0].fact.dims
    order = [axis for axis, dim in enumerate(dims) if dim != 1]
    for node in (node for node in row if node.op == "Transpose"):
        before, perm = node.inputs[0].fact.dims, permutation(node)
        moved = [axis for axis in perm if before[axis] != 1]
        if moved == sorted(moved):
            continue
        groups: list[list[int]] = []
        for size in before:
            groups.append([])
            while order and product(dims[axis] for axis in groups[-1]) != size:
                groups[-1].append(order.pop(0))
            if product(dims[axis] for axis in groups[-1]) != size:
                return None
        if order:  # a symbolic size was squeezed away
            return None
        order = [axis for source in perm for axis in groups[source]]
    return order


def _reshaped(data: Tensor, wanted: Shape, build: Builder) -> str | None:
    dims = data.fact.dims
    if dims == wanted:
        return data.name
    for op, few, many in (("Unsqueeze", dims, wanted), ("Squeeze", wanted, dims)):
        if axes := _added_ones(few, many):
            return build.with_axes(op, data.name, axes)
    target = None if 0 in wanted else constant_target(dims, wanted)
    return None if target is None else build.node("Reshape", data.name, build.indices("shape", target))


def _added_ones(few: Shape, many: Shape) -> list[int] | None:
    left, axes = list(few), []
    for axis, dim in enumerate(many):
        if left[:1] == [dim]:
            left.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if left else axes


PASS = Pass(
    "join-views",
    "Join Reshapes, Squeezes and Transposes that follow one another",
    "Reshapes and Transposes joined",
    rewriters=dict.fromkeys(VIEWS, join),
    tidies=True,
    beyond_blocks=True,
)
