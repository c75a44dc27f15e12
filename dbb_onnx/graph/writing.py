"""Write a model and its data so that, whenever the process stops, the path holds one whole model."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from dbb_onnx.atomic import beside, durable, writing
from dbb_onnx.errors import InputError
from dbb_onnx.graph import protos, wire
from dbb_onnx.graph.facts import INDICES
from dbb_onnx.graph.reading import PROTOBUF_LIMIT, parse
from dbb_onnx.graph.storage import Storage, byte_size, is_external, locations, point_to

INLINE_BYTES = 1024  # smaller tensors stay in the model, where shape inference needs them
ALIGNMENT = 64
CHUNK = 1 << 24


def is_too_large(tensors: Iterable[TensorProto]) -> bool:
    """For one file."""
    return sum(map(byte_size, tensors)) > 0.95 * PROTOBUF_LIMIT


def save(model: ModelProto, path: Path, storage: Storage) -> None:
    """Weights go to a data file if the input had one, or if they must. `model` then refers to that file."""
    staged = [beside(path) for _ in range(4)]
    try:
        with writing(path):
            if storage.data_files or is_too_large(protos.tensors(model)):
                _save_with_data(model, path, storage, _data_path(path, storage), *staged)
            else:
                with durable(staged[0], like=path) as file:
                    wire.write(model, file, partial(_content, storage))
                staged[0].replace(path)
    finally:
        final_model, interim_model, _, interim_data = staged
        if final_model.exists() and interim_data.exists() and not interim_model.exists() and _names(path, interim_data):
            staged.remove(interim_data)  # stopped between the two swaps, so the output depends on it
        for leftover in staged:
            leftover.unlink(missing_ok=True)


def _save_with_data(
    model: ModelProto,
    path: Path,
    storage: Storage,
    data: Path,
    final_model: Path,
    interim_model: Path,
    final_data: Path,
    interim_data: Path,
) -> None:
    with durable(final_data, like=path) as file:
        moved = [
            (tensor, *_append(tensor, storage, file)) for tensor in protos.tensors(model) if _belongs_in_data(tensor)
        ]

    def stage(staged: Path, location: Path) -> None:
        for tensor, offset, length in moved:
            point_to(tensor, location.name, offset, length)
        _stage(model, staged, path)

    in_use = data.exists()
    if in_use:
        # Two files cannot be swapped at once, so the model first moves to a copy of the new data.
        with final_data.open("rb") as source, durable(interim_data, like=path) as copy:
            shutil.copyfileobj(source, copy, CHUNK)
        stage(interim_model, interim_data)
    stage(final_model, data)
    if in_use:
        interim_model.replace(path)
    final_data.replace(data)
    final_model.replace(path)


def _data_path(path: Path, storage: Storage) -> Path:
    """`NAME.data`, unless that file belongs to some other model than the one being replaced."""
    in_place = (
        storage.model is not None
        and storage.model.parent.resolve() / storage.model.name == path.parent.resolve() / path.name
    )
    options = (path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data") for number in count())
    return next(
        data
        for data in options
        if not data.exists() or (_names(path, data) and (in_place or data.resolve() not in storage.data_files))
    )


def _names(model: Path, data: Path) -> bool:
    with suppress(InputError):
        return data.name in locations(parse(model))
    return False


def _belongs_in_data(tensor: TensorProto) -> bool:
    if is_external(tensor):
        return True
    return tensor.HasField("raw_data") and byte_size(tensor) > INLINE_BYTES * (8 if tensor.data_type in INDICES else 1)


def _append(tensor: TensorProto, storage: Storage, file: BinaryIO) -> tuple[int, int]:
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.writelines(_chunks(tensor, storage))
    return offset, file.tell() - offset


def _content(storage: Storage, tensor: TensorProto) -> tuple[int, Iterator[bytes]] | None:
    return (byte_size(tensor), _chunks(tensor, storage)) if is_external(tensor) or tensor.HasField("raw_data") else None


def _chunks(tensor: TensorProto, storage: Storage) -> Iterator[bytes]:
    if not is_external(tensor):
        yield tensor.raw_data
        return
    extent = storage.locate(tensor)
    with extent.path.open("rb") as source:
        source.seek(extent.offset)
        for done in range(0, extent.length, CHUNK):
            yield source.read(min(CHUNK, extent.length - done))


def _stage(model: ModelProto, staged: Path, like: Path) -> None:
    with durable(staged, like) as file:
        file.write(model.SerializeToString())
