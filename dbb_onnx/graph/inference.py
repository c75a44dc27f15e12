"""Facts about a node's outputs from facts about its inputs, one node at a time.

Shapes recorded in the file are not trusted: they go stale when someone edits the inputs.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from math import prod

import numpy as np
from onnx import TensorProto

from dbb_onnx import limits
from dbb_onnx.algebra import Lazy
from dbb_onnx.algebra.size import (
    Dim,
    Shape,
    Size,
    is_static,
    least,
    made_by,
    newest_unknown,
    next_serial,
    product,
    require,
)
from dbb_onnx.algebra.size_functions import divide, unless_zero
from dbb_onnx.errors import Disputed, InputError, Refusal
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import onnx_inference, operators
from dbb_onnx.graph.concrete import demands
from dbb_onnx.graph.constants import MISFITS, NEVER_FOLDED, evaluator, is_quick
from dbb_onnx.graph.contrib import contrib_facts, is_contrib
from dbb_onnx.graph.facts import INDICES, PLAIN, READABLE, SMALL, Fact, of_rank
from dbb_onnx.graph.nodes import UNKNOWN, Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS
from dbb_onnx.graph.sequences import SEQUENCE_RULES
from dbb_onnx.graph.shapes import SHAPE_RULES
from dbb_onnx.graph.size_values import evaluate_sizes
from dbb_onnx.graph.validity import Invalid, check_operands

# ONNX's inference is wrong about these in places, or stricter than onnxruntime, so its answer is held against ours.
_CONTESTED = frozenset(
    {"ConvTranspose", "AveragePool", "MaxPool", "LpPool", "Resize", "Upsample", "Range", "Einsum", "PRelu"}
)
# Their results can be of any size, however small their operands.
_GROWING = frozenset({"ConstantOfShape", "Expand", "Pad", "Range", "Tile"})
_SIZED_BY_VALUES = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class Inference:
    def __init__(self, opset: int, storage: Storage) -> None:
        self.opset, self.storage = opset, storage
        self.lessons = 0  # how often a size has turned out to have a minimum, after which more can be proved
        self._answers: dict[Hashable, list[Fact]] = {}
        self._interned: dict[tuple[int, Shape | None], Fact] = {}

    def stored(self, tensor: TensorProto) -> Fact:
        shape = tuple(tensor.dims)
        if tensor.data_type not in READABLE or not self.storage.can_read(tensor):
            return Fact(tensor.data_type, shape)
        return Fact(tensor.data_type, shape, Lazy(self.storage.read, tensor, keep=prod(shape) <= SMALL))

    def outputs(self, node: Node) -> list[Fact]:
        if node.is_custom or node.has_bodies or is_contrib(node):
            return contrib_facts(node)
        if node.obstacle:
            self._check_arity(node)
            return [UNKNOWN] * len(node.outputs)
        attributes = node.proto.attribute
        if node.op == "Constant" and attributes and prod(attributes[0].t.dims) > SMALL:
            return [self.stored(attributes[0].t)]
        given = [tensor.fact if tensor.name else None for tensor in node.inputs]
        key = (node.op, len(node.outputs), *given, *[attribute.SerializeToString() for attribute in attributes])
        if answer := self._answers.get(key):
            return answer
        start, node.is_disputed = next_serial(), False
        try:
            answer = [self._intern(fact) for fact in self._work_out(node)]
        except Invalid as why:
            node.obstruct(why.with_traceback(None))
            return [UNKNOWN] * len(node.outputs)
        # A size that was made up for this node says nothing about the next one like it.
        if not node.is_disputed and all(newest_unknown((fact.item or fact).shape or ()) < start for fact in answer):
            self._answers[key] = answer
        return answer

    def learn(self, node: Node) -> None:
        """From a node that every run goes through: sizes at which it would fail need not be allowed for."""
        learned = [size for size in _never_zero(node) if require(size, 1)]
        if learned:
            self.lessons += 1
            self._answers.clear()

    def _intern(self, fact: Fact) -> Fact:
        return fact if fact.is_known or fact.item else self._interned.setdefault((fact.dtype, fact.shape), fact)

    def _work_out(self, node: Node) -> list[Fact]:
        self._check_arity(node)
        if node.op == "Constant":
            return [self._constant(node)]
        check_operands(node, self.opset)
        operands = [tensor.fact for tensor in node.operands if tensor.name]
        if node.op == "Shape" and operands[0].shape is not None:
            dims = operands[0].shape[node.attributes.get("start") : node.attributes.get("end")]
            return [Fact.of(np.array(dims, object), TensorProto.INT64)]
        if node.op == "Size" and operands[0].shape is not None:
            return [Fact.of(np.array(product(operands[0].shape), object), TensorProto.INT64)]
        if node.op == "Identity":
            return operands
        if node.op in SEQUENCE_RULES:
            with suppress(Refusal, IndexError):
                return [SEQUENCE_RULES[node.op](node)]
        if node.op == "Squeeze" and (node.attributes.get("axes") == [] or (0,) in [f.shape for f in operands[1:]]):
            node.is_disputed = True  # onnxruntime drops every axis of size one, and ONNX none
            return [Fact(operands[0].dtype)]
        if node.op == "CastLike" and operands[0].constant and {fact.dtype for fact in operands} <= PLAIN:
            data, like = operands
            return [Fact(like.dtype, data.shape, Lazy(NUMPY_OPS["Cast"], data.constant, like.dtype))]

        constant = all(fact.constant for fact in operands) and node.op not in NEVER_FOLDED
        small = all(fact.is_small for fact in operands)
        if constant:
            arguments = [tensor.fact.constant for tensor in node.operands]
            bounded = small and node.op not in _GROWING and prod(max(1, fact.elements) for fact in operands) <= SMALL**2
            if bounded and is_quick(node):
                with suppress(Refusal):  # computing it is quicker than inferring its shape
                    fact = Fact.of(Lazy(evaluator(node, self.opset), *arguments).get())
                    return [fact if fact.dtype in READABLE else Fact(fact.dtype, fact.shape)]

        facts = self._by_rule(node) or onnx_inference.believed(node, self.opset)
        if constant and node.op in _SIZED_BY_VALUES and operands[0].elements <= SMALL**2:
            with suppress(Refusal):
                values = [Lazy(evaluator(node, self.opset, index), *arguments).get() for index in range(len(facts))]
                return list(map(Fact.of, values))
        if constant:
            largest = max([limits.FOLDED_ELEMENTS, *(fact.elements for fact in operands)])
            for index, fact in enumerate(facts):
                if _is_readable(fact) and fact.elements <= largest:
                    compute = evaluator(node, self.opset, index)
                    facts[index] = Fact(fact.dtype, fact.shape, Lazy(compute, *arguments, keep=fact.elements <= SMALL))
        elif (
            small
            and len(facts) == 1
            and _is_readable(fact := facts[0])
            and fact.dtype in INDICES
            and fact.elements <= SMALL
        ):
            return [evaluate_sizes(node, fact.dtype) or fact]
        return facts

    def _check_arity(self, node: Node) -> None:
        """Passes take the operands that an operator requires for granted."""
        if schema := operators.schema(node.kind, self.opset):
            is_variadic = schema.max_input > len(schema.inputs) and not node.has_bodies
            given = all(tensor.name for tensor in node.operands[: None if is_variadic else schema.min_input])
            if not (
                given
                and schema.min_input <= node.arity <= schema.max_input
                and 0 < len(node.outputs) <= schema.max_output
            ):
                raise InputError(f"Node '{node.label}' has too few or too many operands; export the model again.")

    def _constant(self, node: Node) -> Fact:
        for name, value in node.attributes.items():
            if name == "value":
                return self.stored(value)
            if name in _CONSTANT_TYPES:
                return Fact.of(np.array(value, _CONSTANT_TYPES[name]))
        return onnx_inference.believed(node, self.opset)[0]

    def _by_rule(self, node: Node) -> list[Fact] | None:
        if node.op not in SHAPE_RULES:
            return None
        is_contested = node.op in _CONTESTED or (
            node.op == "Concat" and any(0 in (t.fact.shape or ()) for t in node.inputs)
        )
        try:
            fact = Fact(_element_type(node), SHAPE_RULES[node.op](node))
        except Disputed:
            fact, is_contested = of_rank(_element_type(node), node.inputs[0].fact.dims), True
        except Refusal:
            return None
        except MISFITS as error:
            raise Invalid(error) from error
        if any(isinstance(dim, int) and not 0 <= dim < 2**63 for dim in fact.dims):
            raise Invalid("its result would have a negative or endless size")
        if node.op == "Reshape" and 0 in fact.dims and not node.inputs[1].fact.constant:
            node.is_disputed = True  # onnxruntime would put -1 for a lone computed size, which an empty tensor refuses
        if is_contested:
            claim = onnx_inference.claimed(node, self.opset)[0].shape
            node.is_disputed = claim is not None and (
                len(claim) != len(fact.dims)
                or any(isinstance(a, int) and a != b for a, b in zip(claim, fact.dims, strict=True))
            )
        if node.op == "TopK":
            return [fact, Fact(TensorProto.INT64, fact.shape)]
        return [fact, *(onnx_inference.believed(node, self.opset)[1:] if len(node.outputs) > 1 else ())]


def _never_zero(node: Node) -> Iterator[Dim]:
    """Sizes that are above zero if a node runs."""
    if is_static(shape := node.facts[0].shape or ()):
        return
    if node.op in operators.BROADCASTING or node.op == "MatMul":
        yield from _stretched(node)
    if node.op == "Conv":  # which onnxruntime refuses to make empty
        yield from shape[2:]
    elif node.op == "Reshape" and node.inputs[1].fact.is_small and not node.attributes.get("allowzero"):
        target = node.inputs[1].fact.symbolic_value().tolist()
        yield from (size for size, asked in zip(shape, target, strict=True) if -1 in target and asked != -1)
        rank = len(node.inputs[0].fact.shape or target)
        yield from (asked for asked in target[rank:] if least(asked) >= 0)  # a 0 there would have nothing to copy
    elif node.op in operators.BROADCASTING:  # zero cannot be broadcast against what a Reshape copies in its place
        for size, other in (each for pair in demands(node) for each in (pair, pair[::-1])):
            if isinstance(other, Size) and (symbol := other.symbol) and symbol.function is unless_zero:
                yield from [size] if symbol.operands[0] == size and least(other.number + symbol.operands[1]) > 1 else ()


def _stretched(node: Node) -> Iterator[Dim]:
    """A Reshape's -1 that is broadcast against a number above one is not zero, so neither is the tensor's volume."""
    shape, matrix = node.facts[0].shape or (), 2 * (node.op == "MatMul")
    for tensor in node.operands:
        for size, met in list(zip(reversed(tensor.fact.shape or ()), reversed(shape), strict=False))[matrix:]:
            if (symbol := made_by(divide, size)) and isinstance(met, int) and met > 1 and symbol.least >= 0:
                yield symbol.operands[0]


def _element_type(node: Node) -> int:
    """Of the first result of a node that has a shape rule."""
    if node.op in operators.COMPARISONS:
        return TensorProto.BOOL
    if node.op == "ConstantOfShape":
        return int(node.attributes["value"].data_type) if node.attributes else TensorProto.FLOAT
    return node.inputs[1 if node.op == "Where" else 0].fact.dtype


def _is_readable(fact: Fact) -> bool:
    return fact.shape is not None and is_static(fact.shape) and fact.dtype in READABLE
