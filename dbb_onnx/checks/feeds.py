"""Inputs for a comparison of whole models: the user's, and seeded random ones for the rest."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import guess, is_static
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.graph.context import InputShapes
from dbb_onnx.graph.facts import REALS, Fact, input_fact

Feed: TypeAlias = dict[str, Array]
Inputs: TypeAlias = Mapping[str, Array] | str | os.PathLike[str]
Resize: TypeAlias = Callable[[int, int], int]  # from a symbolic axis and its likely size to the size to use
COMMON_SIDES = (32, 48, 64)


def read_inputs(inputs: Inputs | None, model: ModelProto) -> Feed:
    """The user's arrays, in the types that the model declares."""
    if inputs is None or isinstance(inputs, Mapping):
        arrays = {name: np.asarray(array) for name, array in (inputs or {}).items()}
    else:
        try:
            with np.load(inputs, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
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


def make_feeds(model: ModelProto, given: Feed, shapes: InputShapes) -> Iterator[list[Feed]]:
    """First a feed at the size analysed and, where it could take another path, one at an odd size with other flags.

    Then, for a model that runs on neither, feeds at other common sizes.
    """
    missing = [v for v in required_inputs(model) if v.name not in given and not v.type.HasField("optional_type")]
    facts = {
        value.name: input_fact(value.type, tuple(shapes[value.name]) if value.name in shapes else None)
        for value in missing
    }
    is_symbolic = any(not is_static(fact.shape or ()) for name, fact in facts.items() if name not in shapes)
    random = np.random.default_rng(0)

    def feed(resize: Resize, ones: bool = True) -> Feed:
        return given | {
            name: _generate(name, fact, _as_is if name in shapes else resize, random, ones)
            for name, fact in facts.items()
        }

    varies = is_symbolic or any(fact.dtype not in REALS for fact in facts.values())
    yield [feed(_as_is), *([feed(_odd, ones=False)] if varies else [])]
    if is_symbolic:
        yield [feed(partial(_square, side)) for side in COMMON_SIDES]


def _as_is(axis: int, size: int) -> int:
    return size


def _odd(axis: int, size: int) -> int:
    return size // 4 * 2 + 2 * axis - 1 if axis else 2


def _square(side: int, axis: int, size: int) -> int:
    return side if axis else 1


def _generate(name: str, fact: Fact, resize: Resize, random: np.random.Generator, ones: bool) -> Array:
    if fact.shape is None or fact.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise Refusal(f"input '{name}' cannot be made up; give it with --inputs or --input-shape")
    shape = [dim if isinstance(dim, int) else resize(axis, guess(dim)) for axis, dim in enumerate(fact.shape)]
    if fact.dtype in REALS:
        values: Array = random.standard_normal(shape, np.float32)
    elif fact.dtype in (TensorProto.UINT8, TensorProto.INT8):  # pixels
        values = random.integers(0, 256, shape, np.uint8)
    else:  # indices, lengths and flags, for which 0 and 1 are the safest values
        values = np.ones(shape, np.int8) if ones else random.integers(0, 1 + (len(shape) > 1), shape)
    return np.asarray(values).astype(fact.numpy_type, copy=False)
