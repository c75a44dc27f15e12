"""What must stay float32 whatever a sample shows: it goes wrong only at large positions or sizes, or on rare values."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Array, is_static
from dbb_onnx.graph import ELEMENTWISE, FILTER_OPS, REALS, Graph, Node, Tensor
from dbb_onnx.graph.axes import reduced_axes
from dbb_onnx.graph.operators import REARRANGING, REDUCTIONS, RESIZES

LARGEST = 65504 / 2  # leaves room for inputs that were not tried
SMALLEST = 2.0**-14  # below it, float16 loses digits
VANISHING = 2.0**-24  # and below this, all of them

COUNTERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
NEED_ALL_DIGITS = ("Sin", "Cos", "Tan", "Mod", "Floor", "Ceil", "Round", "Range")
PASS_DIGITS_ON = ELEMENTWISE | REARRANGING | REDUCTIONS | {*RESIZES, "CumSum", "Pad", "ScatterND"}
BOUNDED = ("Sin", "Cos", "Tanh", "Erf", "Sigmoid", "HardSigmoid", "Softsign", "Sign", "Softmax", "Hardmax")
SUMS = REDUCTIONS - {"ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSum", "ReduceLogSumExp"}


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
        self.unsafe: dict[str, Hazard] = {}  # tensors that must not be cast
        self._shares: set[str] = set()  # weighted by a Softmax, so that their sum does not grow with their number
        self._constants: dict[str, Hazard | None] = {}
        steps = list(_steps(graph)) * 2  # a Loop hands its results back to its start
        for step in reversed(steps):
            self._look_back(step)
        for step in steps:
            self._look_forward(step)

    def has_unfit_constant(self, node: Node) -> bool:
        return any(self._constants.get(tensor.name) for tensor in node.operands)

    def _look_back(self, step: _Step) -> None:
        is_counted = step.op == "Cast" and step.outputs[0].fact.dtype in COUNTERS
        is_on_the_way = any(tensor.name in self.exact for tensor in step.outputs) and not _mixes_channels(step)
        if step.op == "GridSample":
            self._keep(step, Hazard.POSITION)
            self.exact.add(step.inputs[1].name)
        elif step.op in NEED_ALL_DIGITS or is_counted or (is_on_the_way and step.op in (*PASS_DIGITS_ON, "MatMul")):
            self._keep(step, Hazard.POSITION)
            self.exact.update(tensor.name for tensor in _reals(step.inputs))

    def _look_forward(self, step: _Step) -> None:
        if step.op == "Softmax" or (step.op in (*REARRANGING, "Cast", "Where", "Mul") and self._is_weighted(step)):
            self._shares.add(step.outputs[0].name)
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

    def _is_weighted(self, step: _Step) -> bool:
        return any(tensor.name in self._shares for tensor in step.inputs)

    def _own_hazard(self, step: _Step) -> Hazard | None:
        if not (node := step.node) or not _reals(step.outputs):
            return None
        for tensor in _reals(step.inputs):
            if _is_constant(tensor) and tensor.name not in self._constants:
                self._constants[tensor.name] = _hazard_of(tensor.value())
            if hazard := self._constants.get(tensor.name):
                return hazard
        if step.op == "ConstantOfShape":
            return _hazard_of(np.array(step.outputs[0].uniform or 0))
        if _sums_an_open_size(node) and not self._is_weighted(step):
            return Hazard.SUM
        if 0 < node.attributes.get("epsilon", 1) < VANISHING or _is_summed_square(node):
            return Hazard.TINY
        is_counter = step.op in ("Cast", "CastLike") and step.inputs[0].fact.dtype in COUNTERS
        return Hazard.POSITION if is_counter or step.op == "Range" else None

    def _is_back_in_range(self, step: _Step, hazard: Hazard) -> bool:
        """As a quotient is, and as ordinary data is once it has been scaled or shifted by such a tensor."""
        hazards = [self.unsafe.get(tensor.name) for tensor in step.inputs]
        if hazard is not Hazard.HUGE and step.op == "Div" and hazards[1]:
            return True
        if hazard.can_overflow:
            return hazard is Hazard.SUM and step.op == "Mul" and Hazard.TINY in hazards
        return _mixes_channels(step) or any(t.is_data and t.name not in self.unsafe for t in _reals(step.inputs))


def _steps(graph: Graph) -> Iterator[_Step]:
    for node in graph.nodes:
        if not node.has_bodies:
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


def _hazard_of(values: Array) -> Hazard | None:
    peak = max(-values.min(initial=0), values.max(initial=0))
    if not np.isfinite(peak):  # float16 has infinities too
        peak = np.abs(values[np.isfinite(values)]).max(initial=0)
    if peak > LARGEST:
        return Hazard.HUGE
    return Hazard.TINY if 0 < peak < SMALLEST else None


def _mixes_channels(step: _Step) -> bool:
    """An outer product, such as that of positions and frequencies, does not."""
    return step.op in FILTER_OPS and not (step.op == "MatMul" and (step.inputs[0].fact.shape or ())[-1:] == (1,))


def _is_summed_square(node: Node) -> bool:
    is_square = node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])
    return is_square and any(reader.op in REDUCTIONS for reader in node.outputs[0].readers)


def _sums_an_open_size(node: Node) -> bool:
    if node.op not in (*SUMS, "CumSum", "GlobalLpPool", "MatMul", "Einsum"):
        return False
    if node.op in ("MatMul", "Einsum") and any(tensor.fact.constant for tensor in node.inputs):
        return False
    if (shape := node.inputs[0].fact.shape) is None:
        return True
    if node.op == "MatMul":
        return not is_static(shape[-1:])
    if node.op in SUMS:
        return not is_static(shape[axis] for axis in reduced_axes(node) or range(len(shape)))
    kept = () if node.op == "CumSum" else node.outputs[0].fact.shape or ()
    return not is_static(dim for dim in shape if dim not in kept)
