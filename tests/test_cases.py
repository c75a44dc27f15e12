"""The graphs in cases/. `# expect:` bounds the operators of the result; `# sizes:` picks symbolic sizes."""

import re

import pytest
from helpers import ROOT, operators, ops, optimized, parse

CASES = sorted((ROOT / "tests" / "cases").rglob("*.onnxtxt"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(path):
    text = path.read_text()
    notes = dict(re.findall(r"^# (\w+): (.*)", text, re.MULTILINE))
    result = optimized(parse(text), [int(size) for size in notes.get("sizes", "9 14").split()])

    mode, *words = notes["expect"].split()
    if mode == "order":
        assert operators(result) == words
        return
    found, bounds = ops(result), {op: int(bound) for op, bound in (word.split("=") for word in words)}
    for op, bound in bounds.items():
        assert found[op] >= bound if mode == "keep" else found[op] <= bound, found
    assert mode != "only" or found.keys() <= bounds.keys()
