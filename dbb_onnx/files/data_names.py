"""The names of the data files that go with an output."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path


def data_paths(output: Path) -> Iterator[Path]:
    """Without end, in order of preference."""
    yield output.with_name(f"{_stem(output)}.data")
    yield from (output.with_name(f"{_stem(output)}.{number}.data") for number in count(1))


def is_named_after(output: Path, data: Path) -> bool:
    """As `data_paths` names them, or as `OUTPUT_data`."""
    pattern = re.escape(_stem(output)) + r"(\.\d+)?[._]data"
    return data.parent == output.parent and re.fullmatch(pattern, data.name) is not None


def _stem(output: Path) -> str:
    """A model can name its data file only in UTF-8."""
    return re.sub("[\ud800-\udfff]", lambda byte: f"%{ord(byte[0]) & 255:02X}", output.name)
