"""The driver settles, turns refusals into near misses, hides no fault, and has every kind of rewrite checked."""

import os

import numpy as np
import onnx
import pytest
from case_files import CASES, case_id
from helpers import BLOCK, assert_same, command, operators, ops, parse, reasons, unannotated, view, warnings, weights
from random_graphs import any_graph

from dbb_onnx import apply_passes, optimize
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import Settings
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.recorder import Recorder
from dbb_onnx.graph import Builder
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline import PASSES, SIMPLIFICATIONS
from dbb_onnx.pipeline.driver import MOST_USER_ROUNDS, Driver
from dbb_onnx.pipeline.measure import Effect
from dbb_onnx.report.record import Verification

CHOICES = [("--skip", each.name) for each in PASSES if each.default] + [("--with", "border-term")]
CHOICES_PER_CASE = int(os.environ.get("CHOICES_PER_CASE", 1))
SCALE_BETWEEN = """g (float[1,4,6,6] x, float[4,4,3,3] w_a, float[4,1,1] p_s, float[4,4,1,1] w_b) => (float[1,4,4,4] y) {
  a = Conv(x, w_a) r = Relu(a) m = Mul(r, p_s) y = Conv(m, w_b)
}"""


def assert_settles(model, choice, path, label):
    options = {"skip" if choice[0] == "--skip" else "extra": [choice[1]]}
    result = apply_passes(model, **options)
    assert apply_passes(result, **options) == result, label
    onnx.save(result, path)
    check = command("inspect", path, "--check", *choice)
    assert check.exit_code == 0, (label, check.output)


@pytest.mark.parametrize("choice", CHOICES, ids=" ".join)
def test_an_output_is_left_as_it_is(choice, tmp_path, caplog):
    """Each choice takes its own share of the cases and seeds, and all that once failed to settle.

    For a long run: CHOICES_PER_CASE=50 pytest tests/test_driver.py
    """
    index = CHOICES.index(choice)
    share = [path for at, path in enumerate(CASES) if (at - index) % len(CHOICES) < CHOICES_PER_CASE]
    paths = [*share, *(path for path in CASES if path.parent.name == "settling")]
    seeds = range(index, 4 * CHOICES_PER_CASE * len(CHOICES), len(CHOICES))
    models = {case_id(path): parse(path.read_text()) for path in paths} | {"scale": parse(SCALE_BETWEEN)}
    models |= {seed: any_graph(seed, beyond=seed % 2)[0] for seed in seeds}
    for label, model in models.items():
        assert_settles(model, choice, tmp_path / "out.onnx", label)
    assert not warnings(caplog)


def driven(model, *passes):
    recorder, verification = Recorder(passes), Verification()
    check = RegionCheck(Settings.checked(["cpu"], (), None, None, False, 10), verification)
    result = Driver(passes, check, recorder).run(lambda: view(model)).to_model()
    return result, recorder.report, verification


def raising(error):
    def function(*_):
        raise error

    return function


def test_a_refusal_from_any_pass_is_a_near_miss():
    model = parse(SCALE_BETWEEN)
    result, report, _ = driven(model, Pass("shy", "", rewriters={"Relu": raising(Refusal("it is shy", "ask again"))}))
    assert result == model
    assert ("it is shy", "ask again") in [(miss.reason, miss.remedy) for miss in report.near_misses]


def test_a_refusal_to_carry_is_a_near_miss():
    text = "g (float[1,4,6,6] x, float[4,4,3,3] w_a) => (float[1,4,4,4] y) { a = Conv(x, w_a) r = Relu(a) y = Neg(r) }"
    assert "only a positive scale" in reasons(parse(text))


def test_a_nan_weight_in_a_grouped_conv_is_a_near_miss():
    model = parse(
        "g (float[1,4,6,6] x, float[4,2,3,3] w_a, float[4,1,1] p_s) => (float[1,4,4,4] y)"
        "{ a = Conv<group=2>(x, w_a) r = Relu(a) y = Mul(r, p_s) }"
    )
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights(model)["w_a"] * np.nan, "w_a"))
    result, report = optimize(model, verify=False)
    assert unannotated(result) == model
    assert report.near_misses


@pytest.mark.parametrize("error", [AttributeError, TypeError, NameError, KeyError, IndexError])
@pytest.mark.parametrize("kind", ["rules", "rewriters"])
def test_a_programming_error_escapes(kind, error):
    with pytest.raises(error, match="typo"):
        driven(parse(BLOCK), Pass("faulty", "", **{kind: {"Add": raising(error("typo"))}}), *SIMPLIFICATIONS)


@pytest.mark.parametrize("scales", [("huge", "two"), ("two", "huge")])
def test_a_refusal_in_one_branch_does_not_block_that_name_in_the_other(scales):
    first, second = (f"b () => (float[1,1,4] t) {{ a = Conv(x, w) t = Mul(a, {scale}) }}" for scale in scales)
    model = parse(
        "g (bool flag, float[1,1,4] x) => (float[1,1,4] y) <float[1,1,1] w = {1e10}, float huge = {1e30}, float two = {2}>"
        f"{{ y = If<then_branch={first}, else_branch={second}>(flag) }}"
    )
    branches = apply_passes(model).graph.node[0].attribute
    assert [any(node.op_type == "Mul" for node in each.g.node) for each in branches] == [s == "huge" for s in scales]


@pytest.mark.parametrize(("op", "is_right"), [("Relu", True), ("Sigmoid", False)])
def test_replacing_a_tensor_by_one_that_exists_is_verified(op, is_right):
    def once(node, graph):
        before = node.inputs[0].producer
        return before and Builder(graph, node.outputs[0], [before, node]).finish(node.inputs[0].name)

    model = parse(f"g (float[2,4] x) => (float[2,4] y) {{ a = {op}(x) b = {op}(a) y = Tanh(b) }}")
    result, _, verification = driven(model, Pass("once", "", rewriters={op: once}))
    assert (verification.regions_checked, verification.regions_not_checked) == (1, {})
    assert (ops(result)[op], len(verification.faults)) == ((1, 0) if is_right else (2, 1))
    assert_same(model, result)


@pytest.mark.parametrize(("order", "is_right"), [("ab", True), ("aa", False), ("bb", False)])
def test_replacing_several_outputs_is_verified(order, is_right):
    def undo(node, graph):
        build = Builder(graph, node.outputs[0], [node.inputs[0].producer, node])
        return build.finish(dict(zip(node.outputs, order, strict=True)))

    model = parse(
        "g (float[2,4] a, float[2,4] b) => (float[2,4] y) { c = Concat<axis=1>(a, b) d, e = Split<axis=1>(c) y = Sub(d, e) }"
    )
    result, _, verification = driven(model, Pass("undo", "", rewriters={"Split": undo}))
    assert (verification.regions_checked, verification.regions_not_checked) == (1, {})
    assert (operators(result) == ["Sub"], not verification.faults) == (is_right, is_right)
    assert_same(model, result)


def test_graphsurgeons_fields_tell_the_truth():
    seen = []

    def look(node, build):
        if node.op == "Conv":
            seen.append((dict(node.attrs), [(each.shape, each.dtype) for each in (*node.inputs, *node.outputs)]))

    text = (
        "g (float16[N,4,7] x, float16[6,4,3] w_a) => (float16[N,6,3] y) { a = Conv<strides=[2]>(x, w_a) y = Relu(a) }"
    )
    apply_passes(parse(text), rewrites=[look])
    assert seen[0] == ({"strides": [2]}, [(shape, np.float16) for shape in (["?", 4, 7], [6, 4, 3], ["?", 6, 3])])


def test_a_rewrite_that_never_stops_is_stopped_with_a_warning(caplog):
    def swap(node, build):
        if node.op == "Max":
            build.node("Max", node.inputs[1].name, node.inputs[0].name)

    model = parse("g (float[3] a, float[3] b) => (float[3] y) { y = Max(a, b) }")
    assert_same(model, apply_passes(model, rewrites=[swap]))
    (warning,) = warnings(caplog)
    assert f"after {MOST_USER_ROUNDS} rounds" in warning


@pytest.mark.parametrize("steps", [1, 2])
def test_a_rewrite_that_reads_its_own_result_is_not_applied(steps):
    def from_below(node, graph):
        later = node.outputs[0]
        for _ in range(steps):
            later = later.readers[0].outputs[0]
        return Builder(graph, node.outputs[0], [node]).finish(later.name)

    model = parse("g (float[4] x) => (float[4] y) { a = Relu(x) b = Abs(a) c = Abs(b) y = Tanh(c) }")
    assert driven(model, Pass("loop", "", rewriters={"Relu": from_below}))[0] == model


def test_two_rewrites_cannot_make_a_loop_between_them():
    def from_the_other(node, graph):
        other = "d" if node.op == "Relu" else "b"
        return Builder(graph, node.outputs[0], [node]).finish(other) if other in graph.tensors else None

    model = parse("g (float[4] x) => (float[4] y) { a = Relu(x) b = Tanh(a) c = Abs(x) d = Tanh(c) y = Add(b, d) }")
    rewriters = dict.fromkeys(("Relu", "Abs"), from_the_other)
    result = Driver([Pass("swap", "", rewriters=rewriters)]).run(lambda: view(model)).to_model()
    assert operators(result) == ["Abs", "Tanh", "Tanh", "Add"]


def test_reading_a_nodes_attributes_changes_nothing():
    model = parse("""g (float[N,4] x) => (float[N,4] y) <bool yes = {1}> {
      t = Identity(x)
      y = If(yes) <then_branch = a () => (float[N,4] p) { i = Identity(t) p = Relu(i) }, else_branch = b () => (float[N,4] q) { q = Neg(t) }>
    }""")
    result = apply_passes(model, rewrites=[lambda node, build: node.attributes])
    assert operators(result) == ["Relu"]
    assert_same(model, result)


def test_a_step_that_always_looks_like_progress_is_taken_once(monkeypatch):
    def again(node, graph):
        build = Builder(graph, node.outputs[0], [node])
        return build.finish(build.node("Relu", node.inputs[0].name))

    monkeypatch.setattr(Effect, "drawback", "")
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    assert len(driven(model, Pass("again", "", rewriters={"Relu": again}))[1].changes) == 1
