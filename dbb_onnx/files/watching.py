"""Notice that an input file is no longer the one that was opened. None is kept open, so there may be thousands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from dbb_onnx.errors import InputError


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)

    @property
    def size(self) -> int:
        return self._stamp[0] if self._stamp else 0

    def check(self) -> None:
        if _stamp(self.path) != self._stamp:
            raise InputError(f"'{self.path}' changed during the run; run again when nothing else is writing it.")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """What was read can be trusted once the block has ended."""
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(f"Cannot read '{self.path}': {error.strerror}; check the path.") from error
        finally:
            self.check()


def _stamp(path: Path) -> tuple[int, ...] | None:
    """None for a missing file, and for a pipe, which is read only once."""
    try:
        status = path.stat()
    except OSError:
        return None
    # The change time gives away a writer that puts the modification time back, as `cp -p` does.
    return (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns) if S_ISREG(status.st_mode) else None
