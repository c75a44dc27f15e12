"""The inputs and shapes that the user gives."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from dbb_onnx.algebra import Array, guess, is_static
from dbb_onnx.algebra.size import Shape
from dbb_onnx.errors import InputError
from dbb_onnx.files.arrays import read_arrays
from dbb_onnx.graph import REALS, InputShapes
from dbb_onnx.graph.facts import input_fact

T = TypeVar("T")
Feed: TypeAlias = dict[str, Array]
Source: TypeAlias = Mapping[str, Array] | Array | str | os.PathLike[str]
Inputs: TypeAlias = Source | Sequence[Source]


def named(values: Mapping[str, T], model: ModelProto) -> dict[str, T]:
    """A value with no name is for the model's only input."""
    names = [value.name for value in required_inputs(model)]
    if "" in values and len(names) != 1:
        raise InputError(
            f"The model has {len(names)} inputs ({', '.join(names[:8])}), so say by name which one is meant."
        )
    return {name or names[0]: value for name, value in values.items()}


def listed(inputs: Inputs | None) -> Sequence[Source]:
    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        return inputs
    return [] if inputs is None else [inputs]


def read_inputs(inputs: Inputs | None, model: ModelProto) -> list[Feed]:
    """The user's samples, in the types that the model declares. One empty sample if there are none."""
    samples = [sample for source in listed(inputs) for sample in _unstacked(_read(source, model), model)]
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise InputError("The samples give different inputs; give the same ones in each.")
    return samples or [{}]


def _unstacked(arrays: Feed, model: ModelProto) -> list[Feed]:
    """Where the model takes a batch of one, or has no axis for a batch, a longer first axis holds several samples."""
    shapes = {value.name: input_fact(value.type).shape for value in model.graph.input}
    stacks = {}
    for name, array in arrays.items():
        if (shape := shapes.get(name)) is not None and array.ndim == len(shape) + 1:
            stacks[name] = array
        elif shape and array.ndim == len(shape) and shape[0] == 1 < len(array):
            stacks[name] = array[:, None]
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) != 1 or 0 in counts:
        return [arrays]  # whose shapes are then held against the model's
    return [arrays | {name: np.asarray(stack[at]) for name, stack in stacks.items()} for at in range(counts.pop())]


def _read(source: Source, model: ModelProto) -> Feed:
    given = read_arrays(source) if isinstance(source, str | os.PathLike) else source
    given = {"": given} if isinstance(given, np.ndarray) else given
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


def _shapes_in_both(first: ModelProto, second: ModelProto) -> Iterator[tuple[str, Shape, Shape]]:
    """Each input of the first model, with the shape that each model declares for it."""
    theirs = {value.name: input_fact(value.type).shape or () for value in required_inputs(second)}
    for value in required_inputs(first):
        yield value.name, input_fact(value.type).shape or (), theirs.get(value.name, ())


def fixed_in_second(first: ModelProto, second: ModelProto) -> InputShapes:
    """The shapes of inputs that the first model leaves open and the second does not."""
    return {
        name: list(map(guess, other))
        for name, own, other in _shapes_in_both(first, second)
        if is_static(other)
        and len(own) == len(other) > 0
        and all(a == b or not isinstance(a, int) for a, b in zip(own, other, strict=True))
    }


def narrowed_sizes(first: ModelProto, second: ModelProto) -> list[str]:
    """A note for each size that the second model fixes and the first leaves open."""
    return [
        f"the second model fixes axis {axis} of '{name}' at {fixed}, which the first leaves open"
        for name, own, other in _shapes_in_both(first, second)
        for axis, (size, fixed) in enumerate(zip(own, other, strict=False))
        if isinstance(fixed, int) and not isinstance(size, int)
    ]
