"""What goes into the subgraphs of If, Loop and Scan, and what comes out. Declared shapes play no part in it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from onnx import GraphProto

from dbb_onnx.files import protos
from dbb_onnx.graph.facts import Fact, common, declared, of_rank
from dbb_onnx.graph.nodes import UNKNOWN, Node

if TYPE_CHECKING:
    from dbb_onnx.graph.view import Graph

STEPS = 16  # a guess
Reader = Callable[[int, Mapping[str, Fact]], "Graph"]  # views one of a node's subgraphs, given its inputs


def read_bodies(node: Node, read: Reader, unsteady: set[str]) -> tuple[list["Graph"], list[Fact]]:
    """The views of a node's subgraphs, and the facts of its outputs.

    `unsteady` names the carried values that were seen to change their rank, and grows by those that are found here.
    """
    bodies = protos.bodies(node.proto)
    if node.op in ("Loop", "Scan") and len(bodies) == 1 and len(bodies[0].input) == node.arity:
        return _repeated(node, bodies[0], read, unsteady)
    views = [read(index, {}) for index in range(len(bodies))]
    if node.op != "If":
        return views, []
    return views, [common(facts) for facts in zip(*map(_results, may_run(node, views)), strict=False)]


def taken_branch(node: Node) -> int | None:
    """Which of its subgraphs runs, for an If whose condition is known."""
    if node.op != "If" or (condition := node.inputs[0].scalar) is None:
        return None
    return list(node.attributes).index("then_branch" if condition else "else_branch")


def may_run(node: Node, bodies: list["Graph"]) -> list["Graph"]:
    return bodies if (taken := taken_branch(node)) is None else [bodies[taken]]


def _results(body: "Graph") -> list[Fact]:
    return [body.tensors[value.name].fact for value in body.proto.output]


def _rank(fact: Fact) -> int | None:
    return None if fact.shape is None else len(fact.shape)


def _repeated(node: Node, proto: GraphProto, read: Reader, unsteady: set[str]) -> tuple[list["Graph"], list[Fact]]:
    """A carried value keeps its rank if a step that is given that rank returns it."""
    names, operands = [value.name for value in proto.input], [tensor.fact for tensor in node.operands]
    if node.op == "Loop":  # its first input counts the steps, in the shape that it declares
        first, count = 2, node.arity - 2
        dtype, dims = declared(proto.input[0].type)
        fixed = {names[0]: Fact(dtype, None if dims is None else (1,) * len(dims))}
    else:
        first, count = 0, node.arity - node.attributes["num_scan_inputs"]
        axes = node.attributes.get("scan_input_axes") or [0] * node.arity
        fixed = dict(zip(names[count:], map(_row, operands[count:], axes), strict=False))
    starts = dict(zip(names[first : first + count], operands[first:], strict=False))
    while True:
        steady = {name: fact for name, fact in starts.items() if fact.shape is not None and name not in unsteady}
        body = read(0, fixed | {name: _like(fact, fact.dtype) for name, fact in steady.items()})
        results = _results(body)[node.op == "Loop" :]
        ends = dict(zip(starts, results, strict=False))
        if not (changed := {name for name, fact in steady.items() if _rank(ends.get(name, UNKNOWN)) != _rank(fact)}):
            break
        unsteady |= changed
    carried = [_like(steady.get(name, UNKNOWN), end.dtype) for name, end in ends.items()]
    return [body], carried + [_like(fact, fact.dtype, STEPS) for fact in results[count:]]


def _like(fact: Fact, dtype: int, *more: int) -> Fact:
    """Of the same rank, or with more axes."""
    return Fact(dtype) if fact.shape is None else of_rank(dtype, (*more, *fact.shape))


def _row(rows: Fact, axis: int) -> Fact:
    if not rows.shape or not -len(rows.shape) <= axis < len(rows.shape):
        return Fact(rows.dtype)
    return Fact(rows.dtype, tuple(dim for at, dim in enumerate(rows.shape) if at != axis % len(rows.shape)))
