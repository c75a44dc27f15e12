"""What must stay float32 whatever a sample shows: it goes wrong only at large positions or sizes, or on rare values."""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Array, Dim, Size, volume
from dbb_onnx.algebra.size import unknown
from dbb_onnx.graph import ELEMENTWISE, FILTER_OPS, REALS, Graph, Node, Tensor
from dbb_onnx.graph.axes import MIXED, roles
from dbb_onnx.graph.flat import all_nodes
from dbb_onnx.graph.operators import REARRANGING, REDUCTIONS, RESIZES
from dbb_onnx.graph.work import multiply_adds

LARGEST = 65504 / 2  # leaves room for inputs that were not tried
SMALLEST = 2.0**-14  # below it, float16 loses digits
VANISHING = 2.0**-24  # and below this, all of them

COUNTERS = [TensorProto.DataType.Value(f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64)]
NEED_ALL_DIGITS = ("Sin", "Cos", "Tan", "Mod", "Floor", "Ceil", "Round", "Range")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
PASS_DIGITS_ON = ELEMENTWISE | REARRANGING | REDUCTIONS | {*RESIZES, "CumSum", "Pad", "ScatterND"}
PRODUCTS = (*FILTER_OPS, "Einsum")
BOUNDED = ("Sin", "Cos", "Tanh", "Erf", "Sigmoid", "HardSigmoid", "Softsign", "Sign", "Softmax", "Hardmax")
SUMS = REDUCTIONS - {"ReduceMean", "ReduceMax", "ReduceMin"}
AVERAGES = ("ReduceMean", "Softmax", "LogSoftmax")  # only their inner sums grow
FEWEST_MIXED = 5  # values in each sum of a layer; one with fewer only spreads its input, as over frequencies
REACH = 6  # nodes from an epsilon to what it guards


class Hazard(Enum):
    """Those that can overflow come first."""

    HUGE = "constants too large for float16, such as a mask"
    SUM = "sums over a size that is open"
    TINY = "epsilons and the squares that they guard"
    POSITION = "positions, lengths and angles"

    @property
    def can_overflow(self) -> bool:
        return self in (Hazard.HUGE, Hazard.SUM)


class _Step(NamedTuple):
    """A node or, as an Identity without one, a tensor's way into a subgraph or out of it."""

    op: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    node: Node | None = None


class Hazards:
    """For a flat model. Tensors go by their names, since a subgraph has its own views of the outer ones."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[Node, Hazard] = {}
        self.exact: set[str] = set()  # tensors whose last digits matter
        self.unsafe = dict.fromkeys(_given_masks(graph), Hazard.HUGE)  # tensors that must not be cast
        self.unfit: set[str] = set()  # constants that must not be
        self._guarded: dict[str, int] = {}  # tensors that must not become zero, with how many nodes away that matters
        self._shares: dict[str, set[Dim]] = {}  # weighted by a Softmax, so that their sum over these sizes is bounded
        self._accumulators = set(_accumulators(graph))
        self._extremes = cache(lambda fact: _extremes(fact.value()))
        steps = list(_steps(graph)) * 2  # a Loop hands its results back to its start
        for step in reversed(steps):
            self._look_back(step)
            self._guard(step)
        for step in steps:
            self._look_forward(step)

    def _look_back(self, step: _Step) -> None:
        is_counted = step.op == "Cast" and step.outputs[0].fact.dtype in COUNTERS
        is_counted |= step.op in COMPARISONS and any(_counts(t.chain(REARRANGING)[0].producer) for t in step.inputs)
        passes_on = step.op in PASS_DIGITS_ON or (step.op in PRODUCTS and not _mixes_channels(step))
        if step.op == "GridSample":
            self._keep(step, Hazard.POSITION)
            self.exact.add(step.inputs[1].name)
        elif step.op in NEED_ALL_DIGITS or is_counted or (passes_on and step.outputs[0].name in self.exact):
            self._keep(step, Hazard.POSITION)
            self.exact.update(tensor.name for tensor in _reals(step.inputs))

    def _guard(self, step: _Step) -> None:
        distance = min((self._guarded.get(tensor.name, REACH) + 1 for tensor in step.outputs), default=REACH)
        distances = {tensor.name: distance for tensor in step.inputs}
        if step.op in ("Div", "Log", "Reciprocal") or (step.op == "Pow" and (step.inputs[1].scalar or 0) < 0):
            distances[step.inputs[step.op == "Div"].name] = 0
        self._guarded |= {name: own for name, own in distances.items() if own < self._guarded.get(name, REACH)}

    def _look_forward(self, step: _Step) -> None:
        if step.node and step.op == "Softmax":
            self._shares[step.outputs[0].name] = _summed(step.node)
        elif step.op in (*REARRANGING, "Cast", "Where", "Mul"):
            self._shares[step.outputs[0].name] = self._weighted(step)
        if step.node and step.op in AVERAGES and _summed(step.node):
            self._keep(step, Hazard.SUM)
        own, inherited = self._own_hazard(step), [self.unsafe[t.name] for t in step.inputs if t.name in self.unsafe]
        if not (found := [*inherited, *filter(None, [own])]):
            return
        self._keep(step, hazard := min(found, key=list(Hazard).index))
        if step.op in BOUNDED or "Normalization" in step.op or (step.op, hazard) == ("Exp", Hazard.HUGE):
            return
        if own is Hazard.HUGE and step.op in ("Clip", "Min", "Max") and not inherited:  # it is only a bound
            return
        if step.op == "Reciprocal" or (step.op == "Div" and _is_constant(step.inputs[0])):
            hazard = Hazard.TINY
        elif not own and self._is_back_in_range(step, hazard):
            return
        self.unsafe |= {tensor.name: hazard for tensor in _reals(step.outputs)}

    def _keep(self, step: _Step, hazard: Hazard) -> None:
        if step.node:
            self.nodes.setdefault(step.node, hazard)

    def _weighted(self, step: _Step) -> set[Dim]:
        return set[Dim]().union(*(self._shares.get(tensor.name, ()) for tensor in step.inputs))

    def _own_hazard(self, step: _Step) -> Hazard | None:
        if not (node := step.node) or not _reals(step.outputs):
            return None
        is_guard = step.outputs[0].name in self._guarded
        for tensor in filter(_is_constant, _reals(step.inputs)):
            if hazard := _hazard_of(*self._extremes(tensor.fact), is_guard):
                self.unfit.add(tensor.name)
                return hazard
        if step.op in ("ConstantOfShape", "Clip"):
            numbers = [step.outputs[0].uniform or 0] if step.op != "Clip" else node.attributes.values()
            return next(filter(None, (_hazard_of(*_extremes(np.array(each)), is_guard) for each in numbers)), None)
        counts = (t for t in step.inputs if not t.is_data and self.unsafe.get(t.name) is Hazard.POSITION)
        grows = step.op == "Mul" and any(counts) and any(t.is_data and t.name not in self.unsafe for t in step.inputs)
        if grows or node in self._accumulators or (step.op not in AVERAGES and _summed(node) - self._weighted(step)):
            return Hazard.SUM
        if 0 < node.attributes.get("epsilon", 1) < VANISHING or _is_summed_square(node):
            return Hazard.TINY
        return Hazard.POSITION if _counts(node) else None

    def _is_back_in_range(self, step: _Step, hazard: Hazard) -> bool:
        """As a normalized tensor is, and as ordinary data is once it has been scaled or shifted by such a tensor."""
        hazards = [self.unsafe.get(tensor.name) for tensor in step.inputs]
        if hazard is Hazard.HUGE:
            return False
        if hazard is Hazard.SUM:
            is_quotient = step.op == "Div" and hazards[1] in (Hazard.SUM, Hazard.TINY)
            return is_quotient or (step.op == "Mul" and Hazard.TINY in hazards)
        if step.op in ("Mul", "Div") and any(_follows_from(a, b) for a, b in permutations(step.inputs)):
            return None in hazards
        if hazard is Hazard.TINY and (step.op in ("Mul", "Div") or step.outputs[0].name in self._guarded):
            return False
        return _mixes_channels(step) or any(t.is_data and t.name not in self.unsafe for t in _reals(step.inputs))


def _counts(node: Node | None) -> bool:
    if node and node.op in ("Cast", "CastLike"):
        return node.inputs[0].fact.dtype in COUNTERS
    return node is not None and node.op == "Range"


def _follows_from(result: Tensor, source: Tensor) -> bool:
    tensors = {result}
    for _ in range(REACH + 2):
        tensors = {each for tensor in tensors if tensor.producer for each in tensor.producer.inputs if each.is_data}
        if source in tensors:
            return True
    return False


def _given_masks(graph: Graph) -> Iterator[str]:
    """Inputs that are added to scores just before a Softmax."""
    given = {value.name for value in graph.proto.input}
    for softmax in (node for node in all_nodes(graph) if node.op == "Softmax"):
        add = softmax.inputs[0].chain(REARRANGING)[0].producer
        sources = (tensor.chain(REARRANGING)[0] for tensor in (add.inputs if add and add.op == "Add" else ()))
        yield from (source.name for source in sources if source.name in given and source.is_data)


def _accumulators(graph: Graph) -> Iterator[Node]:
    """Nodes that add to a value at each step of a Loop."""
    for body in (body for node in all_nodes(graph) if node.op == "Loop" for body in node.bodies):
        for start, end in zip(body.proto.input[2:], body.proto.output[1:], strict=False):
            last = body.tensors[end.name].chain(["Identity"])[0].producer
            yield from [last] if last and last.op in ("Add", "Sub", "Sum") and start.name in last.proto.input else ()


def _steps(graph: Graph) -> Iterator[_Step]:
    for node in graph.nodes:
        if not node.has_bodies and node.outputs:
            yield _Step(node.kind, node.operands, node.outputs, node)
        for body in graph.bodies(node):
            starts, ends = ([body.tensors[v.name] for v in side] for side in (body.proto.input, body.proto.output))
            yield from _links(node.operands, starts)
            yield from _steps(body)
            yield from _links(ends[node.op == "Loop" :], node.outputs)
            yield from _links(ends, starts[1:] if node.op == "Loop" else ())


def _links(sources: Sequence[Tensor], results: Sequence[Tensor]) -> list[_Step]:
    return [_Step("Identity", [source], [result]) for source, result in zip(sources, results, strict=False)]


def _reals(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.name and tensor.fact.dtype in REALS]


def _is_constant(tensor: Tensor) -> bool:
    return tensor.fact.constant is not None and not tensor.is_computed


def _extremes(values: Array) -> tuple[float, float]:
    """The least and the largest magnitude. float16 has zeros and infinities too, so they do not count."""
    magnitudes = np.abs(values)
    counted = (magnitudes > 0) & (magnitudes < np.inf)
    return float(magnitudes.min(where=counted, initial=1)), float(magnitudes.max(where=counted, initial=0))


def _hazard_of(least: float, largest: float, is_guard: bool) -> Hazard | None:
    if largest > LARGEST:
        return Hazard.HUGE
    return Hazard.TINY if 0 < largest < SMALLEST or (is_guard and least < VANISHING) else None


def _mixes_channels(step: _Step) -> bool:
    if not (node := step.node) or step.op not in PRODUCTS:
        return False
    if step.op == "Einsum":
        return volume(_mixed_sizes(node)) >= FEWEST_MIXED
    return not 0 < multiply_adds(node) < FEWEST_MIXED * volume(node.outputs[0].fact.shape or ())


def _is_summed_square(node: Node) -> bool:
    is_square = node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])
    return is_square and any(reader.op in REDUCTIONS for reader in node.outputs[0].readers)


def _summed(node: Node) -> set[Dim]:
    """The open sizes that it adds up over. Where a weight meets one, it is not open."""
    is_product = node.op in ("MatMul", "Gemm", "Einsum") and not any(tensor.fact.constant for tensor in node.inputs[:2])
    if not is_product and node.op not in (*SUMS, *AVERAGES, "CumSum", "GlobalLpPool"):
        return set()
    if (shape := node.inputs[0].fact.shape) is None:
        return {unknown()}
    axis = node.inputs[1].scalar if node.op == "CumSum" else None
    sizes = _mixed_sizes(node) if axis is None else [shape[int(axis)]]
    return {size for size in sizes if isinstance(size, Size)}


def _mixed_sizes(node: Node) -> list[Dim]:
    shape = node.inputs[0].fact.shape or ()
    return [size for size, role in zip(shape, roles(node)[0], strict=True) if role == MIXED]
