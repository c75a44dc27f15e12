"""`--dtype`. Results are judged on ONNX's reference evaluator, which rounds after every node as a GPU does."""

import numpy as np
import onnx
import pytest
from helpers import BLOCK, feed, ops, parse, run, weights
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from dbb_onnx import apply_passes, optimize, verify
from dbb_onnx.convert.float16 import choice
from dbb_onnx.convert.float16.gauge import Gauge

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16


def halved(model, **options):
    before = model.SerializeToString()
    result, report = optimize(model, strict=True, **{"dtype": "float16"} | options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    return result, " ".join(report.conversions)


def types_of(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    return {v.name: v.type.tensor_type.elem_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}


def assert_agree(model, result, values):
    with np.errstate(all="ignore"):
        found = ReferenceEvaluator(result).run(None, values)
    for a, b in zip(run(model, values), found, strict=True):
        np.testing.assert_allclose(b, a, rtol=0, atol=1e-2 * np.abs(a).max() if a.dtype.kind == "f" else 0)


def test_it_converts_after_merging():
    model = parse(BLOCK)
    result, said = halved(model, dtype="fp16")
    assert ops(result) == {"Conv": 1, "Cast": 2}
    assert {array.dtype.name for array in weights(result).values()} == {"float16"}
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert "100.0% of the weights" in said
    assert apply_passes(model, dtype="float16") == result
    assert_agree(model, result, feed(model, 9))


ONES, ROWS = np.ones((1, 8), np.float32), np.ones((1, 3, 8), np.float32)
HAZARDS = {
    "angles": (
        "(float[B,8] x, int64[B,1] at) => (float[B,8] y) <float[8] k = {1,0.7,0.3,0.1,0.07,0.03,0.01,0.001}>",
        "f = Cast<to=1>(at) t = Mul(f, k) c = Cos(t) y = Mul(a, c)",
        {"x": ONES, "at": np.array([[30001]])},
    ),
    "time steps": (
        "(float[B,8] x, float[B,1] at) => (float[B,8] y) <float[1,8] k = {1,0.7,0.3,0.1,0.07,0.03,0.01,0.001}>",
        "t = MatMul(at, k) c = Sin(t) y = Add(a, c)",
        {"x": ONES, "at": np.float32([[987.3]])},
    ),
    "angles from an Einsum": (
        "(float[B,8] x, int64[B] at) => (float[B,8] y) <float[8] k = {1,0.7,0.3,0.1,0.07,0.03,0.01,0.001}>",
        'f = Cast<to=1>(at) t = Einsum<equation="b,d->bd">(f, k) c = Cos(t) y = Mul(a, c)',
        {"x": ONES, "at": np.array([30001])},
    ),
    "time steps through a Gemm": (
        "(float[B,8] x, float[B,1] at, float[1,8] w_f, float[8] w_b) => (float[B,8] y)",
        "t = Gemm(at, w_f, w_b) c = Sin(t) y = Add(a, c)",
        {"x": ONES, "at": np.float32([[987.3]])},
    ),
    "a time compared with a length": (
        "(float[B,8] x, float[B] at, int64[B] n) => (float[B,8] y, bool[B] m)",
        "y = Relu(a) f = Cast<to=1>(n) r = Abs(at) m = Less(r, f)",
        {"x": ONES, "at": np.float32([3001]), "n": np.array([3001])},
    ),
    "epsilon under a power": (
        "(float[B,8] x) => (float[B,8] y) <float k = {1e-12}, float h = {-0.5}>",
        "b = Abs(a) e = Add(b, k) p = Pow(e, h) g = Exp(a) s = Mul(p, g) y = Mul(s, a)",
        {"x": np.concatenate([ONES, 0 * ONES])},
    ),
    "sum of a Softmax over another axis": (
        "(float[B,T,8] x) => (float[B,1,8] y) <int64[1] one = {1}>",
        "s = Softmax(a) y = ReduceSum(s, one)",
        {"x": np.tile(ROWS, (1, 100_000, 1))},
    ),
    "lengths": (
        "(float[B,8] x, int64[B] n) => (float[B,8] y, int64[B] m) <float two = {2}>",
        "y = Relu(a) f = Cast<to=1>(n) h = Div(f, two) m = Cast<to=7>(h)",
        {"x": ONES, "n": np.array([60007])},
    ),
    "epsilon": (
        "(float[B,8] x) => (float[B,8] y) <float k = {1e-12}>",
        "s = Mul(a, a) v = ReduceMean<axes=[1]>(s) e = Add(v, k) r = Sqrt(e) y = Div(a, r)",
        {"x": np.concatenate([ONES, 0 * ONES, 1e-4 * ONES, 1e3 * ONES])},
    ),
    "mask": (
        "(float[B,8] x, bool[B,1] seen) => (float[B,8] y) <float k = {-3.4e38}>",
        "m = Where(seen, a, k) y = Softmax(m)",
        {"x": ONES, "seen": np.array([[False]])},
    ),
    "filled mask": (
        "(float[B,8] x, float[B,8] hidden) => (float[B,8] y)",
        "s = Shape(a) k = ConstantOfShape<value=float[1]{-3.4e38}>(s) b = Cast<to=9>(hidden) m = Where(b, k, a) y = Softmax(m)",
        {"x": ONES, "hidden": ONES},
    ),
    "sum": (
        "(float[B,T,8] x) => (float[B,1,8] y) <int64[1] one = {1}>",
        "s = Sigmoid(a) p = Mul(s, s) n = ReduceSum(p, one) d = ReduceSum(s, one) y = Div(n, d)",
        {"x": np.tile(ROWS, (1, 100_000, 1))},
    ),
    "Gram matrix": (
        "(float[B,T,8] x) => (float[B,8,8] y) <int64 one = {1}>",
        "t = Transpose<perm=[0,2,1]>(a) g = MatMul(t, a) s = Shape(x) n = Gather(s, one) f = Cast<to=1>(n) y = Div(g, f)",
        {"x": np.tile(ROWS, (1, 100_000, 1))},
    ),
}


@pytest.mark.parametrize("kind", HAZARDS)
def test_rules_keep_what_no_sample_would_show(kind):
    header, body, values = HAZARDS[kind]
    model = parse(f"g {header.replace(') =>', ', float[8,8] w_a) =>')} {{ a = MatMul(x, w_a) {body} }}")
    harmless = feed(model, 9) | {name: np.zeros((2, 8), "f") for name in values if name == "hidden"}
    result, _ = halved(model, inputs=harmless)
    assert weights(result)["w_a"].dtype == np.float16
    assert_agree(model, result, values)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("k = Constant<value=float{3000}>() a = Mul(r, k) m = Mul(a, a) y = Sqrt(m)", "overflow"),
        ("k = Constant<value=float{1e-4}>() a = Mul(r, k) m = Mul(a, a) y = Sqrt(m)", "too small"),
        ("k = Constant<value=float{5000}>() m = Sum(r, k) a = Relu(m) y = Sub(a, k)", "accuracy"),
    ],
)
def test_measuring_keeps_what_would_be_harmed_and_not_its_neighbours(body, reason):
    """The CPU provider would get each of these right in float16, as it works in float32 between the nodes."""
    model = parse(f"g (float[64] x) => (float[64] y) {{ s = Tanh(x) t = Softsign(s) r = Abs(t) {body} }}")
    result, said = halved(model)
    assert (types_of(result)["m"], types_of(result)["s"]) == (FLOAT, FLOAT16)
    assert reason in said


CANCELS = "g (float[64] x) => (float[64] y) <float k = {100}> { r = Tanh(x) m = Sum(r, k) a = Relu(m) y = Sub(a, k) }"


def test_the_summary_names_the_rtol_that_converts_the_rest():
    _, said = halved(parse(CANCELS))
    result, again = halved(parse(CANCELS), rtol=float(said.partition("--rtol ")[2].split()[0]))
    assert types_of(result)["m"] == FLOAT16
    assert "accuracy" not in again


def test_verify_rounds_as_a_gpu_does():
    rounded, _ = halved(parse(CANCELS), rtol=1)
    assert verify(parse(CANCELS), rounded, rtol=1e-2, providers=["cpu"]).mismatches


def test_it_gives_ground_until_verification_passes(monkeypatch):
    """Here the first measurement is blind."""
    plain = choice._Choice.keep_accuracy
    monkeypatch.setattr(choice._Choice, "keep_accuracy", lambda *a: [] if a[-1] == 1 / 2 else plain(*a))
    assert types_of(halved(parse(CANCELS), rtol=1e-2)[0])["m"] == FLOAT


def test_raw_pixels_decide_only_for_a_model_that_takes_them():
    text = "g (float[N,64] x, float[64,64] w_a) => (float[N,64] y) <float k = {%s}, float gain = {100}> { s = Div(x, k) a = MatMul(s, w_a) b = Abs(a) y = Mul(b, gain) }"
    result, said = halved(parse(text % "1.5"))
    assert (ops(result)["Cast"], "Kept" in said, "assumed to be normalized" in said) == (2, False, True)
    assert "as large as 255" in halved(parse(text % "255"))[1]


def test_a_cache_is_measured_as_the_model_fills_it(monkeypatch):
    text = """g (float[B,S,4] x, float[B,P,4] past, float[4,4] w_a) => (float[B,T,4] present) {
      a = MatMul(x, w_a)
      k = Sigmoid(a)
      present = Concat<axis=1>(past, k)
    }"""
    caches, plain = [], Gauge.verdicts
    monkeypatch.setattr(Gauge, "verdicts", lambda g, *a: caches.extend(f["past"] for f in g._samples) or plain(g, *a))
    halved(parse(text))
    assert all(cache.size and 0 <= cache.min() <= cache.max() <= 1 for cache in caches)
    assert caches


def test_inside_if_and_loop_with_kept_tensors_and_float_only_operands():
    text = """
    g (float[1,2,4,4] x, bool c, float[2,2,1,1] w_a) => (float[1,2,8,8] y) <float[4] s = {1,1,2,2}, int64 n = {3}, float k = {9000}> {
      a = Conv(x, w_a)
      r = Tanh(a)
      u = Resize(r, , s)
      b = If(c) <then_branch = t () => (float[1,2,8,8] p) { i = Mul(u, k) j = Mul(i, i) p = Softsign(j) },
                 else_branch = e () => (float[1,2,8,8] p) { i = Conv(u, w_a) p = Relu(i) }>
      y = Loop(n, , b) <body = l (int64 step, bool go, float[1,2,8,8] v) => (bool more, float[1,2,8,8] z) {
        more = Identity(go)
        w = Conv(v, w_a)
        z = Sigmoid(w)
      }>
    }"""
    result, said = halved(parse(text), keep=["a"])
    assert [types_of(result)[name] for name in "aru"] == [FLOAT, FLOAT16, FLOAT16]
    assert (weights(result)["w_a"].dtype, weights(result)["s"].dtype) == (np.float16, np.float32)
    assert "overflow: Mul 'j', Softsign 'p'" in said


def test_behind_an_operator_of_onnxruntime_and_in_a_function():
    text = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1, "local" : 1]>
    g (float[N,8] x, float[8] w_b, float[8,8] w_a) => (float[N,8] y) { a = com.microsoft.BiasGelu(x, w_b) y = local.F(a, w_a) }
    <domain: "local", opset_import: ["" : 17]> F (p, w) => (q) { m = MatMul(p, w) q = Tanh(m) }"""
    assert weights(halved(parse(text))[0])["w_a"].dtype == np.float16


def test_an_lstm_with_an_omitted_output():
    text = 'g (float[T,1,4] x, float[1,12,4] w_w, float[1,12,3] w_r) => (float[1,1,3] h) { "", h = LSTM<hidden_size=3>(x, w_w, w_r) }'
    assert weights(halved(parse(text))[0])["w_w"].dtype == np.float16


def test_a_choice_by_argmax_does_not_hold_the_conversion_back():
    text = "g (float[400,8] x, float[8,50] w_a) => (int64[400,1] y) { a = MatMul(x, w_a) y = ArgMax<axis=1>(a) }"
    assert weights(halved(parse(text))[0])["w_a"].dtype == np.float16


TWO = "g (float[N,40] x, float[40,40] w_a, float[40,40] w_b) => (float[N,40] y) { [first] a = MatMul(x, w_a) t = Relu(a) y = MatMul(t, w_b) }"


@pytest.mark.parametrize(("name", "whole"), [("first", {"w_a"}), ("MatMul", {"w_a", "w_b"})])
def test_named_nodes_and_operators_stay(name, whole):
    result, said = halved(parse(TWO), keep_float32=[name])
    assert {key for key, array in weights(result).items() if array.dtype == np.float32} == whole
    assert "your request" in said


def test_float16_inputs_and_outputs_and_the_way_back():
    result, _ = halved(parse(TWO), float16_io=True)
    assert (ops(result), set(types_of(result).values())) == ({"MatMul": 2, "Relu": 1}, {FLOAT16})
    back, _ = halved(result, dtype="fp32")
    assert (ops(back), set(types_of(back).values())) == ({"MatMul": 2, "Relu": 1}, {FLOAT})
    assert_agree(parse(TWO), back, feed(back, 9))


def test_a_time_step_stays_float32_among_float16_inputs():
    header, body, _ = HAZARDS["time steps"]
    result, said = halved(parse(f"g {header} {{ a = Tanh(x) {body} }}"), float16_io=True)
    assert [types_of(result)[name] for name in ("x", "at", "y")] == [FLOAT16, FLOAT, FLOAT16]
    assert "except 'at'" in said


@pytest.mark.parametrize("name", ["MatMul", "m"])
def test_a_kept_node_stays_float32_once_it_is_merged(name):
    model = parse("""g (float[N,64] x, float[64,64] w_a, float[64] w_b) => (float[N,64] y) {
        [m] p = MatMul(x, w_a) a = Add(p, w_b) y = Relu(a) }""")
    result, _ = halved(model, keep_float32=[name])
    assert {array.dtype.name for array in weights(result).values()} == {"float32"}


def test_an_input_that_is_an_output_too():
    model = parse("g (float[B,8] x, float[8,8] w_a) => (float[B,8] x, float[B,8] y) { y = MatMul(x, w_a) }")
    result, _ = halved(model)
    assert_agree(model, result, feed(model, 9))
