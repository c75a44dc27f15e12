"""Which data files beside an output may be taken, replaced or removed."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dbb_onnx.files import paths
from dbb_onnx.files.data_names import data_paths, is_named_after
from dbb_onnx.files.references import is_named_in, named_by
from dbb_onnx.files.storage import Storage


class DataFiles:
    """Before a swap, each file that it could orphan is marked in `folder`, where the marks outlive a kill."""

    def __init__(self, output: Path, storage: Storage, folder: Path) -> None:
        self._output, self._marks = output, folder / "marks"
        self._marks.mkdir(exist_ok=True)
        is_in_place = storage.model is not None and paths.entry(storage.model) == paths.entry(output)
        self._inputs = set() if is_in_place else storage.data_files
        self.current: set[Path] = set()  # those that the model being replaced names
        with suppress(OSError):  # an output that cannot be read keeps its data files
            self.current = named_by(output)

    def choose(self) -> Path:
        """`OUTPUT.data`, unless that file is not the replaced model's alone."""
        return next(
            data
            for data in data_paths(self._output)
            if not os.path.lexists(data) or (data in self.current and not self._is_shared(data))
        )

    def spare(self) -> Path:
        return next(data for data in data_paths(self._output) if not os.path.lexists(data) and data not in self.current)

    def mark(self, new: Iterable[Path]) -> None:
        """Of the replaced model's files, only those named after it count as its own."""
        for data in (*self.current, *new):
            if is_named_after(self._output, data):
                (self._marks / data.name).touch()

    def remove_orphans(self) -> None:
        for mark in list(self._marks.iterdir()):
            data = self._output.with_name(mark.name)
            with suppress(PermissionError):  # Windows keeps a file that some program has open
                if paths.is_file(data) and not (paths.is_among(data, named_by(self._output)) or self._is_shared(data)):
                    data.unlink()
            mark.unlink()

    def _is_shared(self, data: Path) -> bool:
        """With the input, or with another model such as a backup."""
        return paths.is_among(data, self._inputs) or is_named_in(self._output.parent, data, but=self._output)
