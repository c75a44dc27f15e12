"""Give an input a fixed value, and inputs and outputs other names."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from dbb_onnx.algebra import Array
from dbb_onnx.checks.given import Feed
from dbb_onnx.convert.freeze import with_plain_constants
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS, Context
from dbb_onnx.graph.facts import READABLE, Fact, declared


def checked_values(model: ModelProto, values: Mapping[str, ArrayLike]) -> Feed:
    """In the types and shapes of their inputs."""
    inputs = {value.name: value for value in model.graph.input}
    for name in (name for name in values if name not in inputs):
        raise InputError(f"The model has no input named '{name}' to fix; its inputs are {', '.join(list(inputs)[:8])}.")
    return {name: _fitted(np.asarray(value), inputs[name]) for name, value in values.items()}


def _fitted(given: Array, value: ValueInfoProto) -> Array:
    """One number fills the input, and a list is laid out in its shape."""
    dtype, dims = declared(value.type)
    if dtype not in READABLE or given.dtype.kind not in "biuf":
        raise InputError(
            f"Only numbers can be fixed as the value of an input, and '{value.name}' or its value has none."
        )
    with np.errstate(all="ignore"):
        array = given.astype(Fact(dtype).numpy_type)
    if not (np.isfinite(array) == np.isfinite(given) if dtype in REALS else array == given).all():
        kind = TensorProto.DataType.Name(dtype).lower()
        raise InputError(f"Input '{value.name}' is {kind}, which cannot hold the value given for it.")
    if dims is None or (
        array.ndim == len(dims) and all(a in (None, b) for a, b in zip(dims, array.shape, strict=True))
    ):
        return array
    shape = ",".join(str(dim or "?") for dim in dims)
    if array.size == 1 and None in dims:
        raise InputError(
            f"Input '{value.name}' is [{shape}], which one number cannot fill; fix its sizes with --fix-shape."
        )
    try:
        sizes = [-1 if dim is None else dim for dim in dims]
        return np.full(sizes, array.item(), array.dtype) if array.size == 1 else array.reshape(sizes)
    except ValueError:
        raise InputError(f"{array.size} values do not fit input '{value.name}', whose shape is [{shape}].") from None


def with_values(model: ModelProto, values: Feed) -> ModelProto:
    if not values:
        return model
    model = with_plain_constants(deepcopy(model))
    for entries in (model.graph.initializer, model.graph.input):
        for at in reversed([at for at, entry in enumerate(entries) if entry.name in values]):  # type: ignore[attr-defined]
            del entries[at]
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in values.items())
    return model


def check_new_names(model: ModelProto, names: Mapping[str, str]) -> None:
    own = list(dict.fromkeys(value.name for value in (*model.graph.input, *model.graph.output)))
    for old in (old for old in names if old not in own):
        raise InputError(f"The model has no input or output named '{old}' to rename; it has {', '.join(own[:8])}.")
    new = [names.get(name, name) for name in own]
    for name in (name for name in names.values() if not (isinstance(name, str) and name and name.isprintable())):
        raise InputError(f"{name!r} cannot be the name of a tensor; give printable text.")
    for name in (name for name in names.values() if new.count(name) > 1):
        raise InputError(f"Two inputs or outputs would be named '{name}'; give each its own name.")
    if names and model.training_info:
        raise InputError("The model holds a training graph, whose names cannot be changed; export it without one.")


def rename(model: ModelProto, names: Mapping[str, str]) -> None:
    """In place. A tensor inside the model that has one of the new names gives way."""
    if names:
        fresh_name = Context(model, Storage()).fresh_name
        aside = {name: fresh_name(f"{name} (inner)") for name in names.values()}
        protos.rename(model.graph, aside | dict(names))
