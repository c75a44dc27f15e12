"""The inputs and shapes that the user gives."""

import os
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from dbb_onnx.algebra import Array, guess, is_static
from dbb_onnx.errors import InputError
from dbb_onnx.files.arrays import read_arrays
from dbb_onnx.graph import REALS, InputShapes
from dbb_onnx.graph.facts import input_fact

T = TypeVar("T")
Feed: TypeAlias = dict[str, Array]
Inputs: TypeAlias = Mapping[str, Array] | Array | str | os.PathLike[str]


def named(values: Mapping[str, T], model: ModelProto) -> dict[str, T]:
    """A value with no name is for the model's only input."""
    names = [value.name for value in required_inputs(model)]
    if "" in values and len(names) != 1:
        raise InputError(
            f"The model has {len(names)} inputs ({', '.join(names[:8])}), so say by name which one is meant."
        )
    return {name or names[0]: value for name, value in values.items()}


def read_inputs(inputs: Inputs | None, model: ModelProto) -> Feed:
    """The user's arrays, in the types that the model declares."""
    if isinstance(inputs, str | os.PathLike):
        inputs = read_arrays(inputs)
    given = {"": inputs} if isinstance(inputs, np.ndarray) else inputs or {}
    arrays = {name: np.asarray(array) for name, array in named(given, model).items()}
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for name, array in arrays.items():
        if types.get(name, TensorProto.UNDEFINED) not in (TensorProto.UNDEFINED, TensorProto.STRING):
            dtype = helper.tensor_dtype_to_np_dtype(types[name])
            if not np.can_cast(array.dtype, np.float64 if types[name] in REALS else dtype, "same_kind"):
                raise InputError(f"Input '{name}' is {dtype}, but the data given for it is {array.dtype}.")
            arrays[name] = array.astype(dtype, copy=False)
    return arrays


def required_inputs(model: ModelProto) -> list[ValueInfoProto]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in defaults]


def fixed_in_second(first: ModelProto, second: ModelProto) -> InputShapes:
    """The shapes of inputs that the first model leaves open and the second does not."""
    theirs = {value.name: input_fact(value.type).shape or () for value in required_inputs(second)}
    shapes = {}
    for value in required_inputs(first):
        own, other = input_fact(value.type).shape or (), theirs.get(value.name, ())
        if (
            is_static(other)
            and len(own) == len(other) > 0
            and all(a == b or not isinstance(a, int) for a, b in zip(own, other, strict=True))
        ):
            shapes[value.name] = list(map(guess, other))
    return shapes
