import numpy as np
import pytest
from helpers import operators, optimized, parse

from dbb_onnx import optimize

MODEL = """g (float[N,4,H,W] x, float[4,4,1,1] w_a) => (float[N,4,H,W] y) {
  a = Conv(x, w_a)
  b = Relu(a)
  c = Relu(b)
  d = Neg(c)
  y = Conv(d, w_a)
}"""


def one_relu(node, build):
    before = node.inputs[0].producer if node.op == "Relu" else None
    if before and before.op == "Relu":
        build.node("Relu", before.inputs[0].name)


def test_a_rewrite_runs_with_ours_and_is_reported():
    assert operators(optimized(parse(MODEL), rewrites=[one_relu])) == ["Conv", "Relu", "Conv"]
    assert optimize(parse(MODEL), rewrites=[one_relu]).report.changes[0].passes == ("one_relu",)


def test_a_wrong_rewrite_is_caught_and_named():
    def careless(node, build):
        if node.op == "Neg":
            build.node("Mul", node.inputs[0].name, build.constant("factor", np.float32(-1.01)))

    result, report = optimize(parse(MODEL), rewrites=[careless], only=["remove-dead"])
    assert result == parse(MODEL)
    assert [fault.culprit for fault in report.verification.faults] == ["'careless'"]


@pytest.mark.parametrize("name", ["nothing", "y"])
def test_a_replacement_may_read_only_what_comes_before(name):
    with pytest.raises(ValueError, match=f"reads '{name}'"):
        optimize(parse(MODEL), rewrites=[lambda node, build: node.op == "Neg" and build.node("Neg", name)])


def test_an_exception_names_the_rewrite():
    with pytest.raises(ZeroDivisionError, match="rewrite '<lambda>' at node 'a'"):
        optimize(parse(MODEL), rewrites=[lambda node, build: 1 / 0])
