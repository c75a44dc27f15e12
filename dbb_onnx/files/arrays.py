"""Read an .npy or .npz file, or say plainly that it cannot be read."""

import os
import warnings
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths


def read_arrays(given: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """By name. The one array of an .npy file has the empty name."""
    try:
        file = paths.absolute(given).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read '{given}': {error.strerror}; check the path.") from error
    try:
        with file, warnings.catch_warnings(action="ignore"):  # a damaged header is parsed as Python, which may warn
            return _arrays(file)
    except Exception as error:  # numpy, zipfile and the decompressors have no common base for theirs
        cause = "it declares more than fits in memory" if isinstance(error, MemoryError) else "it is damaged"
        raise InputError(
            f"Cannot read '{given}': {cause}, or is not an .npy or .npz file of plain arrays; "
            "write it with numpy.savez(path, NAME=array)."
        ) from error


def _arrays(file: BinaryIO) -> dict[str, NDArray[Any]]:
    loaded = np.load(file, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    arrays = {}
    for name in loaded.zip.namelist():
        with loaded.zip.open(name) as member:
            arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # only at its end is a member's checksum tested
                raise ValueError(f"'{name}' is longer than its header says")
    if len(arrays) < _declared_members(file):
        raise ValueError("the directory has lost members")
    return arrays


def _declared_members(file: BinaryIO) -> int:
    """From the record that ends a zip file, or 0 if a comment follows it. zipfile does not check this count."""
    file.seek(-22, os.SEEK_END)
    record = file.read()
    return int.from_bytes(record[10:12], "little") if record.startswith(b"PK\x05\x06") else 0
