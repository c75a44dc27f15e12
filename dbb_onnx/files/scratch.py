"""Working folders that go when their work ends or, after a kill, when a later run finds them.

A folder `NAME.tmp` belongs to whoever holds `NAME.lock`. The system frees the locks of a process that has died.
"""

import atexit
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from zlib import crc32

from dbb_onnx.errors import InputError
from dbb_onnx.files.signals import uninterrupted


@contextmanager
def folder_beside(output: Path) -> Iterator[Path]:
    """The one folder for writing `output`, so writers take turns. It holds whatever a killed writer left in it."""
    digest = crc32(os.fsencode(output.name.casefold()))  # some file systems ignore case
    with _claimed(output.with_name(f".{output.name[:32]}.{digest:08x}.tmp")) as folder:
        folder.mkdir(exist_ok=True)
        yield folder


@contextmanager
def temporary_folder() -> Iterator[Path]:
    for found in Path(gettempdir()).glob(f"dbb-onnx-{'[0-9a-f]' * 16}.*"):
        with suppress(OSError), _claimed(found.with_suffix(".tmp"), wait=False):
            pass  # its run is dead, and giving up the claim removes it
    folder = Path(gettempdir(), f"dbb-onnx-{os.urandom(8).hex()}.tmp")
    try:
        with _claimed(folder):
            folder.mkdir(mode=0o700)
            yield folder
    finally:
        if folder.exists():  # Windows keeps a file for as long as a session maps it
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


def no_room(error: OSError) -> InputError:
    cause = error.strerror or "the write was cut short"
    return InputError(f"Cannot copy weights to the temporary folder: {cause}; set TMPDIR to one that has room.")


@contextmanager
def _claimed(folder: Path, wait: bool = True) -> Iterator[Path]:
    """Afterwards the folder and its lock are removed, unless another run holds them."""
    from filelock import FileLock  # here, as it would slow every start

    lock_file = folder.with_suffix(".lock")
    lock = FileLock(lock_file, thread_local=False)
    try:
        lock.acquire(blocking=wait)
        yield folder
    finally:
        with uninterrupted(), suppress(OSError):
            lock.acquire(blocking=False)  # the first try may have failed or been interrupted
            try:
                shutil.rmtree(folder, ignore_errors=True)
                lock_file.unlink()  # while it is held, so that a waiter starts again; on Windows the release does this
            finally:
                lock.release(force=True)
