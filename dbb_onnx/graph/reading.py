"""Read an ONNX file, or say plainly what is wrong with it. External weights stay on disk."""

import mmap
import os
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from dbb_onnx.errors import InputError
from dbb_onnx.graph import wire
from dbb_onnx.graph.storage import Storage

ModelOrPath: TypeAlias = ModelProto | str | os.PathLike[str]
PROTOBUF_LIMIT = 2**31 - 1

# How some files start that are often given in a model's place.
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not a model; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export first",
    b"\x80": "is a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export first",
    b"<": "is a web page or text, not a binary ONNX model; download or save the model again",
}


def open_model(given: ModelOrPath, in_place: bool = True) -> tuple[ModelProto, Storage]:
    if isinstance(given, ModelProto):
        model, storage, name = given, Storage(), "The model"
    elif isinstance(given, str | os.PathLike):
        path = Path(given)
        model, storage, name = parse(path, in_place), Storage(path.absolute()), f"'{path}'"
    else:
        raise InputError(f"Expected an onnx.ModelProto or a path, not {type(given).__name__}.")
    if not model.HasField("graph") or not (model.opset_import or model.ir_version in (1, 2)):
        raise InputError(f"{name} has no graph or no opset, so it is truncated or not ONNX; copy or export it again.")
    return model, storage.checked(model)


def parse(path: Path, in_place: bool = True) -> ModelProto:
    """With `in_place`, large weights stay in the file."""
    try:
        with path.open("rb") as file:
            head = file.peek(32)[:32]
            for start, verdict in _IMPOSTORS.items():
                if head.startswith(start):
                    raise InputError(f"'{path}' {verdict}.")
            if not head:
                raise InputError(f"'{path}' is empty; copy or export the model again.")
            if path.stat().st_size > PROTOBUF_LIMIT or not (path.is_file() or path.is_fifo()):
                raise InputError(
                    f"'{path}' is over 2 GB or is a device, so it is no ONNX file; give the model, not its data."
                )
            if not (
                in_place and path.is_file() and f"{path}{path.resolve()}".isprintable()
            ):  # the path goes into protos
                return ModelProto.FromString(file.read())
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return wire.read(data, path.name)
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}; check the path.") from error
    except DecodeError as error:
        raise InputError(f"'{path}' is truncated, nested too deeply or not ONNX; copy or export it again.") from error
