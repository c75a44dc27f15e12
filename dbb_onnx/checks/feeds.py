"""Inputs for a comparison of whole models: the user's, and seeded random ones for the rest."""

import os
import zipfile
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import Size, guess
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.graph.facts import REALS, input_fact
from dbb_onnx.graph.scope import InputShapes

Feed: TypeAlias = dict[str, Array]
Inputs: TypeAlias = Mapping[str, Array] | str | os.PathLike[str]


def read_inputs(inputs: Inputs | None, model: ModelProto) -> Feed:
    """The user's arrays, in the types that the model declares."""
    if inputs is None or isinstance(inputs, Mapping):
        arrays = {name: np.asarray(array) for name, array in (inputs or {}).items()}
    else:
        try:
            with np.load(inputs, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is not an .npz file of plain arrays"
            raise InputError(
                f"Cannot read '{inputs}': {cause}; write it with numpy.savez(path, NAME=array)."
            ) from error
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


def make_feeds(model: ModelProto, given: Feed, shapes: InputShapes) -> list[Feed]:
    """One feed at the size analysed, and a second where other sizes or flags could take another path."""
    missing = [v for v in required_inputs(model) if v.name not in given and not v.type.HasField("optional_type")]
    facts = [input_fact(value.type) for value in missing]
    varies = any(fact.dtype not in REALS or any(isinstance(dim, Size) for dim in fact.shape or ()) for fact in facts)
    random = np.random.default_rng(0)
    return [
        given | {value.name: _generate(value, shapes, random, is_second) for value in missing}
        for is_second in (False, True)[: 1 + varies]
    ]


def _generate(value: ValueInfoProto, shapes: InputShapes, random: np.random.Generator, is_second: bool) -> Array:
    fact = input_fact(value.type, tuple(shapes[value.name]) if value.name in shapes else None)
    if fact.shape is None or fact.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise Refusal(f"input '{value.name}' cannot be made up; give it with --inputs or --input-shape")
    shape = [guess(dim) for dim in fact.shape]
    if is_second and value.name not in shapes:  # odd and unequal, where the first feed is even and square
        shape = [
            size if isinstance(dim, int) else size // 4 * 2 + 2 * axis - 1 if axis else 2
            for axis, (dim, size) in enumerate(zip(fact.shape, shape, strict=True))
        ]
    if fact.dtype in REALS:
        values: Array = random.standard_normal(shape, np.float32)
    elif fact.dtype in (TensorProto.UINT8, TensorProto.INT8):  # pixels
        values = random.integers(0, 256, shape, np.uint8)
    else:  # indices, lengths and flags, for which 0 and 1 are the safest values
        values = random.integers(0, 1 + (len(shape) > 1), shape) if is_second else np.ones(shape, np.int8)
    return np.asarray(values).astype(fact.numpy_type, copy=False)
