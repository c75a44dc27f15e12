"""Make the sizes of inputs fixed, and declare the shapes that follow."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from numbers import Integral

from onnx import ModelProto, TensorShapeProto, ValueInfoProto, helper

from dbb_onnx.checks.given import named, required_inputs
from dbb_onnx.errors import InputError
from dbb_onnx.graph import Graph
from dbb_onnx.graph.context import check_input_shapes

FixedShapes = Mapping[str, Sequence[int] | int]  # the shape of an input, or the value of a named size


def with_fixed_shapes(model: ModelProto, wanted: FixedShapes) -> ModelProto:
    if not wanted:
        return model
    model = deepcopy(model)
    inputs = {value.name: value.type for value in required_inputs(model)}
    dims = [dim for declared in inputs.values() for dim in declared.tensor_type.shape.dim]
    size_names = sorted({dim.dim_param for dim in dims} - {""})
    shapes = {}
    for name, given in named(wanted, model).items():
        sizes = _checked(name, given)
        if name in inputs and inputs[name].HasField("tensor_type"):
            shapes[name] = sizes
        elif name in size_names and len(sizes) == 1:
            for dim in (dim for dim in dims if dim.dim_param == name):
                dim.dim_value = sizes[0]
        elif name in size_names:
            raise InputError(f"'{name}' is one size, so give it one number, as in {name}={sizes[0]}.")
        else:
            raise InputError(
                f"The model has no tensor input or size named '{name}' to fix; its inputs are "
                f"{', '.join(list(inputs)[:8])}, and its named sizes are {', '.join(size_names[:8]) or 'none'}."
            )
    check_input_shapes(model.graph, shapes)
    for name, shape in shapes.items():
        inputs[name].CopyFrom(helper.make_tensor_type_proto(inputs[name].tensor_type.elem_type, shape))
    return model


def _checked(name: str, given: Sequence[int] | int) -> list[int]:
    sizes = list(given) if hasattr(given, "__iter__") else [given]
    if not sizes or not all(isinstance(size, Integral) and 0 < int(size) < 2**63 for size in sizes):
        raise InputError(f"The sizes to fix for '{name}' must be whole numbers above zero.")
    return [int(size) for size in sizes]


def declare_outputs(model: ModelProto, graph: Graph) -> None:
    """In place. A size that `graph` does not know stays as it was declared."""
    for value in model.graph.output:
        shape = graph.tensors[value.name].fact.shape
        if shape is None or not value.type.HasField("tensor_type"):
            continue
        declared = value.type.tensor_type.shape
        if len(declared.dim) != len(shape):
            declared.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension() for _ in shape]))
        declared.SetInParent()
        for dim, size in zip(declared.dim, shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size


def spelled(values: Sequence[ValueInfoProto]) -> str:
    """Such as "x=1,3,height,width"."""
    words = []
    for value in values[:4]:
        dims = [str(dim.dim_param or max(dim.dim_value, 0) or "?") for dim in value.type.tensor_type.shape.dim]
        words.append(f"{value.name}={','.join(dims)}" if dims else value.name)
    return " ".join(words) + (f" and {len(values) - 4} more" if len(values) > 4 else "")
