"""Writing a file so that a failure names its cause and leaves the earlier file whole."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from dbb_onnx.errors import InputError
from dbb_onnx.files.scratch import folder_beside


def check_writable(path: Path, data_files: Collection[Path] = ()) -> None:
    """Find out before the work is done. `data_files` are the input's."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write '{path}': it is a folder or a device; give a file name.")
        if path.resolve() in data_files:
            raise InputError(f"Cannot write '{path}': it holds the input's weights; choose another name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"Cannot write '{path}': it is read-only; choose another name.")
        TemporaryFile(dir=path.parent).close()


def write_text(path: Path, text: str) -> None:
    check_writable(path)
    with writing(path), folder_beside(path) as folder:
        with durable(folder / "text", like=path) as file:
            file.write(text.encode(errors="backslashreplace"))
        (folder / "text").replace(path)


@contextmanager
def durable(path: Path, like: Path) -> Iterator[BinaryIO]:
    path.unlink(missing_ok=True)  # a killed run may have left it
    with path.open("xb") as file:
        if like.exists():
            shutil.copymode(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror}; choose a folder that exists, is writable and has room."
        ) from error
