"""Writing a file so that a failure names its cause and leaves the earlier file whole."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from dbb_onnx.errors import InputError


def check_writable(path: Path, data_files: Collection[Path] = ()) -> None:
    """Find out before the work is done. `data_files` are the input's."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write '{path}': it is a folder or a device; give a file name.")
        if path.resolve() in data_files:
            raise InputError(f"Cannot write '{path}': it holds the input's weights; choose another name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"Cannot write '{path}': it is read-only; choose another name.")
        probe = beside(path)
        probe.touch(exist_ok=False)
        probe.unlink()


def write_text(path: Path, text: str) -> None:
    staged = beside(path)
    try:
        with writing(path):
            with durable(staged, like=path) as file:
                file.write(text.encode(errors="backslashreplace"))
            staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def durable(path: Path, like: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        if like.exists():
            shutil.copymode(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{token_hex(4)}.tmp")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror}; choose a folder that exists, is writable and has room."
        ) from error
