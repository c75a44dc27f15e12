"""The names of the data files that go with an output."""

import re
from pathlib import Path


def data_name(output: Path, number: int) -> str:
    return f"{_stem(output)}.{number}.data" if number else f"{_stem(output)}.data"


def is_named_after(output: Path, name: str) -> bool:
    """As `data_name` names them, or as `OUTPUT_data`."""
    return re.fullmatch(re.escape(_stem(output)) + r"(\.\d+)?[._]data", name) is not None


def _stem(output: Path) -> str:
    """A model can name its data file only in UTF-8."""
    return re.sub("[\ud800-\udfff]", lambda byte: f"%{ord(byte[0]) & 255:02X}", output.name)
