"""The control: the original with its rounding disturbed, which shows how far rounding can move its outputs."""

from collections.abc import Iterator, Mapping
from copy import deepcopy

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from dbb_onnx import runtime
from dbb_onnx.checks.compare import Verdict, compare, worst
from dbb_onnx.checks.cuts import ARRIVING, recipe
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Runner, Subject, Values
from dbb_onnx.checks.settings import Tolerance
from dbb_onnx.files import protos
from dbb_onnx.graph import Graph
from dbb_onnx.graph.operators import FILTER_OPS, REARRANGING, REDUCTIONS

# How far one operator's result may be off, as a share of itself. A sum of many terms rounds several times,
# except in the 16-bit types, whose sums are kept in float32.
STEPS: dict[int, float] = {
    TensorProto.BFLOAT16: 2**-8,
    TensorProto.FLOAT16: 2**-10,
    TensorProto.FLOAT: 2**-20,
    TensorProto.DOUBLE: 2**-49,
}
SLACK = 4  # times as far as the control moves, that the other model may
TELLING = 0.1  # of an output's range; a wider tolerance says nothing
PACES = (40009, -40009, 23003, -23003, 57001, -57001)  # each gives other noise, and its negative the opposite
_WHERE_OPSET = 9
_SUMS = REDUCTIONS | FILTER_OPS


class Control(Runner):
    """`coarsest` is a type that the other model rounds to throughout. Otherwise only what it changes is disturbed."""

    def __init__(self, harness: Harness, first: Subject, second: Subject, coarsest: int | None) -> None:
        types = _disturbed_tensors(first, second, coarsest is not None)
        self._steps = {dtype: max(STEPS[dtype], STEPS[coarsest or dtype]) for dtype in set(types.values())}
        super().__init__(harness, _disturbed(first.model, types), first.storage)

    def movement(self, feed: Feed, expected: Values, verdicts: Mapping[str, Verdict]) -> float | None:
        """How far it moves, once that is about as far as every output that differs."""
        doubts = {name: verdict for name, verdict in verdicts.items() if verdict.problem}
        moves = dict.fromkeys(doubts, Verdict())
        for found in self._draws(feed):
            moves = {n: worst([moves[n], compare(expected[n], found[n], Tolerance(0, 0))]) for n in doubts}
            if all(doubt.is_within(SLACK, moves[name]) for name, doubt in doubts.items()):
                return max(move.error for move in moves.values())
        return None

    def _draws(self, feed: Feed) -> Iterator[Values]:
        """Its outputs under different noise, for as long as it runs."""
        for pace in PACES if self._steps else ():
            knobs = {
                _knob(role, dtype): np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
                for dtype, step in self._steps.items()
                for role, value in (("step", step), ("pace", pace))
            }
            (outcome,) = self.outcomes([feed | knobs])
            if isinstance(outcome, runtime.TimeLimit):
                return
            if isinstance(outcome, dict):
                yield outcome


def _disturbed_tensors(first: Subject, second: Subject, is_everywhere: bool) -> dict[str, int]:
    """With their types. A node that is the same in both models rounds in the same way."""
    theirs = {(*node.output, recipe(node)) for graph in protos.all_graphs(second.model) for node in graph.node}
    types: dict[str, int] = {}
    for graph in Graph.of(first.model, first.storage).with_subgraphs():
        for node in (node for node in graph.nodes if node.op not in REARRANGING):
            weights_may_differ = first.storage is not second.storage and not all(t.is_data for t in node.operands)
            if is_everywhere or weights_may_differ or (*node.proto.output, recipe(node.proto)) not in theirs:
                terms = node.inputs[:1] if node.op in _SUMS else []  # a sum may be far smaller than its terms
                types |= {t.name: t.fact.dtype for t in (*terms, *node.outputs) if t.is_data and t.fact.dtype in STEPS}
    return types


def _disturbed(model: ModelProto, types: dict[str, int]) -> ModelProto:
    copy, has_where = deepcopy(model), protos.opset(model) >= _WHERE_OPSET
    for graph in reversed(list(protos.graphs_in(copy.graph))):
        nodes = []
        for node in graph.node:
            names = [name for name in node.output if name in types]
            node.output[:] = [name + ARRIVING if name in names else name for name in node.output]
            nodes += [node, *(each for name in names for each in _noise(name, types[name], has_where))]
        del graph.node[:]
        graph.node.extend(nodes)
    for dtype in set(types.values()):
        copy.graph.input.extend(
            helper.make_tensor_value_info(_knob(role, dtype), dtype, []) for role in ("step", "pace")
        )
    return copy


def _noise(name: str, dtype: int, has_where: bool) -> list[NodeProto]:
    """`t + t * step * sin(pace * fraction of t)`. Whole numbers stay, as they are likely to be exact."""
    exact = name + ARRIVING
    steps = [
        ("Floor", [exact], "whole"),
        ("Sub", [exact, "whole"], "fraction"),
        ("Mul", ["fraction", _knob("pace", dtype)], "angle"),
        ("Sin", ["angle"], "noise"),
        ("Mul", ["noise", _knob("step", dtype)], "share"),
        ("Mul", ["share", exact], "shift"),
        ("Add", [exact, "shift"], "moved"),
    ]
    if has_where:  # the fraction of an infinity is NaN
        steps += [("Less", ["whole", exact], "inexact"), ("Where", ["inexact", "moved", exact], "kept")]
    names = {result: f"{name} {result}" for _, _, result in steps} | {steps[-1][2]: name}
    return [
        helper.make_node(op, [names.get(each, each) for each in reads], [names[result]]) for op, reads, result in steps
    ]


def _knob(role: str, dtype: int) -> str:
    return f"the control's {role} for type {dtype}"
