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


@pytest.mark.parametrize("path", [path for path in CASES if path.parent.name == "beyond"], ids=lambda path: path.stem)
def test_the_blocks_preset_goes_no_further_than_folding_into_the_conv_before(path):
    model = parse(path.read_text())
    folds_backward = path.stem in ("dense_layer_conv_batchnorm", "layer_scale_after_conv")
    assert (operators(optimized(model, preset="blocks")) == operators(model)) != folds_backward


@pytest.mark.parametrize(
    "path", [path for path in CASES if path.parent.name == "transforms"], ids=lambda path: path.stem
)
def test_the_blocks_preset_merges_every_block(path):
    assert ops(optimized(parse(path.read_text()), preset="blocks"))["Conv"] == 1
