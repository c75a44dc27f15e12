"""Which data files a file names, if it is a model. Its content decides that, as a backup can have any name."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto

from dbb_onnx.files import paths, wire

Descriptor: TypeAlias = Any  # of a message or a field; each build of protobuf has its own classes
EXTERNAL_DATA = TensorProto.DESCRIPTOR.fields_by_name["external_data"]
MOST_PLAIN_FIELDS = 64  # a model has six; weights that repeat one byte can look like millions


def named_by(model: Path) -> set[Path]:
    """Empty for what is no model. Raises `OSError` if the file cannot be read."""
    if paths.is_file(model):
        with model.open("rb") as file, suppress(DecodeError):
            return {model.parent / location for location in _locations(file)}
    return set()


def is_model(path: Path) -> bool:
    with path.open("rb") as file, suppress(DecodeError):
        parts = _messages(file, ModelProto.DESCRIPTOR, 0, file.seek(0, os.SEEK_END))
        return "graph" in {field.name for field, _, _ in parts}
    return False


def is_named_in(folder: Path, data: Path, but: Path | None = None) -> bool:
    """Whether a model in `folder` may need `data`. The model `but` does not count, nor do links to it."""
    try:
        with os.scandir(folder) as entries:
            return any(_may_name(Path(entry), data, but) for entry in entries)
    except OSError:
        return True


def _may_name(model: Path, data: Path, but: Path | None) -> bool:
    try:
        if not paths.is_among(data, named_by(model)):
            return False
    except FileNotFoundError:  # removed since the folder was listed
        return False
    except OSError:  # a shared folder is full of other users' files, which would keep every data file for ever
        return ".onnx" in model.name.lower() or model.stat().st_uid == data.stat().st_uid
    return but is None or paths.entry(but) not in (paths.entry(model), paths.resolved(model))


def _locations(file: BinaryIO) -> Iterator[str]:
    """It skips weights and builds no model, so a large neighbour costs little. Most other files fail within bytes."""
    pending = [(ModelProto.DESCRIPTOR, 0, file.seek(0, os.SEEK_END))]
    while pending:
        for field, start, end in _messages(file, *pending.pop()):
            if end - start <= wire.LARGE and b"location" not in wire.between(file, start, end):
                continue
            if field is not EXTERNAL_DATA:
                pending.append((field.message_type, start, end))
            elif (entry := StringStringEntryProto.FromString(wire.between(file, start, end))).key == "location":
                yield os.fsdecode(entry.value)


def _messages(file: BinaryIO, kind: Descriptor, start: int, end: int) -> Iterator[tuple[Descriptor, int, int]]:
    """The fields of a message that are messages themselves, and where their values lie."""
    plain_fields = 0
    for key, _, value_start, value_end in wire.fields(file, start, end):
        field = kind.fields_by_number.get(key >> 3)
        if field and field.message_type and key & 7 == wire.SIZED:
            yield field, value_start, value_end
        elif kind is ModelProto.DESCRIPTOR and (plain_fields := plain_fields + 1) > MOST_PLAIN_FIELDS:
            raise DecodeError
