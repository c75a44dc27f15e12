"""Where a model's tensors keep their bytes: in the model, or in files beside it."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.errors import InputError
from dbb_onnx.graph import protos

# Types that pack several elements into a byte.
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_TYPES = frozenset(helper.get_all_tensor_dtypes())


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def locations(model: ModelProto) -> set[str]:
    """The data files that a model names."""
    external = filter(is_external, protos.tensors(model))
    return {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}


def byte_size(tensor: TensorProto) -> int:
    bits = _BITS.get(TensorProto.DataType.Name(tensor.data_type))
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return -(-prod(tensor.dims) * (bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize) // 8)


@dataclass(frozen=True)
class Storage:
    """`model` is the model's file. A model from memory has none, so its external tensors cannot be read."""

    model: Path | None = None
    data_files: frozenset[Path] = frozenset()  # apart from the model's own file
    is_complete: bool = True  # false if there are external tensors that cannot be read

    def can_read(self, tensor: TensorProto) -> bool:
        return self.model is not None or not is_external(tensor)

    def read(self, tensor: TensorProto) -> Array:
        if not is_external(tensor):
            return numpy_helper.to_array(tensor)
        path, offset, _ = self.locate(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.fromfile(path, dtype, prod(tensor.dims), offset=offset).reshape(tensor.dims)

    def locate(self, tensor: TensorProto) -> Extent:
        """A data file must lie in the model's folder. It may be a link only to where the model's own link leads."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.model is None:
            raise InputError(f"The weights in '{location}' are not loaded; pass the model's path instead of the model.")
        if "\0" in location or not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise InputError(f"Tensor '{tensor.name}' has a malformed data location; export the model again.")
        path = (self.model.parent / location).resolve()
        folders = (self.model.parent.resolve(), self.model.resolve().parent)
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise InputError(
                f"Tensor '{tensor.name}' keeps its data in '{location}', outside the model's folder; "
                "save the model with its data beside it."
            )
        if not path.is_file():
            raise InputError(f"The data file '{location}' is missing; put it beside '{self.model}'.")
        offset, length = int(entries.get("offset", 0)), byte_size(tensor)
        _expect(tensor, int(entries.get("length", 0)) or length, length, "bytes")
        if offset + length > path.stat().st_size:
            raise InputError(
                f"The data file '{location}' ends before tensor '{tensor.name}' does; copy it again in full."
            )
        return Extent(path, offset, length)

    def load(self, tensor: TensorProto) -> None:
        """Move an external tensor's bytes into it."""
        path, offset, length = self.locate(tensor)
        tensor.raw_data = np.fromfile(path, np.uint8, length, offset=offset).tobytes()
        tensor.ClearField("data_location")
        del tensor.external_data[:]

    def checked(self, model: ModelProto) -> "Storage":
        """With its data files. Refuses a model whose tensors do not hold what their shapes promise."""
        files, is_complete = set(), True
        for tensor in protos.tensors(model):
            if tensor.data_type not in _TYPES or min(tensor.dims, default=0) < 0:
                raise InputError(f"Tensor '{tensor.name}' has no valid type or shape; export the model again.")
            if is_external(tensor):
                if self.model:
                    files.add(self.locate(tensor).path)
                is_complete = self.model is not None
            elif tensor.HasField("raw_data"):
                _expect(tensor, len(tensor.raw_data), byte_size(tensor), "bytes")
            elif TensorProto.DataType.Name(tensor.data_type) not in (*_BITS, "COMPLEX64", "COMPLEX128"):
                found = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
                _expect(tensor, found, prod(tensor.dims), "values")
        return Storage(self.model, frozenset(files - {self.model and self.model.resolve()}), is_complete)


def _expect(tensor: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise InputError(
            f"Tensor '{tensor.name}' holds {found} {unit} but its shape {list(tensor.dims)} needs {needed}; "
            "export the model again."
        )
