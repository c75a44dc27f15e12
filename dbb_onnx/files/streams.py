"""Standard output and error, when they lead to a full disk or a closed pipe.

Writing to them never raises, whoever prints. So the work is finished, and the loss is reported once, at the end.
"""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

CANNOT_WRITE = 2  # the exit status, as for any other file


class _Guard(io.RawIOBase):
    """Notes the first failure of a stream, and drops all that follows."""

    def __init__(self, raw: Any, name: str, failures: dict[str, OSError]) -> None:
        self._raw, self.name, self._failures = raw, name, failures

    def write(self, data: Any) -> int:
        try:
            if self.name not in self._failures:
                if (written := self._raw.write(data)) is None:
                    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
                return int(written)
        except OSError as error:
            self._failures[self.name] = error
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Around a command that ends with `SystemExit`. Lost text turns success into a failure; other statuses stand."""
    failures: dict[str, OSError] = {}
    sys.stdout = _guarded(sys.stdout, "standard output", failures)
    sys.stderr = _guarded(sys.stderr, "standard error", failures)
    try:
        yield
    except SystemExit as ending:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        if sys.stderr and (error := failures.get("standard output")):
            print(f"Error: Cannot write to standard output: {error.strerror}; send it elsewhere.", file=sys.stderr)
        if failures and not ending.code:
            sys.exit(CANNOT_WRITE)
        raise


def _guarded(stream: TextIO, name: str, failures: dict[str, OSError]) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):  # None, if the process was started without it
        return stream
    guard = _Guard(getattr(stream.buffer, "raw", stream.buffer), name, failures)
    return io.TextIOWrapper(io.BufferedWriter(guard), stream.encoding, "backslashreplace", line_buffering=True)
