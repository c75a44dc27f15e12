"""The report files that a command was asked for. They replace nothing that a model or the run needs."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dbb_onnx.errors import InputError
from dbb_onnx.files import paths
from dbb_onnx.files.atomic import check_writable, write_text, writing
from dbb_onnx.files.data_names import is_named_after
from dbb_onnx.files.signals import uninterrupted
from dbb_onnx.report.report import Report

REPORT_START = rb'(?i)\s*(\{\s*"format":|<!doctype html>)'
BINARY_BYTE = rb"[\x00-\x08]"


def check_reports(reports: Iterable[Path | None], models: Sequence[str], inputs: Sequence[str | None] = ()) -> None:
    """Before the work is done. `models` are those that the run reads or writes, and `inputs` its other files."""
    model_paths = [paths.absolute(model) for model in models]
    taken = [*model_paths, *(paths.absolute(each) for each in inputs if each)]
    for path in filter(None, reports):
        check_writable(path)
        with writing(path):
            cause = _name_clash(path, model_paths, taken) or _content_at_stake(path, model_paths)
        if cause:
            raise InputError(f"Cannot write a report to '{path}': {cause}; choose another name.")
        taken.append(path)


def write_reports(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    if json_file:
        write_text(json_file, report.to_json())
    if html_file:
        write_text(html_file, report.to_html())


def _name_clash(path: Path, models: Sequence[Path], taken: Sequence[Path]) -> str | None:
    """With a file of this run, which need not exist yet."""
    own = _places([path])
    if paths.is_among(path, taken) or own & _places(taken):
        return "it is in use for something else"
    if any(is_named_after(model, place) for model in _places(models) for place in own):
        return "that name is for a model's weights"
    return None


def _places(files: Iterable[Path]) -> set[Path]:
    """Where each file's name lies and where it leads."""
    places: set[Path] = set()
    for file in files:
        with suppress(OSError):  # whoever opens the file names that cause
            places |= {paths.entry(file), paths.resolved(file)}
    return places


def _content_at_stake(path: Path, models: Sequence[Path]) -> str | None:
    if not path.exists():
        return None
    with uninterrupted():  # a compiled module that is stopped half way can crash
        from dbb_onnx.files.references import is_named_in, named_by  # here, as `--help` does not wait for onnx

    for model in models:
        with suppress(OSError):
            if paths.is_among(path, named_by(model)):
                return f"it holds the weights of '{model}'"
    with path.open("rb") as file:
        is_report = re.match(REPORT_START, file.peek())
        if any(re.search(BINARY_BYTE, chunk) for chunk in iter(partial(file.read, 1 << 20), b"")):
            return "it is in use for something else, as it is not text"
    # Weights can look like text. Only an earlier report is spared the search for a model that names it.
    folders = set() if is_report else {place.parent for place in _places([path, *models])}
    if any(is_named_in(folder, path) for folder in folders if folder.is_dir()):
        return "another model may keep its weights in it"
    return None
