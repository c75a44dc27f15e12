"""Only rounding is excused, the summary gives the true error, and whatever is left out is a gap."""

import threading
import time

import numpy as np
import onnx
import pytest
from helpers import BLOCK, command, parse, run, weights
from onnx import numpy_helper

from dbb_onnx import InputError, optimize, runtime, verify
from dbb_onnx.checks.harness import Runner
from dbb_onnx.graph import Rewrite
from dbb_onnx.passes.cleanup import remove_neutral
from dbb_onnx.report import wording

DECODER = """
g (int64[B,S] ids, int64[B,T] mask, int64[B,S] position, float[B,P,8] cache, float[20,8] w_table, float[8,8] w_q,
   float[8,8] w_k, float[8,20] w_head, float[8] p_rate) => (float[B,S,20] y)
  <float epsilon = {1e-5}, float one = {1}, float masked = {-10000}, float farthest = {100000},
   float kept = {1}, int64[1] second = {1}, int64[1] last = {2}> {
  tokens = Gather(w_table, ids)
  real = Cast<to=1>(position)
  near = Min(real, farthest)
  column = Unsqueeze(near, last)
  angle = Mul(column, p_rate)
  wave = Sin(angle)
  x = Add(tokens, wave)
  square = Mul(x, x)
  mean = ReduceMean<axes=[2]>(square)
  safe = Add(mean, epsilon)
  size = Sqrt(safe)
  normal = Div(x, size)
  q = MatMul(normal, w_q)
  k = MatMul(normal, w_k)
  old = Mul(cache, kept)
  keys = Concat<axis=1>(old, k)
  turned = Transpose<perm=[0,2,1]>(keys)
  scores = MatMul(q, turned)
  seen = Cast<to=1>(mask)
  hidden = Sub(one, seen)
  bias = Mul(hidden, masked)
  row = Unsqueeze(bias, second)
  biased = Add(scores, row)
  shares = Softmax(biased)
  mixed = MatMul(shares, keys)
  y = MatMul(mixed, w_head)
}"""
FAULTS = {"epsilon": 1e-2, "masked": 0, "kept": -1, "farthest": 1024}


def with_constant(model, name, value):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(each for each in copy.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value, np.float32), name))
    return copy


def summary(verification):
    return " ".join(line.text for line in wording.checks(verification))


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_epsilon_mask_cache_or_late_position_is_caught(name):
    model = parse(DECODER)
    assert verify(model, with_constant(model, name, FAULTS[name])).mismatches


@pytest.mark.parametrize("seed", range(9))
def test_one_wrong_weight_in_a_decoder_is_caught(seed):
    model, name = parse(DECODER), ("w_table", "w_k", "w_head")[seed % 3]
    values = weights(model)[name].copy()
    values.flat[np.random.default_rng(seed).integers(values.size)] += 0.1
    assert verify(model, with_constant(model, name, values)).mismatches


def test_a_right_decoder_passes():
    assert optimize(parse(DECODER), strict=True).report.verification.ok


def test_a_mask_that_is_read_by_position_is_as_long_as_the_cache_and_the_tokens():
    model = parse("""g (float[1,S] new, float[1,P] cache, int64[1,T] mask) => (float[1,L] y)
      <float kept = {1}, int64 zero = {0}, int64 one = {1}> {
      old = Mul(cache, kept)
      all = Concat<axis=1>(old, new)
      shape = Shape(all)
      length = Gather(shape, one)
      positions = Range(zero, length, one)
      picked = Gather<axis=1>(mask, positions)
      seen = Cast<to=1>(picked)
      y = Mul(all, seen)
    }""")
    assert verify(model, model).ok
    assert verify(model, with_constant(model, "kept", -1)).mismatches


SMALL_CHANGES = {
    "an epsilon under a logarithm": ("float[1,64] y", "r = Relu(x) s = Add(r, k) y = Log(s)", 1e-10, 1e-7),
    "half of a mask": ("bool[1,64] y", "s = Mul(x, faint) t = Add(s, one) y = Greater(t, k)", 1, 1.00009),
    "an unread bfloat16": ("float[1,64] y", "unread = Cast<to=16>(x) y = Mul(x, k)", 1, 1.04),
}


@pytest.mark.parametrize("name", SMALL_CHANGES)
def test_a_difference_that_rounding_does_not_explain_stands(name):
    output, body, right, wrong = SMALL_CHANGES[name]
    constants = f"<float k = {{{right}}}, float one = {{1}}, float faint = {{3e-5}}>"
    model = parse(f"g (float[1,64] x) => ({output}) {constants} {{ {body} }}")
    assert verify(model, with_constant(model, "k", wrong)).mismatches


def test_small_errors_in_many_layers_add_up():
    layers = " ".join(f"a{i} = Mul(t{i}, k) t{i + 1} = Abs(a{i})" for i in range(24))
    model = parse(f"g (float[1,64] t0) => (float[1,64] t24) <float k = {{1}}> {{ {layers} }}")
    assert verify(model, with_constant(model, "k", 1.00002)).mismatches


def test_the_second_model_does_not_choose_the_tolerance():
    text = "g (float[1,64] x) => (float[1,64] y) <float k = {K}> { p = Mul(x, k) h = Cast<to=T>(p) y = Cast<to=1>(h) }"
    first = parse(text.replace("K", "1.1").replace("T>", "1>"))
    assert verify(first, parse(text.replace("K", "1.1").replace("T>", "10>"))).ok
    assert verify(first, parse(text.replace("K", "1.108").replace("T>", "10>"))).mismatches
    assert verify(first, parse(text.replace("K", "1.14").replace("T>", "16>"))).mismatches


def test_an_output_in_float16_does_not_loosen_the_one_beside_it():
    model = parse("""g (float[1,64] x) => (float[1,64] y, float16[1,64] z) <float k = {1}> {
      y = Mul(x, k)
      z = Cast<to=10>(x)
    }""")
    assert [each.tensor for each in verify(model, with_constant(model, "k", 1.003)).mismatches] == ["y"]


@pytest.mark.parametrize(("gain", "words"), [(300, "as far as rounding moves"), (1e7, "say nothing")])
def test_an_excused_difference_is_printed_as_it_is(gain, words):
    text = BLOCK.replace("y = Add(a, b)", f"s = Add(a, b) r = Abs(s) g = Constant<value_float={gain:.1f}>()")
    text = text.replace(">()", ">() m = Mul(r, g) y = Sin(m)")
    verification = optimize(parse(text), strict=True, keep=["r"], inputs=sample()).report.verification
    assert verification.error > 1e-4
    assert words in summary(verification)
    assert f"{verification.error:.1e}" in summary(verification)
    assert f"tolerance of {verification.comparisons[0].tolerance:.1e}" in summary(verification)


def test_rounding_that_grows_between_two_cuts_is_held_against_a_control_of_that_stage():
    text = """g (float[1,64] x) => (float[1,64] y) <float a = {%s}, float b = {%s}> {
      m%s = Mul(x, a)  n%s = Mul(m%s, b)  y = Sin(n%s) }"""
    first, same, other = (
        parse(text % (a, b, *[tag] * 4)) for a, b, tag in ((1.1, 3e4, 1), (3e4, 1.1, 2), (3e4, 1.2, 2))
    )
    values = np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)
    verification = verify(first, same, inputs=values)
    assert verification.ok
    assert "in stages" in summary(verification)
    assert verify(first, other, inputs=values).mismatches


def test_a_sum_that_cancels_carries_the_rounding_of_its_terms():
    text = "g (float[1,40,50] x) => (float[1,1,1] y) { t = Identity(x) %s }"
    first = parse(text % "y = ReduceMean<axes=[1,2]>(t)")
    second = parse(text % "m = ReduceMean<axes=[1]>(t) y = ReduceMean<axes=[2]>(m)")
    values = np.random.default_rng(0).normal(size=(1, 40, 50)).astype(np.float32)
    verification = verify(first, second, inputs=values - values.mean() + np.float32(2e-6))
    assert verification.error > 1e-4
    assert verification.ok


def sample():
    return np.random.default_rng(0).normal(1, 1, (1, 4, 9, 9)).astype(np.float32)


def test_a_sample_on_which_the_second_model_times_out_is_a_gap(monkeypatch):
    model, call = parse(BLOCK), Runner.__call__

    def late_once(self, feeds, seconds):
        outcomes = call(self, feeds, seconds)
        return [runtime.TimeLimit("too slow"), *outcomes[1:]] if len(feeds) > 1 else outcomes

    monkeypatch.setattr(Runner, "__call__", late_once)
    verification = verify(model, model)
    assert not verification.ok
    assert "time limit" in summary(verification)


def test_an_input_that_was_always_empty_is_a_gap():
    model = parse("""g (float[1,P] cache, float[1,4] x) => (float[1,4] y) <int64[2] shape = {1, 4}> {
      all = Concat<axis=1>(cache, x)
      y = Reshape(all, shape)
    }""")
    assert "'cache'" in verify(model, model).gaps[0]


def test_a_size_that_only_the_second_model_fixes_is_named():
    for fixed in ("1,4,H,W", "1,4,8,8"):
        verification = verify(parse(BLOCK), parse(BLOCK.replace("N,4,H,W", fixed)))
        assert "the second model fixes axis 0 of 'x' at 1" in summary(verification)


def test_a_generated_step_is_never_zero():
    model = parse("g (float[1,64,1] x, int64 step, int64 frame) => (float[1,F,K,2] y) { y = STFT(x, step, , frame) }")
    assert verify(model, model).ok


CLIPPED = "g (float[1,4] x) => (float[1,4] y) <float k = {100}> { y = Min(x, k) }"


def test_every_file_and_every_row_of_a_stack_is_a_sample(tmp_path):
    first, second, low, stack = (tmp_path / name for name in ("a.onnx", "b.onnx", "low.npy", "stack.npz"))
    onnx.save(parse(CLIPPED), first)
    onnx.save(with_constant(parse(CLIPPED), "k", 200), second)
    np.save(low, np.float32([[1, 2, 3, 4]]))
    np.savez(stack, x=np.float32([[1, 2, 3, 4], [1, 2, 3, 150], [4, 3, 2, 1]]))
    assert command("verify", first, second, "--inputs", low).exit_code == 0
    assert command("verify", first, second, "--inputs", stack, "--inputs", low).exit_code == 1
    assert command("verify", first, second, "--inputs", low, "--inputs", stack).exit_code == 1
    assert verify(first, second, inputs=np.float32([[[1, 2, 3, 4]], [[1, 2, 3, 150]]])).mismatches


def test_a_sample_that_does_not_run_is_a_gap_and_samples_give_the_same_inputs():
    model = parse(CLIPPED)
    assert "sample 2" in verify(model, model, inputs=[np.ones((1, 4)), np.ones((1, 5))]).gaps[0]
    with pytest.raises(InputError, match="different inputs"):
        verify(model, model, inputs=[np.ones((1, 4)), {}])


def test_a_wrong_clean_up_of_a_large_tensor_is_left_out(monkeypatch):
    def drop(node, graph):
        return Rewrite({node.outputs[0]: node.inputs[0]}, [node])

    monkeypatch.setitem(remove_neutral.PASS.rewriters, "Neg", drop)
    model = parse("g (float[1100,1100] x) => (float[1100,1100] y) { t = Sin(x) u = Neg(t) y = Abs(u) }")
    assert [fault.tensor for fault in optimize(model).report.verification.faults] == ["u"]


def test_merged_weights_that_waited_on_disk_are_written_and_returned(tmp_path, monkeypatch):
    monkeypatch.setattr("dbb_onnx.files.storage.HELD_BYTES", 0)
    model = parse("""g (float[2,600] x, float[600,600] w_a, float[600,4] w_down, float[4,600] w_up) => (float[2,600] y) {
      a = MatMul(x, w_a)
      down = MatMul(x, w_down)
      up = MatMul(down, w_up)
      y = Add(a, up)
    }""")
    feed = {"x": np.random.default_rng(0).standard_normal((2, 600), np.float32)}
    (expected,) = run(model, feed)
    for name, is_external in (("alone", False), ("with_data", True)):
        source, output = tmp_path / f"{name}.onnx", tmp_path / f"{name}.out.onnx"
        onnx.save(model, source, save_as_external_data=is_external, location="weights")
        result = optimize(source, output, strict=True).model
        assert len(result.graph.node) == 1
        for each in (output, *([] if is_external else [result])):
            np.testing.assert_allclose(run(each, feed)[0], expected, atol=1e-3)


def test_a_clean_up_of_a_tensor_of_unknown_rank_is_checked():
    model = parse("g (float[1,N] x) => (float[] y) { s = Squeeze(x) t = Identity(s) y = Sin(t) }")
    result, _ = optimize(model, strict=True)
    assert len(result.graph.node) == 2


def test_an_unread_cast_beside_a_branch_without_nodes_does_not_widen_the_tolerance():
    text = """g (float[N,8] x, bool c) => (float[N,8] y) <float gain = {%s}> {
      unread = Cast<to=16>(x)
      bias = If(c) <then_branch = a () => (float p) { p = Constant<value_float=1.0>() },
                    else_branch = b () => (float q) { q = Constant<value_float=2.0>() }>
      moved = Add(x, bias)
      y = Mul(moved, gain)
    }"""
    assert verify(parse(text % "1.0"), parse(text % "1.02")).mismatches


def test_the_original_runs_beside_the_rewriting_and_stops_if_that_fails(monkeypatch):
    running, runs, plain_run = threading.Event(), [], runtime.Session.run

    def counted(*arguments):
        runs.append(running.set())
        time.sleep(0.02)
        return plain_run(*arguments)

    def failing(node, graph):
        assert running.wait(30)
        raise KeyError("mine")

    monkeypatch.setattr(runtime.Session, "run", counted)
    with pytest.raises(KeyError, match="mine"):
        optimize(parse(BLOCK), rewrites=[failing], providers=["cpu"])
    assert len(runs) < 40  # of its 51 samples
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPoolExecutor")]
