"""One node as an older opset spells it. The schemas tell most: an operand that was an attribute, or a new default."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, defs, helper, numpy_helper

from dbb_onnx.algebra.size import quotient
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph import Node, operators
from dbb_onnx.graph.operators import REDUCTIONS

Attributes = dict[str, Any]

FORMER_NAMES = {"constant_value": "value", "K": "k"}
NEUTRAL = {"steps": 1, "dilations": 1, "training_mode": 0}  # for those that have no default in their schema
IMMATERIAL = ("saturate", "round_mode", "stash_type", "seed")  # for types and modes that the older opset lacks anyway
NEWER_VALUES = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}  # of modes and reductions
NEGATIVE_AXES, CARRIED_SEQUENCES = 11, 13  # the opsets that brought them


def respelled(node: Node, opset: int) -> NodeProto:
    """Raises `Refusal` if no one node of that opset does the same."""
    old, new = operators.schema(node.kind, node.context.opset), operators.schema(node.kind, opset)
    if old is None or new is None or new.deprecated:
        raise Refusal(f"it has no {node.kind}")
    if old.since_version == new.since_version:
        return node.current_proto()
    attributes = _defaults(old) | node.attributes
    count = min(node.arity, new.max_input)
    for at in (at for at in range(count, node.arity) if node.operand(at)):
        if not node.inputs[at].fact.constant:
            raise Refusal(f"its '{old.inputs[at].name}' is computed, and has to be a constant there")
        attributes[FORMER_NAMES.get(old.inputs[at].name, old.inputs[at].name)] = node.inputs[at].value()
    inputs = [tensor.name for tensor in node.operands[:count]]
    since, adapt = _CHANGES.get(node.kind, (0, None))
    if adapt and opset < since <= node.context.opset:
        adapt(node, attributes, opset)
    if (node.kind, new.since_version) == ("Resize", 10):
        inputs = [node.inputs[0].name, attributes.pop("scales")]
    else:
        _check_operands(node, inputs, new, opset)
    proto = NodeProto()
    proto.CopyFrom(node.current_proto())
    proto.input[:] = inputs
    del proto.attribute[:]
    proto.attribute.extend(filter(None, (_attribute(node, *item, new, opset) for item in attributes.items())))
    return proto


def _defaults(schema: defs.OpSchema) -> Attributes:
    values = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    return {
        n: v.s.decode() if v.type == AttributeProto.STRING else helper.get_attribute_value(v) for n, v in values.items()
    }


def _check_operands(node: Node, inputs: list[str], new: defs.OpSchema, opset: int) -> None:
    required = (
        name for name, formal in zip(inputs, new.inputs, strict=False) if formal.option != formal.option.Optional
    )
    if len(inputs) < new.min_input or not all(required) or len(node.outputs) > new.max_output:
        raise Refusal("it has other operands or results there")
    results = (value for body in protos.bodies(node.proto) for value in body.output)
    if opset < CARRIED_SEQUENCES and any(value.type.HasField("sequence_type") for value in results):
        raise Refusal("it gives no sequences there")
    formals, bound = operators.operand_types(node.kind, opset), dict[str, int]()
    for at, tensor in enumerate(node.operands[: len(inputs)] if not node.has_bodies else ()):
        variable, allowed = formals[min(at, len(formals) - 1)]
        if (dtype := tensor.fact.dtype) and (dtype not in allowed or dtype != bound.setdefault(variable, dtype)):
            raise Refusal(f"it takes no {tensor.fact.numpy_type} for '{tensor.name}' there")


def _attribute(node: Node, name: str, value: Any, new: defs.OpSchema, opset: int) -> AttributeProto | None:
    """None for one that can be left out."""
    if name not in new.attributes:
        old = operators.schema(node.kind, node.context.opset)
        harmless = (NEUTRAL | (_defaults(old) if old else {})).get(name)
        if name in IMMATERIAL or all(each == harmless for each in np.ravel(value).tolist()):
            return None
        raise Refusal(f"it has no '{name}' there")
    if isinstance(value, str) and NEWER_VALUES.get(value, 0) > opset:
        raise Refusal(f"its {name} cannot be '{value}' there")
    if name in ("axis", "axes") and opset < NEGATIVE_AXES and np.min(value, initial=0) < 0:
        rank = len((node.outputs if node.op == "Unsqueeze" else node.inputs)[0].fact.dims)
        value = np.mod(value, rank)
    kind = int(new.attributes[name].type)  # type: ignore[call-overload]
    if isinstance(value, np.ndarray | np.generic):
        numbers = (
            np.ravel(value).astype(np.int64 if kind in (AttributeProto.INT, AttributeProto.INTS) else float).tolist()
        )
        value = numbers if kind in (AttributeProto.INTS, AttributeProto.FLOATS) else numbers[0]
    if name not in node.attributes and _defaults(new).get(name) == value:
        return None
    return helper.make_attribute(name, value, attr_type=kind)


def _softmax(node: Node, attributes: Attributes, opset: int) -> None:
    """It once worked on all axes from its own on."""
    if attributes["axis"] != -1 and set(node.inputs[0].fact.dims[attributes["axis"] :][1:]) - {1}:
        raise Refusal("it works only on the last axes there")


def _reshape(node: Node, attributes: Attributes, opset: int) -> None:
    target = node.inputs[1].fact
    if attributes.pop("allowzero") and target.is_small and 0 in target.symbolic_value().tolist():
        raise Refusal("a size of 0 means the input's size there")


def _reduction(node: Node, attributes: Attributes, opset: int) -> None:
    if node.operand(1):
        del attributes["noop_with_empty_axes"]


def _split(node: Node, attributes: Attributes, opset: int) -> None:
    if (count := attributes.pop("num_outputs", None)) and quotient(
        node.inputs[0].fact.dims[attributes["axis"]], count
    ) is None:
        raise Refusal("its parts have to be equal there")


def _constant(node: Node, attributes: Attributes, opset: int) -> None:
    if "value" not in attributes:
        attributes.clear()
        attributes["value"] = numpy_helper.from_array(node.outputs[0].value())


def _resize(node: Node, attributes: Attributes, opset: int) -> None:
    is_nearest, scales = attributes["mode"] == "nearest", node.operand(2)
    is_old = attributes["coordinate_transformation_mode"] == "asymmetric" and attributes["mode"] != "cubic"
    if not (is_old and scales and not node.operand(3) and (not is_nearest or attributes["nearest_mode"] == "floor")):
        raise Refusal("it has fewer ways to sample there")
    if is_nearest and scales.value().min() < 1:
        raise Refusal("it picks other pixels when it shrinks there")
    for name in ("coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "roi"):
        attributes.pop(name, None)
    attributes["scales"] = scales.name


def _grid_sample(node: Node, attributes: Attributes, opset: int) -> None:
    if len(node.inputs[0].fact.dims) != 4:
        raise Refusal("it takes only images there")
    attributes["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(attributes["mode"], attributes["mode"])


def _roi_align(node: Node, attributes: Attributes, opset: int) -> None:
    if attributes.pop("coordinate_transformation_mode") != "output_half_pixel":
        raise Refusal("it samples half a pixel further on there")


def _quantizing(node: Node, attributes: Attributes, opset: int) -> None:
    if node.inputs[1].fact.shape not in ((), (1,)):
        raise Refusal("it has one scale for all channels there")
    del attributes["axis"]


def _unlike(node: Node, attributes: Attributes, opset: int) -> None:
    raise Refusal("its operands mean something else there")


# Where the schemas do not tell all: the opset that brought the change, and a function that takes it back.
_CHANGES: dict[str, tuple[int, Callable[[Node, Attributes, int], None]]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    **dict.fromkeys(REDUCTIONS, (18, _reduction)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (13, _quantizing)),
    "ReduceSum": (13, _reduction),
    "Reshape": (14, _reshape),
    "Split": (18, _split),
    "Constant": (12, _constant),
    "Resize": (11, _resize),
    "GridSample": (20, _grid_sample),
    "RoiAlign": (16, _roi_align),
    "GroupNormalization": (21, _unlike),
    "Scan": (9, _unlike),
    "DFT": (20, lambda node, attributes, opset: attributes.update({"axis": -2} | attributes)),
}
