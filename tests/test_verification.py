"""The verifier catches what is wrong, raises no false alarm, and says what it did not check."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import onnx
import pytest
from helpers import BLOCK, SAMPLE, command, feed, ops, parse, unannotated, weights
from onnx import numpy_helper

from dbb_onnx import InputError, VerificationError, apply_passes, optimize, runtime, verify
from dbb_onnx.pipeline import driver
from dbb_onnx.testing import assert_equivalent


def one_wrong_weight(kernel, bias, conv):
    kernel[2, 1, 0, 2] += 0.01


def swapped_channels(kernel, bias, conv):
    kernel[[0, 1]] = kernel[[1, 0]]


def dropped_bias(kernel, bias, conv):
    del conv.input[2]


def shifted_window(kernel, bias, conv):
    next(attribute for attribute in conv.attribute if attribute.name == "pads").ints[:] = [2, 1, 0, 1]


def not_a_number(kernel, bias, conv):
    bias[3] = np.nan


def infinite(kernel, bias, conv):
    bias[3] = np.inf


def does_not_run(kernel, bias, conv):
    conv.input[1] = conv.input[2]


FAULTS = [one_wrong_weight, swapped_channels, dropped_bias, shifted_window, not_a_number, infinite, does_not_run]


def with_tail(tail, output="float[N,6,H,W] z", inputs=""):
    text = BLOCK.replace("(float[N,6,H,W] y)", f"({output})").replace("] x,", f"] x, {inputs}")
    return parse(text.replace("y = Add(a, b)", f"y = Add(a, b)\n{tail}"))


def plant(monkeypatch, fault):
    """Make every merge go wrong in this way."""
    honest = driver.emit

    def emit(form, build):
        name = honest(form, build)
        conv = build.nodes[-1]
        arrays = [tensor.value().copy() for tensor in conv.inputs[1:]]
        fault(*arrays, conv.proto)
        planted = {
            tensor.name: build.constant("planted", array) for tensor, array in zip(conv.inputs[1:], arrays, strict=True)
        }
        conv.proto.input[:] = [planted.get(each, each) for each in conv.proto.input]
        conv.inputs, conv.arity = [build[each] for each in conv.proto.input], len(conv.proto.input)
        return name

    monkeypatch.setattr(driver, "emit", emit)


def mutated(model, fault):
    result = apply_passes(model)
    conv, arrays = result.graph.node[0], {name: array.copy() for name, array in weights(result).items()}
    fault(arrays[conv.input[1]], arrays[conv.input[2]], conv)
    del result.graph.initializer[:]
    result.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return result


@pytest.mark.parametrize("fault", FAULTS)
def test_two_models_that_differ_fail(fault):
    model = parse(BLOCK)
    assert_equivalent(model, apply_passes(model))
    with pytest.raises(AssertionError, match="'y'"):
        assert_equivalent(model, mutated(model, fault))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "tail", ["z = local.Custom(y)", "t = GlobalAveragePool(y) z = Sign(t)"], ids=["custom", "masked"]
)
def test_a_wrong_region_is_left_as_it_was(fault, tail, monkeypatch):
    plant(monkeypatch, fault)
    model = with_tail(tail, "float[N,6,U,V] z")
    result, report = optimize(model)
    assert unannotated(result) == model
    assert [fault.tensor for fault in report.verification.faults] == ["y"]
    with pytest.raises(VerificationError, match="wrong"):
        optimize(model, strict=True)


def test_a_wrong_border_is_caught_and_called_one(monkeypatch):
    model = parse("""g (float[1,4,40,40] x, float[4,4,1,1] w_a, float[4] w_ab, float[6,4,3,3] w_b) => (float[1,6,40,40] y) {
      t = Conv(x, w_a, w_ab)
      y = Conv<pads=[1,1,1,1]>(t, w_b)
    }""")
    monkeypatch.setattr("dbb_onnx.algebra.bias.Bias.equals", lambda *_: True)
    assert "along the border only" in verify(model, apply_passes(model)).failure()
    result, report = optimize(model)
    assert unannotated(result) == model
    assert "along the border only" in str(report.verification.faults[0])


def test_an_error_in_a_faint_channel_is_caught(monkeypatch):
    model = parse("""g (float[1,4,9,9] x, float[2,4,3,3] w_a, float[2] w_ab) => (float[1,2,7,7] y) <float[2,1,1] gain = {1, 0.01}> {
      t = Conv(x, w_a, w_ab)
      y = Mul(t, gain)
    }""")
    plant(monkeypatch, lambda kernel, bias, conv: np.multiply(kernel[1], 1.002, out=kernel[1]))
    assert optimize(model).report.verification.faults


def test_a_failure_names_the_tolerance_that_would_pass():
    model = parse(BLOCK)
    wrong = mutated(model, one_wrong_weight)
    shapes = {"x": (1, 4, 12, 12)}
    failure = verify(model, wrong, input_shapes=shapes).failure()
    rtol, atol = map(float, re.search(r"in the interior.*rtol (\S+) or atol (\S+) would pass", failure).groups())
    assert verify(model, wrong, rtol=rtol, input_shapes=shapes).ok
    assert verify(model, wrong, atol=atol, input_shapes=shapes).ok
    assert not verify(model, wrong, rtol=rtol / 2, input_shapes=shapes).ok


def test_a_whole_model_that_fails_is_not_written(monkeypatch, tmp_path):
    plant(monkeypatch, one_wrong_weight)
    monkeypatch.setattr("dbb_onnx.checks.regions.RegionCheck.add", lambda self, graph, rewrites: None)
    onnx.save(parse(BLOCK), tmp_path / "in.onnx")
    result = command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [tmp_path / "in.onnx"])
    assert "'y'" in result.stderr


@pytest.mark.parametrize(
    ("tail", "inputs", "reason"),
    [
        ("z = local.Custom(y)", "", "Custom"),
        ("size = Constant<value_ints=[1, 6, 53, 59]>() z = Reshape(y, size)", "", "--inputs"),
        ("zero = Sub(y, y) z = Relu(zero)", "", "constant"),
        ("zero = Sub(y, y) z = Div(zero, zero)", "", "no finite value"),
    ],
)
def test_regions_are_checked_where_the_whole_cannot_be(tail, inputs, reason, tmp_path):
    onnx.save(with_tail(tail, inputs=inputs), tmp_path / "in.onnx")
    result = command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert result.exit_code == 0
    assert re.search(f"Verified 1 region.*Did not compare the whole model.*{reason}", result.output, re.DOTALL)
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "strict.onnx", "--strict").exit_code == 1
    assert not (tmp_path / "strict.onnx").exists()
    assert command("verify", tmp_path / "in.onnx", tmp_path / "out.onnx").exit_code == 1


def test_real_inputs_make_a_comparison_possible(tmp_path):
    onnx.save(with_tail("z = Reshape(y, size)", inputs="int64[4] size,"), tmp_path / "in.onnx")
    np.savez(tmp_path / "real.npz", x=np.linspace(-1, 1, 100).reshape(1, 4, 5, 5), size=[1, 6, 5, 5])
    options = ("--inputs", tmp_path / "real.npz")
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--strict", *options).exit_code == 0
    assert command("verify", tmp_path / "in.onnx", tmp_path / "out.onnx", *options).exit_code == 0


TIED = """g (float[1,4,16,16] x, float[1,4,3,3] w_a, float[1,4,1,1] w_b, float[1,256,4] p_boxes) => (OUTPUT)
<int64[1] k = {5}, int64[3] one = {1, 1, 256}, float level = {0.5}> {
  a = Conv<pads=[1,1,1,1]>(x, w_a)
  b = Conv(x, w_b)
  y = Add(a, b)
  a2 = Conv<pads=[1,1,1,1]>(x, w_a)
  bent = Max(a2, a2)
  b2 = Conv(x, w_b)
  twin = Add(bent, b2)
  TAIL
}"""
TIES = {
    "ArgMax": ("int64[1,1,16,16] z", "both = Concat<axis=1>(y, twin) z = ArgMax<axis=1>(both)"),
    "beside a moved node": (
        "int64[1,1,16,16] z, float[1,1,16,16] v",
        """both = Concat<axis=1>(y, twin) z = ArgMax<axis=1>(both)
        last = Transpose<perm=[0,2,3,1]>(bent) soft = Sigmoid(last) v = Transpose<perm=[0,3,1,2]>(soft)""",
    ),
    "TopK": (
        "float[1,5,16,16] v, int64[1,5,16,16] z",
        "all = Concat<axis=1>(y, twin, y, twin, y) v, z = TopK<axis=1>(all, k)",
    ),
    "NMS": (
        "int64[M,3] z",
        "gap = Sub(y, twin) near = Add(gap, level) rows = Reshape(near, one) z = NonMaxSuppression(p_boxes, rows, k)",
    ),
}


@pytest.mark.parametrize("name", TIES)
def test_a_near_tie_is_no_alarm_but_a_fault_before_it_is(name):
    model = parse(TIED.replace("OUTPUT", TIES[name][0]).replace("TAIL", TIES[name][1]))
    report = optimize(model, strict=True, keep=["y"]).report
    assert "in stages" in report.verification.comparisons[0].notes[0]

    wrong = apply_passes(model, keep=["y"])
    kernel = next(tensor for tensor in wrong.graph.initializer if tensor.name == wrong.graph.node[0].input[1])
    kernel.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(kernel) * 1.01, kernel.name))
    assert verify(model, wrong).mismatches


@pytest.mark.parametrize("sizes", ["1,4,8,8", "N,4,H,W"])
def test_a_model_that_stays_as_it_is_counts_as_verified(sizes):
    verification = optimize(parse(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = Relu(x) }}")).report.verification
    assert (verification.ok, verification.comparisons[0].compared) == (True, ["y"])


def test_each_run_has_its_own_time_limit():
    session, values = runtime.Session(parse(BLOCK)), feed(parse(BLOCK), 8)
    with suppress(runtime.TimeLimit):
        session.run(values, 0.01)
    time.sleep(0.05)
    assert session.run(values, 60)["y"].size


def test_another_kind_of_tie_breaking_is_a_difference():
    text = "g (float[1,4,8,8] x) => (int64[1,1,8,8] z) { t = Relu(x) z = ArgMax<axis=1>(t) }"
    assert verify(parse(text), parse(text.replace("axis=1", "axis=1, select_last_index=1"))).mismatches


@pytest.mark.parametrize("strides", ["[1,1]", "[2,2]"])
def test_same_padding_with_dilation_is_checked_on_a_padded_copy(strides):
    model = parse(f"""g (float[N,4,H,W] x, float[6,4,3,3] w_a, float[6,1,1] w_gain) => (float[N,6,U,V] y) {{
      t = Conv<auto_pad="SAME_UPPER", dilations=[2,2], strides={strides}>(x, w_a)
      y = Mul(t, w_gain)
    }}""")
    result, report = optimize(model, strict=True)
    assert ops(result) == {"Conv": 1}
    assert "explicit padding" in report.verification.comparisons[0].notes[0]


def test_other_inputs_or_outputs_are_a_difference():
    assert "only one of the models" in verify(parse(BLOCK), with_tail("z = Identity(y)")).failure()


def test_a_fault_at_other_sizes_or_flags_is_caught():
    text = "g (float[N,4] x, bool flag) => (float[N,4] y) { minus = Neg(x) y = Where(flag, x, OTHER) }"
    assert verify(parse(text.replace("OTHER", "minus")), parse(text.replace("OTHER", "x"))).mismatches


def test_a_library_of_custom_operators_is_loaded():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = with_tail("z, rest = ai.onnx.contrib.NegPos(y)")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    assert not optimize(model).report.verification.ok
    assert optimize(model, custom_ops=[library]).report.verification.ok


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(given, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | given
    script = "import dbb_onnx, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected


def test_a_half_precision_model_that_amplifies_rounding_is_compared_in_stages():
    text = """g (float16[1,64,8,8] x, float16[4,64,3,3] w_a, float16[4,64,3,3] w_b) => (float16[1,4,6,6] z) <float gain32 = {GAIN}> {
      gain = Cast<to=10>(gain32)
      a = Conv(x, w_a)
      b = Conv(x, w_b)
      y = Add(a, b)
      steep = Mul(y, gain)
      z = Sin(steep)
    }"""
    model = parse(text.replace("GAIN", "0.7"))
    result, report = optimize(model, strict=True)
    assert "in stages" in report.verification.comparisons[0].notes[0]
    assert report.verification.error > 1e-2  # from end to end
    assert verify(model, result, rtol=1e-2).mismatches
    assert verify(model, parse(text.replace("GAIN", "0.701"))).mismatches


def test_a_model_that_runs_at_one_common_size_is_compared_at_that_size():
    model = with_tail("size = Constant<value_ints=[1, 6, 48, -1]>() rows = Reshape(y, size) z = Add(rows, y)")
    assert optimize(model).report.verification.ok


@pytest.mark.parametrize("last", ["Softmax", "Identity"])
def test_a_mask_does_not_hide_an_error_beside_it(last):
    text = f"""g (float[2,4] x, float[4,4] w_a) => (float[2,4] y) <float[4] mask = {{0, 0, 0, -1e9}}> {{
      scores = MatMul(x, w_a)
      signed = SIGN(scores)
      masked = Add(signed, mask)
      y = {last}(masked)
    }}"""
    assert verify(parse(text.replace("SIGN", "Identity")), parse(text.replace("SIGN", "Neg"))).mismatches


def test_a_half_precision_head_with_one_value_a_channel_is_no_alarm():
    model = parse("""g (float16[1,512] x, float16[512,1000] w_a, float16[1000] p_gain) => (float16[1,1000] y) {
      t = MatMul(x, w_a)
      y = Mul(t, p_gain)
    }""")
    assert ops(optimize(model, strict=True).model) == {"MatMul": 1}


def test_a_corrupt_inputs_file_is_bad_input(tmp_path):
    np.savez_compressed(tmp_path / "real.npz", x=np.arange(4096.0))
    data = (tmp_path / "real.npz").read_bytes()
    (tmp_path / "real.npz").write_bytes(data[:60] + b"\xff" * 40 + data[100:])
    with pytest.raises(InputError, match="npz"):
        verify(SAMPLE, SAMPLE, inputs=tmp_path / "real.npz")
