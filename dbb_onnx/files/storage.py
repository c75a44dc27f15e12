"""Where a model's tensors keep their bytes: in the model, or in files beside it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths, protos
from dbb_onnx.files.scratch import no_room, temporary_folder
from dbb_onnx.files.watching import WatchedFile

CHUNK = 1 << 20
HELD_BYTES = 1 << 27  # of new weights, before the next are parked on disk

# Types that pack several elements into a byte.
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_TYPES = frozenset(helper.get_all_tensor_dtypes())
_HAD_LOCATION = "had_data_location"  # onnx.load spells out the default, and the output keeps that


class Extent(NamedTuple):
    file: WatchedFile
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


def leave_in_file(tensor: TensorProto, own_name: str, offset: int, length: int) -> None:
    """Point at raw data in the model's own file. `make_inline` undoes this."""
    had_location = tensor.HasField("data_location")
    point_to(tensor, own_name, offset, length)
    if had_location:
        tensor.external_data.add(key=_HAD_LOCATION)


def make_inline(tensor: TensorProto) -> None:
    """Drop the reference to a file. The caller supplies the bytes."""
    tensor.ClearField("data_location")
    if any(entry.key == _HAD_LOCATION for entry in tensor.external_data):
        tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def byte_size(tensor: TensorProto) -> int:
    bits = _BITS.get(TensorProto.DataType.Name(tensor.data_type))
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return -(-prod(tensor.dims) * (bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize) // 8)


class Storage:
    """`model` is the model's file. A model from memory has none, so its external tensors cannot be read.

    Every read gives what the file held when the model was opened, or raises `InputError`.
    """

    def __init__(self, source: WatchedFile | None = None) -> None:
        self.model = source.path if source else None
        self.data_files: set[Path] = set()  # apart from the model's own file
        self.is_complete = True  # false if there are external tensors that cannot be read
        self._source = source
        self._files: dict[str, WatchedFile] = {}  # by location
        self._parking: Callable[[], Path] | None = None
        self._held = 0

    @property
    def size(self) -> int:
        """Of the model's file and data files, as they were opened. 0 for a model from memory or a pipe."""
        sizes = {file.path: file.size for file in self._files.values()}
        return (self._source.size if self._source else 0) + sum(sizes[path] for path in self.data_files)

    def can_read(self, tensor: TensorProto) -> bool:
        return self.model is not None or not is_external(tensor)

    def read(self, tensor: TensorProto) -> NDArray[Any]:
        if not is_external(tensor):
            return numpy_helper.to_array(tensor)
        if TensorProto.DataType.Name(tensor.data_type) in _BITS:
            packed = self.head(tensor, byte_size(tensor))
            return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=packed))
        source, offset, _ = self.locate(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        with source.open() as file:
            values = np.fromfile(file, dtype, prod(tensor.dims), offset=offset)
        return values.reshape(tensor.dims)

    def head(self, tensor: TensorProto, length: int) -> bytes:
        """The first `length` bytes of a tensor's raw content, however it is stored."""
        if is_external(tensor):
            source, offset, whole = self.locate(tensor)
            with source.open() as file:
                file.seek(offset)
                return file.read(min(length, whole))
        if tensor.data_type == TensorProto.STRING:
            return b"".join(tensor.string_data)[:length]
        raw = tensor if tensor.HasField("raw_data") else numpy_helper.from_array(numpy_helper.to_array(tensor))
        return raw.raw_data[:length]

    def chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        """The bytes of a raw or external tensor. They can be trusted once the last has come."""
        if not is_external(tensor):
            yield tensor.raw_data
            return
        source, offset, length = self.locate(tensor)
        with source.open() as file:
            file.seek(offset)
            for done in range(0, length, CHUNK):
                yield file.read(min(CHUNK, length - done))

    def load(self, tensor: TensorProto) -> None:
        """Move an external tensor's bytes into it."""
        tensor.raw_data = self.head(tensor, byte_size(tensor))
        make_inline(tensor)

    @contextmanager
    def parking(self) -> Iterator[None]:
        """Until the block ends, large new weights may wait in temporary files. They must be saved by then."""
        own = dict(self._files)
        with ExitStack() as stack:
            self._parking = cache(lambda: stack.enter_context(temporary_folder())) if self.model else None
            try:
                yield
            finally:
                self._parking, self._files = None, own

    def parked(self, array: NDArray[Any]) -> TensorProto | None:
        """A new weight as an external tensor, unless it may as well stay in memory."""
        self._held += array.nbytes
        if not self._parking or self._held <= HELD_BYTES or array.nbytes < CHUNK or not _has_plain_bytes(array):
            return None
        try:
            path = self._parking() / f"parked-{os.urandom(8).hex()}"
            array.tofile(path)
        except OSError as error:
            raise no_room(error) from error
        self._files[path.name] = WatchedFile(path)
        tensor = TensorProto(data_type=helper.np_dtype_to_tensor_dtype(array.dtype), dims=array.shape)
        point_to(tensor, path.name, 0, array.nbytes)
        return tensor

    def check_unchanged(self) -> None:
        for file in filter(None, (self._source, *self._files.values())):
            file.check()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check after some work, which may have taken a failed read for a refusal or for another error."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    def open_tensors(self, model: ModelProto) -> None:
        """Find the data files. Refuses a model whose tensors do not hold what their shapes promise."""
        for tensor in protos.tensors(model):
            if tensor.data_type not in _TYPES or min(tensor.dims, default=0) < 0:
                raise InputError(f"Tensor '{tensor.name}' has no valid type or shape; export the model again.")
            if is_external(tensor):
                if self.model:
                    self.locate(tensor)
                self.is_complete = self.model is not None
            elif tensor.HasField("raw_data"):
                _expect(tensor, len(tensor.raw_data), byte_size(tensor), "bytes")
            elif TensorProto.DataType.Name(tensor.data_type) not in (*_BITS, "COMPLEX64", "COMPLEX128"):
                found = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
                _expect(tensor, found, prod(tensor.dims), "values")

    def locate(self, tensor: TensorProto) -> Extent:
        entries = {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        if "\0" in location or not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise InputError(f"Tensor '{tensor.name}' has a malformed data location; export the model again.")
        if location not in self._files:
            self._files[location] = self._find(location, tensor)
        offset, length = int(entries.get("offset", 0)), byte_size(tensor)
        _expect(tensor, int(entries.get("length", 0)) or length, length, "bytes")
        if offset + length > self._files[location].size:
            raise InputError(
                f"The data file '{location}' ends before tensor '{tensor.name}' does; copy it again in full."
            )
        return Extent(self._files[location], offset, length)

    def _find(self, location: str, tensor: TensorProto) -> WatchedFile:
        """A data file must lie in the model's folder. It may be a link only to where the model's own link leads."""
        if self.model is None:
            raise InputError(f"The weights in '{location}' are not loaded; pass the model's path instead of the model.")
        try:
            path, own, folder = map(paths.resolved, (self.model.parent / location, self.model, self.model.parent))
        except OSError as error:
            raise InputError(
                f"Cannot read the data file '{location}': {error.strerror}; put it beside '{self.model}'."
            ) from error
        if Path(location).is_absolute() or not any(map(path.is_relative_to, (folder, own.parent))):
            raise InputError(
                f"Tensor '{tensor.name}' keeps its data in '{location}', outside the model's folder; "
                "save the model with its data beside it."
            )
        if not paths.is_file(path):
            raise InputError(f"The data file '{location}' is missing; put it beside '{self.model}'.")
        if path != own:
            self.data_files.add(path)
        return WatchedFile(path)


def _has_plain_bytes(array: NDArray[Any]) -> bool:
    name = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(array.dtype))
    return name not in (*_BITS, "STRING")


def _expect(tensor: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise InputError(
            f"Tensor '{tensor.name}' holds {found} {unit} but its shape {list(tensor.dims)} needs {needed}; "
            "export the model again."
        )
