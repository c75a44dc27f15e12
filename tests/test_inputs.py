"""Verification finds inputs that tell models apart, and on which they run, by itself and in time."""

import numpy as np
import onnx
import pytest
from helpers import BLOCK, ROOT, SAMPLE, command, parse, run, weights
from onnx import numpy_helper

from dbb_onnx import InputError, apply_passes, optimize, verify

PAIRS = ROOT / "tests" / "verification"


def pair(text, old, new):
    assert old in text
    return parse(text), parse(text.replace(old, new))


@pytest.mark.parametrize("first", sorted(PAIRS.glob("differ/*_a.onnxtxt")), ids=lambda path: path.stem)
def test_pairs_that_differ(first):
    a, b = (parse(path.read_text()) for path in (first, first.with_name(first.name.replace("_a.", "_b."))))
    assert verify(a, b).mismatches
    assert verify(a, a).ok


@pytest.mark.parametrize("path", sorted(PAIRS.glob("agree/*")), ids=lambda path: path.stem)
def test_models_that_are_hard_to_run_or_compare(path):
    assert optimize(parse(path.read_text()), strict=True).report.changes


DIFFERENCES = {
    "Relu6": (
        "g (float[1,8] x) => (float[1,8] y) <float low = {0}, float top = {6}> { y = Clip(x, low, top) }",
        "low, top)",
        "low)",
    ),
    "implied range": (
        "g (float[4,8] x) => (float[4,8] y) <float mean = {5000}, float std = {40}, float k = {1}> { c = Sub(x, mean) n = Div(c, std) r = Relu(n) y = Mul(r, k) }",
        "k = {1}",
        "k = {2}",
    ),
    "flags apart": (
        "g (float[4,8] x, bool a, bool b) => (float[4,8] y) { n = Neg(x) f = And(a, b) y = Where(f, x, n) }",
        "And",
        "Or",
    ),
    "sample rate": (
        "g (float[4,8] x, int64 rate) => (float[4,8] y) <int64 usual = {16000}> { e = Equal(rate, usual) n = Neg(x) y = Where(e, n, x) }",
        "Neg",
        "Abs",
    ),
    "a small mask": (
        "g (float16[1,16,16] x) => (float16[1,16,16] y) <float k = {0.2}, float low = {-100}, float one = {1}> "
        "{ f = Cast<to=1>(x) m = Greater(f, one) t = Tanh(f) s = Mul(t, k) a = Where(m, low, s) h = Cast<to=10>(a) y = Softmax(h) }",
        "k = {0.2}",
        "k = {0.02}",
    ),
    "faint scores": (
        "g (float16[1,4,50] b, float16[1,9,50] s) => (float16[1,13,50] y) <float side = {640}, float k = {0.004}> "
        "{ sh = Cast<to=10>(side) kh = Cast<to=10>(k) p = Sigmoid(b) q = Sigmoid(s) u = Mul(p, sh) v = Mul(q, kh) y = Concat<axis=1>(u, v) }",
        "0.004",
        "0",
    ),
    "beside a draw": ("g (float[4,8] x) => (float[4,8] y) { r = RandomNormalLike(x) y = Add(x, r) }", "Add", "Sub"),
    "two draws": (
        "g (float[4,8] x) => (float[4,8] y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sum(x, a, b) }",
        "a, b)",
        "a, a)",
    ),
    "behind saturation": (
        "g (float[4,8] x) => (float[4,8] y) <float far = {900}> { t = Tanh(x) s = Add(t, far) y = Sigmoid(s) }",
        "900",
        "800",
    ),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_is_found_and_none_is_made_up(name):
    first, second = pair(*DIFFERENCES[name])
    assert verify(first, second).mismatches
    assert verify(first, first).ok


def test_one_row_of_a_large_table():
    first = parse("g (int64[1,4] ids, float[5000,8] w_e) => (float[1,4,8] y) { y = Gather(w_e, ids) }")
    second, table = onnx.ModelProto.FromString(first.SerializeToString()), weights(first)["w_e"].copy()
    table[1234, 5] += 1
    second.graph.initializer[0].CopyFrom(numpy_helper.from_array(table, "w_e"))
    assert verify(first, second).mismatches


def test_random_operators_get_the_same_draws():
    text = BLOCK.replace(
        "y = Add(a, b)",
        's = Add(a, b) on = Constant<value=bool{1}>() d = Dropout(s, "", on) r = RandomNormalLike(d) y = Add(d, r)',
    )
    assert "same random draws" in optimize(parse(text), strict=True).report.verification.comparisons[0].notes[0]


@pytest.mark.parametrize("frame", [160, 441])
def test_a_length_that_is_a_multiple_of_a_frame(frame):
    model = parse(
        f"g (float[1,T] x) => (float[F,{frame}] y) <int64[2] s = {{-1, {frame}}}> {{ r = Reshape(x, s) y = Tanh(r) }}"
    )
    assert verify(model, model).ok


def test_halving_and_doubling_many_times_asks_for_no_huge_input():
    steps = "".join(
        f"p{i} = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t{i})  r{i} = Resize(p{i}, , twice)  "
        f"t{i + 1} = Add(r{i}, t{i})  "
        for i in range(14)
    )
    model = parse(f"g (float[1,4,H,W] t0) => (float[1,4,H,W] t14) <float[4] twice = {{1, 1, 2, 2}}> {{ {steps} }}")
    assert verify(model, model).ok


def test_a_size_at_which_the_original_fails_is_named():
    model = parse("g (float[N,T] x, float[57] w_a) => (float[N,57] y) { y = Add(x, w_a) }")
    assert verify(model, model).ok
    model = parse("g (float[N,3] x) => (float[3] y) <int64[1] s = {3}> { y = Reshape(x, s) }")
    assert verify(model, model).comparisons[0].notes == ["the original did not run at a larger batch"]


def test_a_run_that_never_ends_is_stopped():
    model = parse("""g (float[4] x) => (float[4] y) <int64 turns = {1000000000000}> {
      y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[4] state) => (bool again, float[4] next) {
        again = Identity(go)
        next = Sin(state)
      }>
    }""")
    assert "--verify-seconds" in verify(model, model, verify_seconds=0.2).gaps[0]


def test_calls_that_expand_without_bound_are_not_loaded():
    function = '<domain: "local", opset_import: ["" : 17, "local" : 1]> F{} (a) => (c) {{ b = {op}(a) c = {op}(b) }}'
    functions = [function.format(level, op=f"local.F{level - 1}" if level else "Sin") for level in range(23)]
    model = parse("\n".join(["g (float[4] x) => (float[4] y) { y = local.F22(x) }", *functions]))
    assert "function calls expand" in verify(model, model).gaps[0]
    assert "function calls expand" in optimize(model).report.verification.gaps[0]


@pytest.mark.parametrize("seed", range(12))
def test_one_corrupt_weight_or_pad_is_caught_if_the_output_changes(seed):
    model, random = onnx.load(SAMPLE), np.random.default_rng(seed)
    wrong = apply_passes(model)
    conv = random.choice([node for node in wrong.graph.node if node.op_type == "Conv"])
    if seed % 3:
        tensor = next(each for each in wrong.graph.initializer if each.name == conv.input[seed % 3])
        values = numpy_helper.to_array(tensor).copy()
        values.flat[random.integers(values.size)] += 0.3 * np.abs(values).max()
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    else:
        next(each for each in conv.attribute if each.name == "pads").ints[:] = [2, 1, 0, 1]
    x = {"x": random.standard_normal((4, 3, 28, 28), np.float32)}
    (expected,), (actual,) = run(model, x), run(wrong, x)
    assert verify(model, wrong).mismatches or np.abs(expected - actual).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("shape", ["x:1,4,9,8", "x=1x4x9x8", "1,4,9,8", "x=[1, 4, 9, 8]"])
def test_shapes_as_people_type_them(shape, tmp_path):
    onnx.save(parse(BLOCK), tmp_path / "in.onnx")
    result = command(
        "optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--input-shape", shape, "--provider", "CPU"
    )
    assert "x=1,4,9,8" in result.output


def test_a_bare_array_is_for_the_only_input(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 4, 5, 5)))
    assert optimize(parse(BLOCK), inputs=tmp_path / "x.npy").report.assumed_shapes == {"x": [2, 4, 5, 5]}
    two = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")
    with pytest.raises(InputError, match="2 inputs"):
        verify(two, two, inputs=tmp_path / "x.npy")


def test_a_model_that_unit_noise_blows_up_is_compared_on_quieter_noise_at_several_sizes():
    text = """g (float[1,L] x) => (float[1,U] y) <float gain = {25}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {99}> {
      steep = Mul(x, gain)
      huge = Exp(steep)
      y = Slice(huge, zero, end, one)
    }"""
    same, shorter = pair(text, "{99}", "{40}")
    assert verify(same, same).ok
    assert verify(same, shorter).mismatches
    assert verify(*pair(text, "{25}", "{25.1}")).mismatches


def test_an_output_beside_one_that_blows_up_is_still_compared_on_unit_noise():
    text = """g (float[1,64] x) => (float[1,64] y, float[1,64] z) <float gain = {25}, float top = {1.5}> {
      steep = Mul(x, gain)
      y = Exp(steep)
      z = Min(x, top)
    }"""
    assert verify(*pair(text, "{1.5}", "{1.4}")).mismatches


def test_an_unchanged_model_that_unit_noise_says_nothing_about_gets_other_ranges():
    model = parse("g (float[1,8] x) => (float[1,8] y) <float c = {20}> { a = Sub(x, c) y = Sqrt(a) }")
    assert optimize(model, strict=True).report.verification.ok
