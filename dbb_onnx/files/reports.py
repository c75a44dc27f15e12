"""The report files that a command was asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dbb_onnx.errors import InputError
from dbb_onnx.files.atomic import check_writable, write_text
from dbb_onnx.report.record import Report


class ReportFiles:
    """Their paths are checked at once, before the work is done. `beside` are the models that they must spare."""

    def __init__(self, json_file: Path | None, html_file: Path | None, beside: Sequence[str]) -> None:
        self._views: dict[Path, Callable[[Report], str]] = {}
        taken = {Path(model + suffix).resolve() for model in beside for suffix in ("", ".data")}
        for path, view in ((json_file, Report.to_json), (html_file, Report.to_html)):
            if path is None:
                continue
            check_writable(path)
            if path.resolve() in taken or _is_binary(path):
                raise InputError(
                    f"Cannot write a report to '{path}': it is in use for something else; choose another name."
                )
            taken.add(path.resolve())
            self._views[path] = view

    def write(self, report: Report) -> None:
        for path, view in self._views.items():
            write_text(path, view(report))


def _is_binary(path: Path) -> bool:
    """So that a slip of the hand replaces no model or data file."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return min(file.read(4096), default=255) < ord("\t")
