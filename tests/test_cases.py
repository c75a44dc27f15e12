"""The graphs in cases/. `case_files` explains their notes."""

import onnx
import pytest
from case_files import CASES, assert_same_as_noted, case_id, read_notes, sizes, uneven_transposed
from helpers import operators, ops, optimized, parse, products, warnings

from dbb_onnx import apply_passes


@pytest.mark.parametrize("path", CASES, ids=case_id)
def test_case(path, caplog):
    model, notes = parse(path.read_text()), read_notes(path.read_text())
    if "runtime" in notes:
        result = apply_passes(model)
        assert apply_passes(result) == result
    else:
        result = optimized(model, sizes(notes))
    if notes.keys() & {"runtime", "around", "nan"}:
        onnx.checker.check_model(result, full_check=True)
        assert_same_as_noted(model, result, notes)
    assert result.ByteSize() <= float(notes.get("bytes", "inf")) * model.ByteSize()
    if "work" in notes:
        assert products(result, 40) <= float(notes["work"]) * products(model, 40)
    assert uneven_transposed(result) <= uneven_transposed(model)
    assert not warnings(caplog)

    mode, *words = notes["expect"].split()
    assert mode in ("only", "most", "keep", "order") if words else mode == "same"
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
