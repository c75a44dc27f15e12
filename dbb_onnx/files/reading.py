"""Read an ONNX file, or say plainly what is wrong with it. External weights stay on disk."""

import os
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths, wire
from dbb_onnx.files.storage import Storage
from dbb_onnx.files.watching import WatchedFile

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
        file = WatchedFile(paths.absolute(given))
        model, storage, name = parse(file, in_place), Storage(file), f"'{given}'"
    else:
        raise InputError(f"Expected an onnx.ModelProto or a path, not {type(given).__name__}.")
    if not model.HasField("graph") or not (model.opset_import or model.ir_version in (1, 2)):
        raise InputError(f"{name} has no graph or no opset, so it is truncated or not ONNX; copy or export it again.")
    with storage.unchanged():  # or the data files might be those of a model that has just replaced this one
        storage.open_tensors(model)
    return model, storage


def parse(source: WatchedFile, in_place: bool = True) -> ModelProto:
    """With `in_place`, large weights stay in the file."""
    path = source.path
    try:
        with source.open() as file:
            head = file.read(32)
            for start, verdict in _IMPOSTORS.items():
                if head.startswith(start):
                    raise InputError(f"'{path}' {verdict}.")
            if not head:
                raise InputError(f"'{path}' is empty; copy or export the model again.")
            if source.size > PROTOBUF_LIMIT or not (path.is_file() or path.is_fifo()):
                raise InputError(
                    f"'{path}' is over 2 GB or is a device, so it is no ONNX file; give the model, not its data."
                )
            if in_place and path.is_file() and path.name.isprintable():  # the name goes into protos
                return wire.read(file, path.name)
            return ModelProto.FromString(head + file.read())
    except DecodeError as error:
        raise InputError(f"'{path}' is truncated, nested too deeply or not ONNX; copy or export it again.") from error
