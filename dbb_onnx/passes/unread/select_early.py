"""`select(f(a, b)) = f(select(a), select(b))` along any axis that `f` carries. So what nothing reads is not computed.

A classifier runs its last layer on one token, and a detector decodes only the boxes that it keeps.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy

from onnx import helper

from dbb_onnx.algebra import Dim, Size, cost, guess, is_static, volume
from dbb_onnx.algebra.size_functions import stretches_to
from dbb_onnx.files import protos
from dbb_onnx.graph import FILTER_OPS, RESHAPES, Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.ordering import producers_first
from dbb_onnx.graph.work import multiply_adds
from dbb_onnx.linear.fused import fused_nodes
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.shapes import shape_readers, shapes_anew
from dbb_onnx.passes.unread.crossing import Crossing, Spot, aimed_size, can_cap, crossing
from dbb_onnx.passes.unread.selections import LAST, READERS, Selection, fronts, selections

MOST_KEPT = 1 / 2  # of the positions; for less gain, it is not worth hiding a pattern from a runtime
SHORTEST_RUN = 16  # elements; a Gather takes as long to copy fewer
LEAST_GAIN = 2 * cost.NODE


def select_early(node: Node, graph: Graph) -> Rewrite | None:
    data = node.inputs[0]
    if not data.producer or node is not next(reader for reader in data.readers if reader.op != "Shape"):
        return None
    readers = [reader for reader in dict.fromkeys(data.readers) if reader.op != "Shape"]
    for selection in selections(node) if len(readers) == 1 else fronts(data, readers):
        length = data.fact.dims[selection.axis]
        if guess(selection.kept) <= MOST_KEPT * guess(length) and guess(length) > 1:
            if (patch := _Patch(readers, selection, graph)).crossed:
                return patch.write()
            if rewrite := _into_branches(node, graph) or _before_reshape(node, selection, graph):
                return rewrite
    return None


def _before_reshape(node: Node, selection: Selection, graph: Graph) -> Rewrite | None:
    """One end of `Reshape(x, [-1, n, ...])`, where the length of `x` is `n` broadcast against other sizes.

    That is one position of `x` or, if `n` is one, all of them. Either way it is an edge of `x`, which can move on.
    """
    reshape = node.inputs[0].producer if node.inputs[0].only_reader and graph.context.opset >= 12 else None
    if not (reshape and reshape.op == "Reshape" and reshape.inputs[1].fact.is_small and selection.end is not None):
        return None
    data, target = reshape.inputs
    entries, dims = target.fact.symbolic_value().tolist(), data.fact.shape or ()
    if (
        selection.axis != 1
        or len(dims) < 2
        or entries[0] != -1
        or tuple(entries[2:]) != dims[2:]
        or not is_static(dims[2:])
    ):
        return None
    if isinstance(entries[1], int) or entries[1] == dims[1] or not stretches_to(entries[1], dims[1]):
        return None
    build = Builder(graph, node.outputs[0], [reshape, node])
    one = build.indices("one", [1])
    spare = build.node("Sub", build.sizes([(data.name, 1)]), build.node("Gather", target.name, one))
    count = build.node("Max", build.node("Add", spare, one), one)
    bounds = (
        (build.node("Neg", count), build.indices("end", [LAST]))
        if selection.end
        else (build.indices("start", [0]), count)
    )
    part = build.node("Slice", data.name, *bounds, one)
    return build.finish(
        selection.rest(build, build.node("Reshape", part, build.indices("shape", [-1, 1, *entries[2:]])))
    )


def _into_branches(node: Node, graph: Graph) -> Rewrite | None:
    """Of an If that has layers, from where it can move on."""
    data, result = node.inputs[0], node.outputs[0]
    owner = data.producer if data.only_reader and node.is_plain and not node.in_call else None
    if not owner or owner.op != "If" or not any(n.op in FILTER_OPS for body in graph.bodies(owner) for n in body.nodes):
        return None
    build, fresh_name, proto = (
        Builder(graph, result, [owner, node]),
        graph.context.fresh_name,
        deepcopy(owner.current_proto()),
    )
    at = owner.outputs.index(data)
    for body in protos.bodies(proto):
        last = body.node.add(
            op_type=node.op, attribute=node.proto.attribute, output=[fresh_name(f"{result.name}_part")]
        )
        last.input.extend([body.output[at].name, *(tensor.name for tensor in node.operands[1:])])
        body.output[at].CopyFrom(helper.make_tensor_value_info(last.output[0], result.fact.dtype, None))
    outputs = dict(zip(owner.outputs, build.add(proto), strict=True))
    return build.finish({result: outputs.pop(data)} | {old: new for old, new in outputs.items() if old.name})


def _first_holders(graph: Graph) -> dict[Dim, tuple[Tensor, int]]:
    """For each symbolic size, the first tensor that has it, and the axis."""
    inputs = (graph.tensors[value.name] for value in graph.proto.input if value.name in graph.tensors)
    tensors = [*inputs, *(tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor.name)]
    return {
        size: (t, axis)
        for t in reversed(tensors)
        for axis, size in enumerate(t.fact.shape or ())
        if isinstance(size, Size)
    }


class _Patch:
    """The nodes before a selection whose results are read only through it, as far back as that pays most."""

    def __init__(self, readers: list[Node], selection: Selection, graph: Graph) -> None:
        self.readers, self.data, self.selection, self.graph = readers, readers[0].inputs[0], selection, graph
        start = Spot(selection.axis, self.data.fact.dims[selection.axis])
        self.share = guess(selection.kept) / guess(start.length)
        # One for each selected operand.
        self.reads = defaultdict[Tensor, list[Spot]](list, {self.data: [start] * len(readers)})
        self.crossed: dict[Node, Crossing] = {}
        self._holders: set[Tensor] = set()  # whose sizes stand in for those of tensors that go
        gains = list(self._grow())
        best = max(range(len(gains)), key=gains.__getitem__, default=0)
        self.crossed = dict(list(self.crossed.items())[: best + 1] if gains and gains[best] > LEAST_GAIN else ())

    def _grow(self) -> Iterator[float]:
        """Takes in one node after another, and gives the gain so far; none where the patch could not end."""
        pending, gain, loose, has_work = [self.data], 0.0, set[Tensor](), False
        for tensor in pending:
            node, spots = tensor.producer, self.reads[tensor]
            if not node or node in self.crossed:
                continue
            results = _results(node)
            if not all(self._is_only_selected(each) and self.reads[each][0] == spots[0] for each in results):
                continue
            if not (found := crossing(node, spots[0], self.selection)) or not all(map(self._hold_its_length, results)):
                continue
            self.crossed[node] = found
            gain += _work(node) * (1 - self.share) + sum(self._price(each, spots[0].axis) for each in results)
            loose.difference_update(results)
            for at, spot in found.spots.items():
                operand = node.inputs[at]
                gain -= self._price(operand, spot.axis) if spot not in self.reads[operand] else 0
                self.reads[operand].append(spot)
                pending.append(operand)
                loose |= set() if spot.is_whole and self._may_end(operand, spot.axis, node) else {operand}
            has_work = has_work or _work(node) > 0
            yield gain if has_work and not loose else 0

    def _is_only_selected(self, tensor: Tensor) -> bool:
        spots, readers = self.reads[tensor], [reader for reader in tensor.readers if reader.op != "Shape"]
        is_needed = tensor.protected or tensor in self._holders or tensor.fact.constant is not None
        return not is_needed and len(spots) == len(readers) and len(set(spots)) == 1

    def _hold_its_length(self, tensor: Tensor) -> bool:
        """For a Shape that reads it, which then has to take that size from an earlier tensor."""
        spot = self.reads[tensor][0]
        if len(self.reads[tensor]) == len(tensor.readers):
            return True
        if any(reader.in_call for reader in tensor.readers) or not spot.is_whole:
            return False
        if isinstance(length := tensor.fact.dims[spot.axis], Size):
            holder = self.graph.memo(_first_holders).get(length, (tensor, 0))[0]
            if holder is tensor or holder.producer in self.crossed or self.graph.tensors.get(holder.name) is not holder:
                return False
            self._holders.add(holder)
        return True

    def _may_end(self, operand: Tensor, axis: int, reader: Node) -> bool:
        """Not inside what a runtime fuses, such as a Conv with its activation, or a quantized layer."""
        if self.graph.context.opset == 10 and isinstance(operand.fact.dims[axis], Size):
            return False  # ONNX infers that a Slice keeps this size, and onnxruntime plans memory by that
        if operand.has_hinted_rank:  # the sizes of its part would be unknown again, so the selection would never rest
            return False
        maker, fused = operand.producer, self.graph.memo(fused_nodes)
        is_activation = reader.op not in (*FILTER_OPS, *RESHAPES, "Transpose")
        if maker and (maker.op == "DequantizeLinear" or (maker.op.startswith("Conv") and is_activation)):
            return False
        return not (maker in fused and reader in fused)

    def _price(self, tensor: Tensor, axis: int) -> float:
        """Of selecting from it."""
        dims, selection = tensor.fact.dims, self.selection
        if tensor.fact.constant and not selection.is_computed:
            return 0
        read = volume(dims) * (1 / 2 if selection.is_mean else self.share)
        if selection.is_scattered:
            read *= max(1, SHORTEST_RUN / volume(dims[axis + 1 :]))
        return cost.sweep(round(read))

    def write(self) -> Rewrite:
        nodes, readers, selection = producers_first(self.crossed), self.readers, self.selection
        shapes = shape_readers(nodes)
        build = Builder(self.graph, readers[0].outputs[0], [*nodes, *shapes, *selection.helpers, *readers])
        names, results = dict[tuple[Tensor, int], str](), dict[Tensor, str]()
        for node in nodes:
            found, spot, operands = self.crossed[node], self.reads[_results(node)[0]][0], {}
            for at, own in found.spots.items():
                if (key := (node.inputs[at], own.axis)) not in names:
                    names[key] = selection.of(build, node.inputs[at].name, own.axis)
                operands[at] = names[key]
            if node.op == "Reshape":
                operands[1] = self._target(node, spot, operands[0], build)
            for result, name in zip(node.outputs, build.all_again(node, operands), strict=True):
                name = names[result, spot.axis] = selection.of(build, name, spot.axis) if found.selects_again else name
                if len(self.reads[result]) < len(result.readers):
                    holders = self.graph.memo(_first_holders)
                    holder, axis = holders.get(result.fact.dims[spot.axis], (result, spot.axis))
                    sources = [(name, at) for at in range(len(result.fact.dims))]
                    sources[spot.axis] = holder.name, axis
                    results |= shapes_anew(result, sources, build)
        part = names[self.data, selection.axis]
        if len(readers) == 1:
            return build.finish({readers[0].outputs[0]: selection.rest(build, part)} | results)
        return build.finish({each.outputs[0]: build.again_at(each, {0: part}) for each in readers} | results)

    def _target(self, reshape: Node, spot: Spot, data: str, build: Builder) -> str:
        found, target = self.crossed[reshape], reshape.inputs[1]
        entries = target.fact.symbolic_value().tolist()
        size = aimed_size(spot, found, self.selection) or (data, found.spots[0].axis)
        parts = []
        for at, entry in enumerate(entries):
            if at != spot.axis and isinstance(entry, Size):
                parts.append(build.node("Gather", target.name, build.indices("entry", [at])))
            elif at == spot.axis and size == -1 and can_cap(reshape, spot, found, self.selection):
                whole = build.node("Gather", target.name, build.indices("entry", [at]))
                parts.append(build.node("Min", whole, build.indices("most", [self.selection.most or 0])))
            else:
                parts.append(build.sizes([size if at == spot.axis else entry]))
        return build.node("Concat", *parts, axis=0)


def _results(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.outputs if tensor.is_needed]


def _work(node: Node) -> float:
    """Another selection counts for nothing, or two would pass each other for ever."""
    swept = max(volume(tensor.fact.shape or ()) for tensor in (*node.inputs, *node.outputs))
    return 0 if node.op in (*RESHAPES, *READERS) else multiply_adds(node) or cost.sweep(swept) - cost.NODE


PASS = Pass(
    "select-early",
    "Move a Slice, Gather or mean back through the nodes whose other results nothing reads",
    "only what is read computed",
    rewriters=dict.fromkeys(READERS, select_early),
    beyond_blocks=True,
)
