"""Each target gets its own spellings and merges, and what the measure turns down can be seen."""

import json
import sys

import onnx
import pytest
from case_files import CASES, case_id, read_notes
from helpers import BLOCK, SAMPLE, assert_close, command, feed, operators, ops, optimized, parse, run, weights

from dbb_onnx import InputError, apply_passes, inspect, optimize

HARD_SWISH = """g (float[1,4,6] x, float[4,4,3] w_a) => (float[1,4,4] y) <float zero = {0}, float three = {3}, float six = {6}> {
  h = Conv(x, w_a) a = Add(h, three) b = Clip(a, zero, six) c = Mul(h, b) y = Div(c, six)
}"""
MLP = """g (float[1,T,8] x, float[8,8] w_a, float[8] w_b, float[8,8] w_c, float[8] w_d) => (float[1,T,8] y) {
  a = MatMul(x, w_a) b = Add(a, w_b) r = Relu(b) c = MatMul(r, w_c) y = Add(c, w_d)
}"""
NUMBERS = """<float one = {1}, float two = {2}, float three = {3}, float half = {0.5}, float small = {1e-5},
  float gain = {0.79788456}, float bend = {0.044715}, float root = {0.70710678}>"""
TANH_END = "t = Tanh(u) p = Add(t, one) h = Mul(x, half) y = Mul(h, p)"


@pytest.mark.parametrize(
    ("target", "opset", "expected"),
    [
        ("onnxruntime", 11, ["HardSigmoid", "Mul"]),
        ("openvino", 11, ["Add", "Clip", "Mul", "Div"]),
        ("portable", 11, ["Add", "Clip", "Mul", "Div"]),
        *((target, 14, ["HardSwish"]) for target in ("onnxruntime", "openvino", "portable")),
    ],
)
def test_a_hard_swish_is_spelled_for_the_target(target, opset, expected):
    assert operators(optimized(parse(HARD_SWISH, opset), target=target)) == ["Conv", *expected]


@pytest.mark.parametrize(("alpha", "expected"), [(1 / 6, ["HardSwish"]), (0.2, ["HardSigmoid", "Mul"])])
def test_a_product_with_its_gate_is_a_hard_swish_only_at_that_slope(alpha, expected):
    model = parse(f"g (float[2,4] x) => (float[2,4] y) {{ s = HardSigmoid<alpha={alpha}>(x) y = Mul(s, x) }}")
    assert operators(optimized(model, target="portable")) == expected


@pytest.mark.parametrize(("target", "gemms"), [("onnxruntime", 2), ("openvino", 0), ("portable", 0)])
def test_only_onnxruntime_gets_gemms_on_rows(target, gemms):
    assert ops(optimized(parse(MLP), target=target))["Gemm"] == gemms


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, root) e = Erf(s) p = Add(one, e) h = Mul(half, p) y = Mul(x, h)",
        f"c = Pow(x, three) b = Mul(c, bend) s = Add(x, b) u = Mul(s, gain) {TANH_END}",
        f"q = Mul(x, x) c = Mul(x, q) b = Mul(bend, c) s = Add(x, b) u = Mul(gain, s) {TANH_END}",
        f"b = Mul(x, bend) q = Mul(b, x) s = Add(q, one) g = Mul(x, gain) u = Mul(g, s) {TANH_END}",
    ],
)
@pytest.mark.parametrize("opset", [19, 20])
def test_gelu_is_one_node_where_the_opset_has_it(body, opset):
    model = parse(f"g (float[N,8] x) => (float[N,8] y) {NUMBERS} {{ {body} }}", opset, 9)
    assert (operators(optimized(model, target="portable")) == ["Gelu"]) == (opset == 20)
    assert "Gelu" not in ops(apply_passes(model))


@pytest.mark.parametrize(
    ("axes", "ending", "expected"),
    [
        ("-1", "s = Mul(w_s, n) y = Add(s, w_b)", ["LayerNormalization"]),
        ("1,2", "y = Add(n, w_b)", ["LayerNormalization"]),
        ("2", "y = Mul(n, w_rows)", ["LayerNormalization", "Mul"]),
        ("1", "y = Mul(n, w_s)", None),
    ],
)
def test_layer_norm_is_one_node_over_the_last_axes(axes, ending, expected):
    model = parse(f"""g (float[N,3,8] x, float[8] w_s, float[8] w_b, float[3,1] w_rows) => (float[N,3,8] y) {NUMBERS} {{
      m = ReduceMean<axes=[{axes}]>(x) d = Sub(x, m) q = Mul(d, d) v = ReduceMean<axes=[{axes}]>(q)
      e = Add(v, small) r = Sqrt(e) n = Div(d, r) {ending}
    }}""")
    assert operators(optimized(model, target="portable")) == (expected or operators(model))


def dilated(rate, channels=32, group=1):
    weight = f"float[{channels},{channels // group},3,3]"
    return parse(f"""g (float[1,{channels},28,28] x, {weight} w_a, {weight} w_b) => (float[1,{channels},28,28] y) {{
      a = Conv<pads=[1,1,1,1], group={group}>(x, w_a)
      b = Conv<pads={[rate] * 4}, dilations=[{rate},{rate}], group={group}>(x, w_b)
      y = Add(a, b)
    }}""")


@pytest.mark.parametrize(("rate", "group"), [(2, 1), (2, 32), (3, 4), (4, 1)])
def test_portable_merges_branches_whatever_a_cpu_would_prefer(rate, group):
    (kernel,) = weights(optimized(dilated(rate, group=group), target="portable")).values()
    assert kernel.shape[2:] == (2 * rate + 1,) * 2
    assert group > 1 or ops(apply_passes(dilated(rate)))["Conv"] == 2


def test_portable_leaves_what_no_hand_conversion_would_merge():
    assert ops(optimized(dilated(12), target="portable"))["Conv"] == 2
    separable = """g (float[1,64,14,14] x, float[64,1,3,3] w_a, float[64,64,1,1] w_b) => (float[1,64,12,12] y) {
      a = Conv<group=64>(x, w_a) y = Conv(a, w_b)
    }"""
    assert ops(optimized(parse(separable), target="portable"))["Conv"] == 2


@pytest.mark.parametrize("path", [path for path in CASES if path.parent.name == "transforms"], ids=case_id)
def test_portable_merges_every_block_of_the_paper(path):
    assert "Conv=1" in read_notes(path.read_text())["expect"]
    assert ops(apply_passes(parse(path.read_text()), target="portable"))["Conv"] == 1


@pytest.mark.parametrize("text", [BLOCK, HARD_SWISH, MLP, None])
def test_openvino_runs_the_output(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # or importing OpenVINO would report to its makers
    openvino = pytest.importorskip("openvino")
    model = parse(text, 11) if text else onnx.load(SAMPLE)
    onnx.helper.set_model_props(model, {"author": "a test"})
    optimize(model, tmp_path / "out.onnx", target="openvino", verify=False)
    compiled = openvino.Core().compile_model(tmp_path / "out.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    values = feed(model, 28)
    assert_close(run(model, values), list(compiled(values).values()))


def test_the_summary_and_the_json_name_the_target(tmp_path):
    report = tmp_path / "report.json"
    output = command(
        "optimize", SAMPLE, tmp_path / "out.onnx", "--target", "portable", "--no-verify", "--json", report
    ).output
    assert "Target: portable." in output
    assert json.loads(report.read_text())["target"] == "portable"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"target": "tvm"}, "no target named"), ({"target": "openvino", "tune": True}, "not for the target")],
)
def test_a_target_that_cannot_be_served_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        optimize(parse(BLOCK), **options)


def test_a_rewrite_that_the_measure_turns_down_is_shown(tmp_path):
    model = parse("""g (float[2,3] x) => (float[3,2] t, float[2,3] y, float[3,2] z) {
      t = Transpose<perm=[1,0]>(x) z = Relu(t) y = Transpose<perm=[1,0]>(z)
    }""")
    (declined,) = inspect(model).turned_down
    assert (declined.passes, declined.reason) == ("cancel-transposes", "it would gain nothing")
    onnx.save(model, tmp_path / "in.onnx")
    assert "Turned down cancel-transposes" in command("inspect", tmp_path / "in.onnx", "-v").output
    assert "Turned down" not in command("inspect", tmp_path / "in.onnx").output
