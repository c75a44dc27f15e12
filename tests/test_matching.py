import pytest
from helpers import parse, view

from dbb_onnx.graph.matching import Constant, Number, Op, Pattern, match, matched_nodes, product

x, other, number, constant = Pattern(), Pattern(), Number(), Constant()


def found(pattern, body, opset=17):
    constants = "float zero = {0}, float half = {0.5}, float two = {2}, float[1,1,1] deep = {2}, float[2] row = {2, 2}"
    model = parse(f"g (float[3,2] a, float[3,2] b) => (float[?,?] y) <{constants}> {{ {body} }}", opset)
    return match(pattern, view(model).tensors["y"])


@pytest.mark.parametrize(
    ("pattern", "matching", "differing"),
    [
        (x + 2, "y = Add(two, a)", "y = Add(a, half)"),
        (x + 2, "y = Add(a, two)", "y = Add(a, deep)"),
        (x + number, "y = Add(a, two)", "y = Add(a, row)"),
        (x + constant, "y = Add(a, row)", "y = Add(a, b)"),
        (x + other, "y = Add(a, b)", "y = Add(a, row)"),
        (x * 0.5, "y = Div(a, two)", "y = Div(two, a)"),
        (x / 2, "y = Mul(half, a)", "y = Mul(zero, a)"),
        (Op("Div", 1, x), "y = Reciprocal(a)", "y = Div(two, a)"),
        (Op("Sub", x, 2), "y = Sub(a, two)", "y = Sub(two, a)"),
        (x * Op("Tanh", x), "t = Tanh(a) y = Mul(t, a)", "t = Tanh(b) y = Mul(t, a)"),
        ((x + number) * number, "t = Add(a, two) y = Mul(t, two)", "t = Add(a, two) y = Mul(t, half)"),
        (Op("Relu", x) | Op("Abs", x), "y = Abs(a)", "y = Neg(a)"),
        (Op("Max", x, other), "y = Max(a, b)", "y = Max(a, b, a)"),
        (product(x, other, 2), "t = Mul(two, b) y = Mul(a, t)", "t = Mul(half, b) y = Mul(a, t)"),
        (Op("Relu", x), "y = Relu(a)", "y = local.Relu(a)"),
    ],
)
def test_a_pattern_matches_its_formula_and_no_other(pattern, matching, differing):
    assert found(pattern, matching)
    assert found(pattern, differing) is None


def test_a_match_names_its_parts_and_lists_producers_first():
    parts = found(Op("Relu", x + number) * other, "s = Add(two, a) r = Relu(s) y = Mul(b, r)")
    assert (parts[x].name, parts[other].name, parts[number]) == ("a", "b", 2)
    assert [node.op for node in matched_nodes(parts)] == ["Add", "Relu", "Mul"]


@pytest.mark.parametrize(("body", "opset"), [("y = Clip(a, zero, two)", 17), ("y = Clip<min=0.0, max=2.0>(a)", 9)])
def test_the_bounds_of_a_clip_are_operands_at_every_opset(body, opset):
    assert found(Op("Clip", x, 0, number), body, opset)[number] == 2
