"""Where a path leads, whatever links lie on the way."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dbb_onnx.errors import InputError


def absolute(given: str | os.PathLike[str]) -> Path:
    """Refuses a path that the system cannot be asked about."""
    try:
        with suppress(OSError):  # whoever opens the file names that cause
            Path(given).stat()
        return Path(given).absolute()
    except ValueError as error:
        raise InputError(f"{os.fspath(given)!r} has a character that no path may have; check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot find '{given}': the current folder is gone; change to one that exists.") from error


def resolved(path: Path) -> Path:
    """The file need not exist. A link loop raises `OSError`, where `Path.resolve` differs between Pythons."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
    return Path(os.path.realpath(path))


def entry(path: Path) -> Path:
    """Links are followed to the folder but not from the file, as replacing a link spares its target."""
    return resolved(path.parent) / path.name


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it never raises."""
    return os.path.isfile(path)  # noqa: PTH113


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether it is an existing file that one of the others leads to as well."""
    for other in others:
        with suppress(OSError, ValueError):
            if path.samefile(other):
                return True
    return False
