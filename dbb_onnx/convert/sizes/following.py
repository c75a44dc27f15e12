"""Free sizes that an exporter has baked into a graph's constants.

The inputs get symbolic sizes whose guesses are the old ones. So each tensor's shape tells both where a freed size has
gone, and what its constants were written for.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from onnx import ModelProto

from dbb_onnx.algebra import END, Dim, Size, guess
from dbb_onnx.algebra.size import Symbol, product
from dbb_onnx.convert.sizes.fixing import UNNAMED, Wishes, misfit, with_sizes
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor, concrete
from dbb_onnx.graph.axes import slice_bounds
from dbb_onnx.graph.facts import input_fact
from dbb_onnx.graph.flat import flattened
from dbb_onnx.graph.hints import channels_by_weight
from dbb_onnx.graph.operators import BROADCASTING

BY_POSITION = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


class _Part(NamedTuple):
    """A freed size that an axis of `holder` has by itself, as a part of some longer axis or of a whole tensor."""

    holder: Tensor
    axis: int
    before: int = 1  # how often it repeats there

    @property
    def size(self) -> Dim:
        return self.holder.fact.dims[self.axis]


def batch_axes(model: ModelProto, changed: Wishes) -> dict[str, int]:
    """Of the axes that change, those that hold the batch: a first one, and any other that changes just as it does."""
    dims = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}

    def is_batch(name: str) -> bool:
        is_time_first = len(dims[name]) == 3 and dims[name][0] > 1 == dims[name][1]
        return len(dims[name]) > 1 and not is_time_first

    steps = {(dims[name][0], wish) for (name, axis), wish in changed.items() if axis == 0 and is_batch(name)}
    alike = (place for place, wish in changed.items() if place[1] < 2 and (dims[place[0]][place[1]], wish) in steps)
    return dict(sorted(alike, reverse=True))


def freed(model: ModelProto, storage: Storage, changed: Wishes) -> ModelProto:
    """With these axes open. Raises `InputError` that names a node which stands in the way of their new sizes."""
    old = Graph.of(model, storage)
    shapes = {name: list(map(guess, old.tensors[name].fact.dims)) for name, _ in changed}
    graph = Graph.of(flattened(with_sizes(model, dict.fromkeys(changed, UNNAMED)), storage), storage, shapes)
    for value in (value for value in graph.proto.input if value.name in shapes):  # a reader may have hinted at one
        graph.tensors[value.name].fact = input_fact(value.type, shapes[value.name])
    follower = _Follower(graph, changed, batch_axes(model, changed))
    for node in list(graph.nodes):
        follower.visit(node)
    result = graph.to_model()
    del result.graph.value_info[:]
    for value in result.graph.output:
        dims, shape = value.type.tensor_type.shape.dim, graph.tensors[value.name].fact.shape or ()
        for axis, dim in enumerate(dims):
            if len(shape) != len(dims) or isinstance(shape[axis], Size):
                dim.ClearField("dim_value")
    return result


class _Follower:
    def __init__(self, graph: Graph, changed: Wishes, batch_axes: Mapping[str, int]) -> None:
        self.graph = graph
        self.wanted: dict[Symbol, int] = {}  # for one that is to stay open, some other size
        self.batches: set[Symbol] = set()
        for (name, axis), wish in changed.items():
            (symbol,) = concrete.free_symbols(graph.tensors[name].fact.dims[axis])
            self.wanted[symbol] = wish if isinstance(wish, int) else 2 * symbol.guess
            self.batches |= {symbol} if batch_axes.get(name) == axis else set()
        self.joined: dict[Dim, list[_Part]] = {}  # the sizes that a Reshape has made of others
        self.maps: dict[tuple[int, ...], Tensor] = {}  # a tensor for each height and width that is seen
        for name, _ in changed:
            self._note(graph.tensors[name])

    def visit(self, node: Node) -> None:
        self.graph.infer(node)
        results, last = list(node.outputs), node
        if node.operands and all(t.fact.shape is not None for t in (*node.operands, *results[:1]) if t.name):
            if rewrite := self._adapted(node, Builder(self.graph, results[0], [node])):
                self.graph.apply([rewrite])
                last = rewrite.nodes[-1]
                self.graph.infer(last)
            self._check(last)
        for tensor in results:
            self._note(tensor)

    def _note(self, tensor: Tensor) -> None:
        if any(map(self._is_freed, lengths := (tensor.fact.shape or ())[2:])):
            self.maps.setdefault(tuple(map(guess, lengths)), tensor)

    def _is_freed(self, dim: Dim) -> bool:
        return not self.wanted.keys().isdisjoint(concrete.free_symbols(dim))

    def _is_batch(self, dim: Dim) -> bool:
        return not self.batches.isdisjoint(concrete.free_symbols(dim))

    def _adapted(self, node: Node, build: Builder) -> Rewrite | None:
        if node.op == "Reshape":
            return self._with_target(node, 1, self._reshaped(node), build)
        if node.op == "Expand" and node.inputs[1].fact.shape == (len(node.outputs[0].fact.dims),):
            return self._with_target(node, 1, self._stretched(node, node.inputs[1]), build)
        if node.op == "Resize" and (sizes := node.operand(3)):
            return self._with_target(node, 3, self._stretched(node, sizes), build)
        if node.op == "Slice" and node.is_plain:
            return self._to_the_end(node, build)
        return self._for_every_row(node, build) if node.op in (*BROADCASTING, "Concat") else None

    def _with_target(self, node: Node, index: int, parts: Mapping[int, list[_Part]], build: Builder) -> Rewrite | None:
        """Each entry of a target grows as its parts do, unless it follows the data already."""
        target = node.inputs[index]
        entries = target.fact.symbolic_value().tolist() if target.fact.is_small else []
        baked = {at: own for at, own in parts.items() if own and entries and guess(entries[at]) > 0}
        if not (baked := {at: own for at, own in baked.items() if not self._is_freed(entries[at])}):
            return None
        names = []
        for at, entry in enumerate(entries):
            name, own = build.node("Gather", target.name, build.indices("entry", [at])), baked.get(at, [])
            old = prod(guess(part.size) for part in own)
            if own and isinstance(entry, int):
                name, old = build.indices("factor", [entry // gcd(entry, old)]), old // gcd(entry, old)
            for holder, axis, _ in own:
                name = build.node("Mul", name, build.sizes([(holder.name, axis)]))
            names.append(build.node("Div", name, build.indices("old_size", [old])) if old > 1 else name)
        return build.with_operands(node, {index: build.node("Concat", *names, axis=0)})

    def _reshaped(self, node: Node) -> dict[int, list[_Part]]:
        """Each part goes to the axis of the result that holds its place in memory."""
        data, new = node.inputs[0], list(map(guess, node.outputs[0].fact.dims))
        old_starts, starts = ([1, *accumulate(each, mul)] for each in (map(guess, data.fact.dims), new))
        parts = defaultdict[int, list[_Part]](list)
        for axis in (axis for axis, dim in enumerate(data.fact.dims) if self._is_freed(dim)):
            for part in self.joined.get(data.fact.dims[axis]) or [_Part(data, axis)]:
                start, size = old_starts[axis] * part.before, guess(part.size)
                holding = [at for at in range(len(new)) if starts[at] <= start and start * size <= starts[at + 1]]
                alone = [at for at in holding if new[at] == size and not parts[at]]
                split = [at for at in range(len(new)) if starts[at] <= start < starts[at + 1]]  # into windows, say
                # A size of one between two axes joins the later, unless that is the last, which holds features.
                if not (choices := alone or [at for at in holding[::-1] if at < len(new) - 1] or holding or split):
                    raise misfit(node.kind, node.label, "its result has no axis for that size")
                parts[choices[0]].append(part._replace(before=max(1, start // starts[choices[0]])))
        for at, own in parts.items():
            times, left = divmod(new[at], prod(guess(part.size) for part in own))
            if own and not left and (len(own) > 1 or times > 1):
                self.joined[product(part.size for part in own) * times] = own
        return parts

    def _stretched(self, node: Node, target: Tensor) -> dict[int, list[_Part]]:
        """An Expand or a Resize aims at a map that was seen before, or else at a multiple of its input."""
        data, new = node.inputs[0], list(map(guess, node.outputs[0].fact.dims))
        axes = [axis % len(new) for axis in node.attributes.get("axes", range(len(new)))]
        shift, holder, parts = len(new) - len(data.fact.dims), self.maps.get(tuple(new[2:])), {}
        for at, axis in enumerate(axes):
            dim = data.fact.dims[axis - shift] if axis >= shift else 1
            if holder and axis > 1 and self._is_freed(holder.fact.dims[axis]) and data.is_data:
                parts[at] = [_Part(holder, axis)]
            elif (
                self._is_freed(dim) and new[axis] % guess(dim) == 0 and (node.op == "Resize" or new[axis] == guess(dim))
            ):
                parts[at] = [_Part(data, axis - shift)]
        return parts

    def _to_the_end(self, node: Node, build: Builder) -> Rewrite | None:
        dims, bounds = node.inputs[0].fact.dims, slice_bounds(node)
        ends = {
            axis: (start, 2**63 - 1, step)
            for axis, (start, end, step) in bounds.items()
            if self._is_freed(dims[axis]) and step > 0 and guess(dims[axis]) <= end < END
        }
        return build.finish(build.slice(node.inputs[0].name, bounds | ends)) if ends else None

    def _for_every_row(self, node: Node, build: Builder) -> Rewrite | None:
        """An operand without the batch, such as a class token, serves every row if its own rows are equal."""
        rank = len(node.outputs[0].fact.dims)
        joined = node.attributes["axis"] % rank - rank if node.op == "Concat" else None
        axes = ((t, axis) for t in node.operands for axis in range(-len(t.fact.dims), 0) if axis != joined)
        holder, axis = next((pair for pair in axes if self._is_batch(pair[0].fact.dims[pair[1]])), (None, 0))
        operands: dict[int, str] = {}
        for at, tensor in enumerate(node.operands if holder else ()):
            rows, name = tensor.fact.dims[axis] if len(tensor.fact.dims) >= -axis else 1, tensor.name
            if rows != 1 and tensor.fact.constant and (tensor.value() == (row := tensor.value().take([0], axis))).all():
                rows, name = 1, build.constant("row", row)
            if holder and rows == 1 and node.op == "Concat":
                name = build.node("Expand", name, build.sizes([(holder.name, axis), *[1] * (-axis - 1)]))
            operands |= {at: name} if name != tensor.name else {}
        return build.with_operands(node, operands) if operands else None

    def _check(self, node: Node) -> None:
        for size, fixed in [*concrete.demands(node), *self._other_demands(node)]:
            is_baked = isinstance(fixed, int) and self._is_freed(size) and guess(size) == fixed
            if is_baked and (now := concrete.evaluate(size, self.wanted)) != fixed:
                raise misfit(node.kind, node.label, f"it needs a size of {fixed}, where there would be {now}")

    def _other_demands(self, node: Node) -> Sequence[concrete.Demand]:
        """What a weight, a list of parts or a table of positions was made for."""
        dims = node.inputs[0].fact.dims
        if channels := channels_by_weight(node):
            return [(dims[channels[0]], channels[1])]
        if node.op == "Split" and (node.operand(1) or "split" in node.attributes):
            is_baked = "split" in node.attributes or node.inputs[1].fact.constant
            dims = (dims[node.attributes.get("axis", 0)],) if is_baked else ()
        elif node.op in BY_POSITION and node.inputs[1].fact.constant and node.inputs[1].fact.elements > 1:
            dims = (dims[node.attributes.get("axis", 0)],) if node.op == "Gather" else dims
        else:
            return []
        return [(dim, guess(dim)) for dim in dims]
