"""Which data files beside an output may be taken, replaced or removed."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from dbb_onnx.errors import InputError
from dbb_onnx.files.reading import parse
from dbb_onnx.files.storage import Storage, locations
from dbb_onnx.files.watching import WatchedFile


class DataFiles:
    """Before a swap, each file that it could orphan is marked in `folder`, where the marks outlive a kill."""

    def __init__(self, output: Path, storage: Storage, folder: Path) -> None:
        self._output, self._marks = output, folder / "marks"
        self._marks.mkdir(exist_ok=True)
        is_in_place = storage.model is not None and _entry(storage.model) == _entry(output)
        self._inputs = set() if is_in_place else storage.data_files
        # A model can name its data file only in UTF-8.
        self._stem = re.sub("[\ud800-\udfff]", lambda byte: f"%{ord(byte[0]) & 255:02X}", output.name)
        self._current = _named_by(output) or set()

    def choose(self) -> Path:
        """`OUTPUT.data`, unless that file is not the replaced model's alone."""
        return next(
            data
            for data in self._options()
            if not os.path.lexists(data) or (self.is_current(data) and not self._is_used(data, self._other_models()))
        )

    def spare(self) -> Path:
        return next(data for data in self._options() if not os.path.lexists(data) and not self.is_current(data))

    def is_current(self, data: Path) -> bool:
        """Whether the model that is being replaced names it."""
        return data in self._current

    def mark(self, new: Iterable[Path]) -> None:
        """Of the replaced model's files, only those named after it count as its own."""
        named_after = re.compile(re.escape(self._stem) + r"(\.\d+)?[._]data")
        old = [
            data for data in self._current if data.parent == self._output.parent and named_after.fullmatch(data.name)
        ]
        for data in (*old, *new):
            (self._marks / data.name).touch()

    def remove_orphans(self) -> None:
        for mark in list(self._marks.iterdir()):
            data = self._output.with_name(mark.name)
            if data.is_file() and not self._is_used(data, [self._output, *self._other_models()]):
                with suppress(PermissionError):  # Windows keeps a file that some program has open
                    data.unlink()
            mark.unlink()

    def _options(self) -> Iterator[Path]:
        for number in count():
            yield self._output.with_name(f"{self._stem}.{number}.data" if number else f"{self._stem}.data")

    def _other_models(self) -> list[Path]:
        """A copy of a model, such as a backup, shares its data file."""
        return [
            path
            for path in self._output.parent.iterdir()
            if ".onnx" in path.name.lower() or path.name.startswith(self._output.stem)
            if path != self._output and not path.name.endswith("data")
        ]

    def _is_used(self, data: Path, models: Iterable[Path]) -> bool:
        def is_among(paths: Iterable[Path] | None) -> bool:
            return paths is None or any(path.exists() and path.samefile(data) for path in paths)

        return is_among(self._inputs) or any(is_among(_named_by(model)) for model in models)


def _entry(path: Path) -> Path:
    """Links are followed to the folder but not from the file, as replacing a link spares its target."""
    return path.parent.resolve() / path.name


def _named_by(model: Path) -> set[Path] | None:
    """The data files of what may be a model. None if it cannot be read, and so might name any."""
    if not model.is_file():
        return set()
    try:
        return {model.parent / location for location in locations(parse(WatchedFile(model)))}
    except InputError as error:
        return None if isinstance(error.__cause__, OSError) else set()
