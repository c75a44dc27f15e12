"""Write a model and its data so that, whenever the process stops, the path holds one whole model."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths, protos, wire
from dbb_onnx.files.atomic import check_writable, durable, writing
from dbb_onnx.files.data_files import DataFiles
from dbb_onnx.files.reading import PROTOBUF_LIMIT
from dbb_onnx.files.references import is_model, is_named_in
from dbb_onnx.files.scratch import folder_beside
from dbb_onnx.files.signals import uninterrupted
from dbb_onnx.files.storage import CHUNK, Storage, byte_size, is_external, point_to

INLINE_BYTES = 1024  # smaller tensors stay in the model, where shape inference needs them
INDEX_TYPES = frozenset({TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL})  # it needs larger ones of these
ALIGNMENT = 64

Moves = list[tuple[Path, Path]]  # staged files and where they go, in order


def is_too_large(tensors: Iterable[TensorProto]) -> bool:
    """For one file."""
    return sum(map(byte_size, tensors)) > 0.95 * PROTOBUF_LIMIT


def is_bulky(tensor: TensorProto) -> bool:
    """Whether it belongs in a data file, where there is one."""
    most = INLINE_BYTES * (8 if tensor.data_type in INDEX_TYPES else 1)
    return (is_external(tensor) or tensor.HasField("raw_data")) and byte_size(tensor) > most


def serialized_size(model: ModelProto) -> int:
    """With its external weights, which are not read. Of a model too large for one file, only the tensors count."""
    tensors = list(protos.tensors(model))
    if is_too_large(tensors):
        return sum(map(byte_size, tensors))
    nested = tensors[len(model.graph.initializer) :]
    size = sum(length for length, _ in wire.pieces(model, partial(_content, Storage())))
    return size + sum(byte_size(tensor) for tensor in nested if is_external(tensor))


def check_output(path: Path, storage: Storage, other_inputs: Iterable[Path]) -> None:
    """Before the work is done. Of the files that the run reads, it may replace only the model."""
    check_writable(path)
    if paths.is_among(path, storage.data_files):
        raise InputError(f"Cannot write '{path}': it holds the input's weights; choose another name.")
    if paths.is_among(path, other_inputs):
        raise InputError(f"Cannot write '{path}': this run reads it; choose another name.")
    with suppress(OSError):  # usually there is no such file yet
        if not is_model(path) and is_named_in(path.parent, path):
            raise InputError(f"Cannot write '{path}': another model may keep its weights in it; choose another name.")


def save(model: ModelProto, path: Path, storage: Storage) -> int:
    """Returns the size of the model's files.

    Weights go to a data file if the input had one, or if they must. `model` then refers to that file.
    """
    with writing(path), folder_beside(path) as folder:
        data_files = DataFiles(path, storage, folder)
        try:
            data_files.remove_orphans()  # of a run that was killed
            if storage.data_files or is_too_large(protos.tensors(model)):
                moves = _stage_with_data(model, path, storage, folder, data_files)
            else:
                moves = _stage_alone(model, path, storage, folder)
            size = sum(staged.stat().st_size for staged, _ in moves[-2:])
            storage.check_unchanged()
            with uninterrupted():
                data_files.mark(target for _, target in moves)
                for staged, target in moves:
                    staged.replace(target)
        finally:
            with uninterrupted():
                data_files.remove_orphans()
    return size


def _stage_alone(model: ModelProto, path: Path, storage: Storage, folder: Path) -> Moves:
    with durable(folder / "model", like=path) as file:
        for _, chunks in wire.pieces(model, partial(_content, storage)):
            file.writelines(chunks)
    return [(folder / "model", path)]


def _stage_with_data(model: ModelProto, path: Path, storage: Storage, folder: Path, data_files: DataFiles) -> Moves:
    with durable(folder / "data", like=path) as file:
        tensors = (tensor for tensor in protos.tensors(model) if is_external(tensor) or is_bulky(tensor))
        extents = [(tensor, *append(tensor, storage, file)) for tensor in tensors]

    def pair(staged_data: Path, data: Path, staged_model: Path) -> Moves:
        for tensor, offset, length in extents:
            point_to(tensor, data.name, offset, length)
        with durable(staged_model, like=path) as file:
            file.write(model.SerializeToString())
        return [(staged_data, data), (staged_model, path)]

    data, moves = data_files.choose(), []
    if data in data_files.current:
        # Two files cannot be swapped at once, so the model first moves to a copy of the new data.
        with (folder / "data").open("rb") as source, durable(folder / "spare-data", like=path) as copy:
            shutil.copyfileobj(source, copy, CHUNK)
        moves = pair(folder / "spare-data", data_files.spare(), folder / "spare-model")
    return moves + pair(folder / "data", data, folder / "model")


def append(tensor: TensorProto, storage: Storage, file: BinaryIO) -> tuple[int, int]:
    """Add a tensor's bytes to a data file, and return their offset and length."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.writelines(storage.chunks(tensor))
    return offset, file.tell() - offset


def _content(storage: Storage, tensor: TensorProto) -> tuple[int, Iterator[bytes]] | None:
    """None for a tensor that protobuf may as well write whole."""
    if is_external(tensor) or (tensor.HasField("raw_data") and byte_size(tensor) > wire.LARGE):
        return byte_size(tensor), storage.chunks(tensor)
    return None
