"""Facts about a node's outputs from facts about its inputs, one node at a time.

Shapes recorded in the file are not trusted: they go stale when someone edits the inputs.
"""

from collections.abc import Hashable
from contextlib import suppress
from math import prod

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from dbb_onnx import limits
from dbb_onnx.algebra.lazy import Lazy
from dbb_onnx.algebra.size import Dim, Shape, Size, disputed, is_static, product, unknown
from dbb_onnx.errors import Disputed, InputError, Refusal
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import operators
from dbb_onnx.graph.constants import MISFITS, NEVER_FOLDED, evaluate_sizes, evaluator, is_quick
from dbb_onnx.graph.facts import INDICES, PLAIN, READABLE, SMALL, Fact
from dbb_onnx.graph.nodes import UNKNOWN, Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS
from dbb_onnx.graph.shapes import SHAPE_RULES
from dbb_onnx.graph.validity import Invalid, check_operands

# Their results can be of any size, however small their operands.
_GROWING = frozenset({"ConstantOfShape", "Expand", "Pad", "Range", "Tile"})
_SIZED_BY_VALUES = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class Inference:
    def __init__(self, opset: int, storage: Storage) -> None:
        self.opset, self.storage = opset, storage
        self.has_disputes = False  # ONNX's inference is wrong about some size in this model
        self._answers: dict[Hashable, list[Fact]] = {}
        self._interned: dict[tuple[int, Shape | None], Fact] = {}

    def stored(self, tensor: TensorProto) -> Fact:
        shape = tuple(tensor.dims)
        if tensor.data_type not in READABLE or not self.storage.can_read(tensor):
            return Fact(tensor.data_type, shape)
        return Fact(tensor.data_type, shape, Lazy(self.storage.read, tensor, keep=prod(shape) <= SMALL))

    def outputs(self, node: Node) -> list[Fact]:
        if node.is_custom or node.has_bodies:
            return [UNKNOWN] * len(node.outputs)
        if node.obstacle:
            self._check_arity(node)
            return [UNKNOWN] * len(node.outputs)
        attributes = node.proto.attribute
        if node.op == "Constant" and attributes and prod(attributes[0].t.dims) > SMALL:
            return [self.stored(attributes[0].t)]
        facts = [tensor.fact for tensor in node.inputs]
        given = [tensor.fact if tensor.name else None for tensor in node.inputs]
        key = (node.op, len(node.outputs), *given, *[attribute.SerializeToString() for attribute in attributes])
        if answer := self._answers.get(key):
            return answer
        try:
            answer = [self._intern(fact) for fact in self._work_out(node)]
        except Invalid as why:
            node.obstacle = why.with_traceback(None)
            return [UNKNOWN] * len(node.outputs)
        # A size that was made up for this node says nothing about the next one like it.
        if _symbols(answer) <= _symbols(facts):
            self._answers[key] = answer
        return answer

    def _intern(self, fact: Fact) -> Fact:
        return fact if fact.is_known else self._interned.setdefault((fact.dtype, fact.shape), fact)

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
        if node.op == "Squeeze" and (node.attributes.get("axes") == [] or (0,) in [f.shape for f in operands[1:]]):
            self.has_disputes = True  # onnxruntime drops every axis of size one, and ONNX none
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

        facts = self._by_rule(node) or self._by_onnx(node)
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
        if schema := operators.schema(node.op, self.opset):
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
        return self._by_onnx(node)[0]

    def _by_rule(self, node: Node) -> list[Fact] | None:
        if node.op not in SHAPE_RULES:
            return None
        try:
            shape = SHAPE_RULES[node.op](node)
            dtype = node.inputs[1 if node.op == "Where" else 0].fact.dtype
            if node.op in operators.COMPARISONS:
                dtype = TensorProto.BOOL
            elif node.op == "ConstantOfShape":
                dtype = node.attributes["value"].data_type if node.attributes else TensorProto.FLOAT
        except Disputed:
            shape, dtype = tuple(map(disputed, node.inputs[0].fact.dims)), node.inputs[0].fact.dtype
        except Refusal:
            return None
        except MISFITS as error:
            raise Invalid(error) from error
        self.has_disputes |= any(isinstance(dim, Size) and dim.symbol.is_disputed for dim in shape)
        if any(isinstance(dim, int) and dim < 0 for dim in shape):
            return None
        return [Fact(dtype, shape), *(self._by_onnx(node)[1:] if len(node.outputs) > 1 else ())]

    def _by_onnx(self, node: Node) -> list[Fact]:
        names: dict[Size, str] = {}
        types, data = {}, {}
        proto = NodeProto(input=[t.name for t in node.operands], output=[t.name for t in node.outputs])
        protos.copy_fields(node.proto, proto, {"input", "output", "domain", "name", "doc_string"})
        try:
            for tensor in (tensor for tensor in node.operands if tensor.name):
                fact = tensor.fact
                dims = [names.setdefault(d, f"d{len(names)}") if isinstance(d, Size) else d for d in fact.shape or ()]
                types[tensor.name] = helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else dims)
                if fact.constant and fact.elements <= (SMALL if fact.dtype in INDICES else 8):
                    data[tensor.name] = numpy_helper.from_array(fact.value())
            found = shape_inference.infer_node_outputs(
                defs.get_schema(node.op, self.opset),
                proto,
                types,
                data,
                opset_imports=[helper.make_opsetid("", self.opset)],
            )
        except (shape_inference.InferenceError, checker.ValidationError) as error:
            if all(tensor.fact.dtype for tensor in node.operands if tensor.name):  # else that is what it objects to
                raise Invalid(str(error).partition("\n")[0]) from error
            return [UNKNOWN] * len(node.outputs)
        except (Refusal, RuntimeError, ValueError):
            return [UNKNOWN] * len(node.outputs)
        sizes = {name: size for size, name in names.items()}
        return [_decode(found.get(tensor.name, TypeProto()), sizes) for tensor in node.outputs]


def _is_readable(fact: Fact) -> bool:
    return fact.shape is not None and is_static(fact.shape) and fact.dtype in READABLE


def _decode(found: TypeProto, sizes: dict[str, Size]) -> Fact:
    tensor = found.tensor_type
    if not tensor.HasField("shape"):
        return Fact(tensor.elem_type)
    dims: list[Dim] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else sizes.get(dim.dim_param) or unknown()
        for dim in tensor.shape.dim
    ]
    return Fact(tensor.elem_type, tuple(dims))


def _symbols(facts: list[Fact]) -> set[object]:
    found: set[object] = set()
    for fact in facts:
        if fact.constant is None:
            dims = (fact.shape or ()) if fact.sizes is None else fact.sizes.flat
            found.update(dim.symbol for dim in dims if isinstance(dim, Size))
    return found
