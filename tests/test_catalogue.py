import re

import pytest
from helpers import ROOT, assert_same, operators, optimized, parse, weights

from dbb_onnx import apply_passes
from dbb_onnx.pipeline import PASSES

NAMES = [each.name for each in PASSES]


def numbers(model):
    return sorted(array.ravel().tolist() for array in weights(model).values())


def outline(model):
    """The operators, and the size of each Conv's weight."""
    sizes = {name: array.size for name, array in weights(model).items()}
    return [(node.op_type, node.op_type == "Conv" and sizes.get(node.input[1])) for node in model.graph.node]


def test_every_page_is_a_pass():
    assert {path.stem for path in (ROOT / "passes").glob("*.md")} == {"README", *NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_page(name):
    page = (ROOT / "passes" / f"{name}.md").read_text()
    before, after = (
        parse(text, 20 if name == "gelu" else 17) for text in re.findall(r"```onnx\n(.*?)```", page, re.DOTALL)
    )
    assert_same(before, after)

    result = optimized(before, extra=[name])
    assert (operators(result), numbers(result)) == (operators(after), numbers(after))
    without = apply_passes(before, skip=[name])
    if name == "annotate-shapes":
        assert list(result.graph.value_info) == list(after.graph.value_info) != list(without.graph.value_info)
    else:
        assert outline(without) != outline(after)
