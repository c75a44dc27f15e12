"""Patterns of nodes, written as formulas: `match(Op("Clip", x + offset, 0, top) / top, tensor)`.

The order of a sum or product is free, and a product with a number also matches a quotient by its reciprocal.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import EllipsisType
from typing import Any, TypeAlias

from dbb_onnx.algebra.kernel import epsilon
from dbb_onnx.graph.facts import REALS, Fact
from dbb_onnx.graph.nodes import Node, Tensor

Operand: TypeAlias = Tensor | float
Match: TypeAlias = "dict[Pattern, Any]"  # the tensor, number or node that each part stands for


class Pattern:
    """By itself: any tensor that depends on the data, and the same one wherever it occurs."""

    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        if isinstance(operand, Tensor) and operand.is_data and found.get(self, operand) is operand:
            yield found | {self: operand}

    def __add__(self, other: "Pattern | float") -> "Pattern":
        return Op("Add", self, other)

    def __mul__(self, other: "Pattern | float") -> "Pattern":
        return Op("Mul", self, other)

    def __truediv__(self, other: "Pattern | float") -> "Pattern":
        return Op("Div", self, other)

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)


class Constant(Pattern):
    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        if not isinstance(operand, Tensor) or not operand.is_data:
            yield found | {self: operand}


@dataclass(eq=False)
class Number(Pattern):
    """A scalar that adds no axis. It is the same wherever it occurs, up to the rounding of the tensor's type."""

    value: float | None = None

    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        wanted = found.get(self, self.value)
        if not isinstance(operand, Tensor) and (wanted is None or math.isclose(operand, wanted, rel_tol=slack)):
            yield {self: operand} | found


class Anything(Pattern):
    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        yield found | {self: operand}


class Op(Pattern):
    """The same node wherever it occurs. A last operand of `...` stands for any others, such as a Reshape's target."""

    def __init__(self, op: str, *operands: "Pattern | float | EllipsisType") -> None:
        self.op, self.is_open = op, ... in operands
        self.operands = [each if isinstance(each, Pattern) else Number(each) for each in operands if each is not ...]
        self._spelled_as = ("Mul", "Div", "Reciprocal") if op in ("Mul", "Div") else (op,)

    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        node = operand.producer if isinstance(operand, Tensor) else None
        if not node or node.op not in self._spelled_as or found.get(self, node) is not node:
            return
        for operands in _spellings(node, self.op):
            fits = len(operands) >= len(self.operands) if self.is_open else len(operands) == len(self.operands)
            matches = [found] if fits else []
            for pattern, each in zip(self.operands, operands, strict=False):
                if not (matches := [more for so_far in matches for more in pattern.matches(each, so_far, slack)]):
                    break
            for complete in matches:
                yield complete | {self: node}


@dataclass(eq=False)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def matches(self, operand: Operand, found: Match, slack: float) -> Iterator[Match]:
        yield from self.first.matches(operand, found, slack)
        yield from self.second.matches(operand, found, slack)


NOTHING = Op("")


def product(a: Pattern, b: Pattern, factor: float) -> Pattern:
    """In any grouping."""
    return (a * b) * factor | (a * factor) * b | a * (b * factor)


def match(pattern: Pattern, tensor: Tensor) -> "Match | None":
    return next(pattern.matches(tensor, {}, _slack(tensor.fact.dtype)), None)


@cache
def _slack(dtype: int) -> float:
    return max(3e-6, epsilon(Fact(dtype).numpy_type)) if dtype in REALS else 0.0


def matched_nodes(found: Match) -> list[Node]:
    """Producers first."""
    return list(dict.fromkeys(each for each in found.values() if isinstance(each, Node)))


def _spellings(node: Node, op: str) -> Iterator[list[Operand]]:
    """The ways in which a node can be read as this operator."""
    ranks = [1 if tensor.fact.shape is None else len(tensor.fact.shape) for tensor in node.operands if tensor.is_data]
    operands: list[Operand] = [
        tensor if tensor.scalar is None or len(tensor.fact.dims) > max(ranks, default=0) else tensor.scalar
        for tensor in node.operands
    ]
    if node.op == "Clip":  # its bounds were once attributes
        operands += [node.attributes[name] for name in ("min", "max") if name in node.attributes]
    own = "Div" if node.op == "Reciprocal" else node.op
    operands = [1.0, *operands] if node.op == "Reciprocal" else operands
    for order in (operands, operands[::-1]) if own in ("Add", "Mul") else (operands,):
        if own == op:
            yield order
        elif not isinstance(order[1], Tensor) and order[1]:
            yield from ([order[0], 1 / order[1]], *([[1 / order[1], order[0]]] if op == "Mul" else ()))
