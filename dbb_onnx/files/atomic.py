"""Writing a file so that a failure names its cause and leaves the earlier file whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from tempfile import TemporaryFile
from typing import BinaryIO

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths
from dbb_onnx.files.scratch import folder_beside


def check_writable(path: Path) -> None:
    """Find out before the work is done."""
    with writing(path):
        with suppress(FileNotFoundError):
            if not S_ISREG(paths.absolute(path).stat().st_mode):
                raise InputError(f"Cannot write '{path}': it is a folder or a device; give a file name.")
            if not os.access(path, os.W_OK):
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
