"""Convert to an older opset. A node that has no spelling there is first written as others, in its own opset."""

from collections.abc import Callable
from math import sqrt

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from dbb_onnx.convert.opsets.raising import check_valid, least_ir_version
from dbb_onnx.convert.opsets.respelling import respelled
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Builder, Graph, Node, operators
from dbb_onnx.graph.axes import pad_amounts
from dbb_onnx.graph.flat import all_nodes, flattened
from dbb_onnx.graph.functions import Functions
from dbb_onnx.graph.operators import REDUCTIONS

Replacements = dict[str, tuple[str, ...]]  # for a node, those that take its place
Adapter = Callable[[Node, Builder], list[str] | None]  # gives the new results, or None if it has no other way


def lowered(model: ModelProto, storage: Storage, opset: int) -> tuple[ModelProto, Replacements]:
    graph, replacements = Graph.of(flattened(model, storage), storage), Replacements()
    while _replace_newer(graph, opset, replacements):
        graph.infer_all()
    result = graph.to_model()
    nodes = [node for node in all_nodes(Graph.of(result, storage)) if not node.is_custom]
    for node, proto in [(node, respelled(node, opset)) for node in nodes if not node.has_bodies]:
        if proto is not node.proto:
            node.proto.CopyFrom(proto)
    domains = {node.domain for graph in protos.all_graphs(result) for node in graph.node} - {*protos.STANDARD_DOMAINS}
    del result.opset_import[:]
    result.opset_import.extend(
        [helper.make_opsetid("", opset), *(o for o in model.opset_import if o.domain in domains)]
    )
    result.ir_version = min(model.ir_version, least_ir_version(result))
    check_valid(result, model, storage)
    return result, replacements


def _replace_newer(graph: Graph, opset: int, replacements: Replacements) -> bool:
    changed = graph.rewrite_bodies(lambda body: _replace_newer(body, opset, replacements))
    for node in [node for node in graph.nodes if not node.is_custom]:
        try:
            respelled(node, opset) if node.is_attached else None
        except Refusal as refusal:
            build = Builder(graph, next(tensor for tensor in node.outputs if tensor.name), [node])
            if not (results := _otherwise(node, build)):
                label = next((old for old, new in replacements.items() if node.label in new), node.label)
                raise InputError(
                    f"Cannot convert {node.kind} '{label}' to opset {opset}: {refusal.reason}; "
                    "choose a newer opset, or cut the graph before that node."
                ) from None
            replacements[node.label] = tuple(each.label for each in build.nodes)
            graph.apply([build.finish({old: new for old, new in zip(node.outputs, results, strict=False) if old.name})])
            changed = True
    return changed


def _otherwise(node: Node, build: Builder) -> list[str] | None:
    try:
        return (_ADAPTERS[node.op](node, build) if node.op in _ADAPTERS else None) or _function_body(node, build)
    except Refusal:  # a rank or a constant is not known
        return None


def _function_body(node: Node, build: Builder) -> list[str] | None:
    """As the specification defines the operator."""
    schema, call = operators.schema(node.kind, build.opset), NodeProto()
    call.CopyFrom(node.current_proto())
    call.output[:] = [name and node.context.fresh_name(name) for name in call.output]
    if schema and (versions := [v for v in schema.context_dependent_function_opset_versions if v <= build.opset]):  # type: ignore[attr-defined]
        types = [_type(tensor.fact.dtype, tensor.shape).SerializeToString() for tensor in node.operands]
        body = schema.get_context_dependent_function_with_opset_version(max(versions), call.SerializeToString(), types)  # type: ignore[attr-defined]
    elif schema and schema.has_function:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(build.opset)  # type: ignore[attr-defined]
    else:
        return None
    function, opsets = FunctionProto.FromString(body), node.context.model.opset_import
    function.name, function.domain = call.op_type, call.domain
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    del function.opset_import[:]
    function.opset_import.extend(opsets)
    nodes = Functions(ModelProto(functions=[function], opset_import=opsets), node.context.fresh_name).expand(call)
    for inner in nodes or ():
        build.add(inner, is_named=True)
    return list(call.output) if nodes else None


def _type(dtype: int, shape: list[int | str] | None) -> TypeProto:
    return helper.make_tensor_type_proto(dtype, shape) if dtype else TypeProto()


def _number(node: Node, build: Builder, value: float) -> str:
    return build.constant("number", np.array(value, node.inputs[0].fact.numpy_type))


def _softmax(node: Node, build: Builder) -> list[str]:
    perm, axis = list(range(len(node.inputs[0].fact.dims))), node.attributes["axis"]
    perm[axis], perm[-1] = perm[-1], perm[axis]
    last = build.node(node.op, build.node("Transpose", node.inputs[0].name, perm=perm), axis=-1)
    return [build.node("Transpose", last, perm=perm)]


def _layer_norm(node: Node, build: Builder) -> list[str] | None:
    """In the spelling that runtimes fuse. The specification's subtracts two large sums, which loses digits."""
    if any(tensor.name for tensor in node.outputs[1:]):
        return None
    data, axis = node.inputs[0], node.attributes.get("axis", -1)
    axes = list(range(axis if axis < 0 else axis - len(data.fact.dims), 0))
    is_narrow = data.fact.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    x = build.node("Cast", data.name, to=TensorProto.FLOAT) if is_narrow else data.name
    two, epsilon = (
        build.constant("number", np.array(value, build[x].fact.numpy_type))
        for value in (2, node.attributes.get("epsilon", 1e-5))
    )
    centred = build.node("Sub", x, build.with_axes("ReduceMean", x, axes))
    variance = build.with_axes("ReduceMean", build.node("Pow", centred, two), axes)
    normal = build.node("Div", centred, build.node("Sqrt", build.node("Add", variance, epsilon)))
    normal = build.node("Cast", normal, to=data.fact.dtype) if is_narrow else normal
    scaled = build.node("Mul", normal, node.inputs[1].name)
    return [build.node("Add", scaled, bias.name) if (bias := node.operand(2)) else scaled]


def _gelu(node: Node, build: Builder) -> list[str] | None:
    """In the spelling that runtimes fuse."""
    if node.attributes.get("approximate", "none") != "none":
        return None
    erf = build.node("Erf", build.node("Div", x := node.inputs[0].name, _number(node, build, sqrt(2))))
    doubled = build.node("Mul", x, build.node("Add", erf, _number(node, build, 1)))
    return [build.node("Mul", doubled, _number(node, build, 0.5))]


def _shape(node: Node, build: Builder) -> list[str]:
    bounds = node.attributes.get("start", 0), node.attributes.get("end", 2**31), 1
    return [build.slice(build.node("Shape", node.inputs[0].name), {0: bounds})]


def _size_of(build: Builder, data: str, axis: int) -> str:
    return build.node("Gather", build.node("Shape", data), build.indices("axis", axis))


def _split(node: Node, build: Builder) -> list[str]:
    """Where the sizes of the parts are not constants, as Slices."""
    data, axis, count = node.inputs[0].name, node.attributes.get("axis", 0), len(node.outputs)
    if not node.operand(1) and isinstance(length := node.inputs[0].fact.dims[axis], int):
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-length // count), length))
        return build.split(data, axis, sizes.tolist())
    if node.operand(1):
        parts = [build.node("Gather", node.inputs[1].name, build.indices("part", [at])) for at in range(count)]
    else:
        more = build.node("Add", build.sizes([(data, axis)]), build.indices("more", count - 1))
        parts = [build.node("Div", more, build.indices("count", count))] * count
    edges = [build.indices("start", [0])]
    for part in parts:
        edges.append(build.node("Add", edges[-1], part))
    return [build.node("Slice", data, *edges[at : at + 2], build.indices("axis", [axis])) for at in range(count)]


def _pad(node: Node, build: Builder) -> list[str] | None:
    if not node.operand(3):
        return None
    pads = build.indices("pads", np.transpose(pad_amounts(node)).ravel())
    return [build.node("Pad", node.inputs[0].name, pads, node.inputs[2].name, **node.attributes)]


def _resize(node: Node, build: Builder) -> list[str] | None:
    """With an entry for every axis, and with the empty operands that were once required."""
    attributes, dims, sizes = dict(node.attributes), node.inputs[0].fact.dims, node.operand(3)
    given, empty = sizes or node.inputs[2], build.constant("empty", np.zeros(0, np.float32))
    name, roi = given.name, (node.operand(1) or build[empty]).name
    if axes := attributes.pop("axes", None):
        if roi != empty or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        others = build.node("Shape", node.inputs[0].name) if sizes else build.constant("ones", np.ones(len(dims), "f"))
        places = [
            len(dims) + np.mod(axes, len(dims)).tolist().index(at) if at in np.mod(axes, len(dims)) else at
            for at in range(len(dims))
        ]
        name = build.node("Gather", build.node("Concat", others, name, axis=0), build.indices("places", places))
    elif all(tensor.name for tensor in node.operands[:3]):
        return None
    return [build.node("Resize", node.inputs[0].name, roi, *([empty, name] if sizes else [name]), **attributes)]


def _gemm(node: Node, build: Builder) -> list[str] | None:
    if node.operand(2):
        return None
    zero = build.constant("bias", np.zeros(1, node.inputs[0].fact.numpy_type))
    return [build.node("Gemm", node.inputs[0].name, node.inputs[1].name, zero, **node.attributes)]


def _trilu(node: Node, build: Builder) -> list[str]:
    data, zero, one = node.inputs[0].name, build.indices("zero", 0), build.indices("one", 1)
    rows, columns = (build.node("Range", zero, _size_of(build, data, axis), one) for axis in (-2, -1))
    diagonal = build.node("Add", build.with_axes("Unsqueeze", rows, [1]), (node.operand(1) or build[zero]).name)
    is_outside = build.node("Less" if node.attributes.get("upper", 1) else "Greater", columns, diagonal)
    if node.inputs[0].fact.dtype == TensorProto.BOOL:
        return [build.node("And", build.node("Not", is_outside), data)]
    return [build.node("Where", is_outside, _number(node, build, 0), data)]


def _extreme(node: Node, build: Builder) -> list[str] | None:
    """Min, Max and Clip once took no integers."""
    if node.inputs[0].fact.dtype not in (TensorProto.INT64, TensorProto.INT32):
        return None
    result, tests = node.inputs[0].name, {"Min": ["Less"], "Max": ["Greater"], "Clip": ["Greater", "Less"]}[node.op]
    for at, bound in enumerate(node.operands[1:]):
        if bound.name:
            result = build.node("Where", build.node(tests[at % len(tests)], bound.name, result), bound.name, result)
    return [result]


def _power(node: Node, build: Builder) -> list[str] | None:
    base, exponent = node.inputs
    if base.fact.dtype == exponent.fact.dtype or base.fact.numpy_type.kind != "f":
        return None
    return [build.node("Pow", base.name, build.node("Cast", exponent.name, to=base.fact.dtype))]


def _cast_like(node: Node, build: Builder) -> list[str] | None:
    return [build.node("Cast", node.inputs[0].name, to=dtype)] if (dtype := node.inputs[1].fact.dtype) else None


def _reduction(node: Node, build: Builder) -> list[str] | None:
    """One that reduces nothing goes, and booleans are reduced as integers."""
    if node.attributes.get("noop_with_empty_axes") and not node.operand(1):
        return [node.inputs[0].name] if node.op in ("ReduceSum", "ReduceMean", "ReduceMin", "ReduceMax") else None
    if node.inputs[0].fact.dtype != TensorProto.BOOL:
        return None
    numbers = build.node("Cast", node.inputs[0].name, to=TensorProto.INT32)
    return [build.node("Cast", build.again(node, {node.inputs[0].name: numbers}), to=TensorProto.BOOL)]


_ADAPTERS: dict[str, Adapter] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("Min", "Max", "Clip"), _extreme),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "Pad": _pad,
    "Pow": _power,
    "Resize": _resize,
    "Shape": _shape,
    "Split": _split,
    "Trilu": _trilu,
}
