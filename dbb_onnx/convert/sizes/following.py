"""Free sizes that an exporter has baked into a graph's constants.

The inputs get symbolic sizes whose guesses are the old ones. So each tensor's shape tells both where a freed size has
gone, and what its constants were written for.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, permutations
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from onnx import ModelProto

from dbb_onnx.algebra import END, Dim, Size, guess
from dbb_onnx.algebra.size import Symbol, product
from dbb_onnx.convert.sizes.fixing import UNNAMED, Wishes, misfit, with_sizes
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS, Builder, Graph, Node, Rewrite, Tensor, concrete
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


def batch_axes(model: ModelProto, changed: Wishes) -> list[dict[str, int]]:
    """Which changed axes may hold the batch, the likeliest first: a first axis, and any that changes just as it does.

    A first axis above one could also be a length, in an input of two or three axes.
    """
    dims = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    firsts = [(dims[name], wish) for (name, axis), wish in changed.items() if axis == 0 and len(dims[name]) > 1]
    likely = {(shape[0], wish) for shape, wish in firsts}
    certain = {(shape[0], wish) for shape, wish in firsts if shape[0] == 1 or len(shape) > 3}
    places = sorted(changed, reverse=True)
    return [
        {name: axis for name, axis in places if axis < 2 and (dims[name][axis], changed[name, axis]) in steps}
        for steps in ([likely, certain] if likely != certain else [likely])
    ]


def freed(model: ModelProto, storage: Storage, changed: Wishes, batch_axes: Mapping[str, int]) -> ModelProto:
    """With these axes open. Raises `InputError` that names a node which stands in the way of their new sizes."""
    old = Graph.of(model, storage)
    shapes = {name: list(map(guess, old.tensors[name].fact.dims)) for name, _ in changed}
    graph = Graph.of(flattened(with_sizes(model, dict.fromkeys(changed, UNNAMED)), storage), storage, shapes)
    for value in (value for value in graph.proto.input if value.name in shapes):  # a reader may have hinted at one
        graph.tensors[value.name].fact = input_fact(value.type, shapes[value.name])
    _Follower(graph, changed, batch_axes).follow(graph)
    result = graph.to_model()
    for each in protos.graphs_in(result.graph):
        del each.value_info[:]
        for value in (*each.input, *each.output) if each is not result.graph else ():
            for dim in value.type.tensor_type.shape.dim if value.type.tensor_type.elem_type in REALS else ():
                dim.Clear()
    for value in result.graph.output:
        dims, shape = value.type.tensor_type.shape.dim, graph.tensors[value.name].fact.shape or ()
        for axis, dim in enumerate(dims):
            if len(shape) != len(dims) or isinstance(shape[axis], Size):
                dim.ClearField("dim_value")
    return result


class _Follower:
    def __init__(self, graph: Graph, changed: Wishes, batch_axes: Mapping[str, int]) -> None:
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

    def follow(self, graph: Graph) -> bool:
        for node in list(graph.nodes):
            graph.infer(node)
            if node.has_bodies:
                graph.rewrite_bodies(partial(self._follow_within, node))
                graph.infer(node)
            else:
                self._visit(node, graph)
        return True

    def _follow_within(self, owner: Node, body: Graph) -> bool:
        return body.owner is owner and self.follow(body)

    def _visit(self, node: Node, graph: Graph) -> None:
        results, last = list(node.outputs), node
        if node.operands and all(tensor.fact.shape is not None for tensor in node.operands if tensor.name):
            self._check_positions(node)
            is_known = all(tensor.fact.shape is not None for tensor in results if tensor.name)
            if is_known and (
                rewrite := self._adapted(node, Builder(graph, next(t for t in results if t.name), [node]))
            ):
                graph.apply([rewrite])
                graph.infer(last := rewrite.nodes[-1])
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
        return self._for_every_row(node, build)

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
            known = holder.fact.dims[axis] if holder and axis > 1 and data.is_data else 1
            is_alike = not self._is_freed(dim) or concrete.free_symbols(dim) == concrete.free_symbols(known)
            is_multiple = node.op == "Resize" and 0 in (new[axis] % guess(dim), guess(dim) % max(1, new[axis]))
            if holder and self._is_freed(known) and is_alike:
                parts[at] = [_Part(holder, axis)]
            elif self._is_freed(dim) and (is_multiple or new[axis] == guess(dim)):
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
        """An operand that was made for the old batch, such as a class token or a first state, is repeated."""
        operands: dict[int, str] = {}
        for at, axis, holder, own in self._meetings(node):
            tensor, size = node.inputs[at], holder.fact.dims[own]
            rows, name = tensor.fact.dims[axis], tensor.name
            if not isinstance(rows, int) or at in operands or (rows == 1 and node.op in BROADCASTING):
                continue
            if (
                rows == guess(size)
                and tensor.fact.constant
                and (tensor.value() == (row := tensor.value().take([0], axis))).all()
            ):
                rows, name = 1, build.constant("row", row)
            parts = self.joined.get(size, [])
            if rows == 1:
                wanted = build.sizes([(holder.name, own), *[1] * (-axis - 1)])
                operands[at] = name if node.op in BROADCASTING else build.node("Expand", name, wanted)
            elif rows == guess(size) and len(parts) == 1 and parts[0].before == 1 == guess(parts[0].size):
                times = [
                    (parts[0].holder.name, parts[0].axis) if each == axis else 1
                    for each in range(-len(tensor.fact.dims), 0)
                ]
                operands[at] = build.node("Tile", name, build.sizes(times))
        return build.with_operands(node, operands) if operands else None

    def _meetings(self, node: Node) -> Iterator[tuple[int, int, Tensor, int]]:
        """An operand's position and axis, and the operand and axis that have the batch there, from the end."""
        data = node.inputs[0]
        if node.op in (*BROADCASTING, "Concat", "GatherElements", "GridSample"):
            rank = len(node.outputs[0].fact.dims)
            joined = node.attributes.get("axis", 0) % rank - rank if node.op in ("Concat", "GatherElements") else None
            for (_, holder), (at, tensor) in permutations(enumerate(node.operands), 2) if node.arity < 64 else ():
                shared = range(-min(len(holder.fact.dims), len(tensor.fact.dims)), 0)
                yield from ((at, a, holder, a) for a in shared if a != joined and self._is_batch(holder.fact.dims[a]))
        elif (
            node.op in ("LSTM", "GRU", "RNN")
            and not node.attributes.get("layout")
            and self._is_batch(data.fact.dims[1])
        ):
            yield from ((at, axis, data, -2) for at, axis in ((4, -1), (5, -2), (6, -2)) if node.operand(at))

    def _check_positions(self, node: Node) -> None:
        """Nothing tells whether such a number was chosen, or was worked out from the old size."""
        dims = node.inputs[0].fact.dims
        if node.op == "Slice" and node.is_plain:
            bounds = slice_bounds(node).items()
            baked = [dims[axis] for axis, (start, end, _) in bounds if start > 1 or 1 < end < guess(dims[axis])]
        elif node.op == "Gather" and (node.inputs[1].scalar or 0) > 1:
            baked = [dims[node.attributes.get("axis", 0)]]
        elif node.op in ("AveragePool", "MaxPool"):
            baked = [
                dim for dim, taps in zip(dims[2:], node.attributes["kernel_shape"], strict=False) if taps == guess(dim)
            ]
            baked = [] if any(node.attributes.get("pads", ())) else baked
        elif node.op == "Squeeze":
            axes = node.inputs[1].value() if node.operand(1) else node.attributes.get("axes", range(len(dims)))
            baked = [dims[axis] for axis in axes if guess(dims[axis]) == 1]
        else:
            return
        for size in filter(self._is_freed, baked):
            raise misfit(node.kind, node.label, f"it was written for a size of {guess(size)}")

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
