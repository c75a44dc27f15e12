"""Each alternative is exact, and the search keeps only what wins. The clock is replaced, so nothing here is timed."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import assert_close, assert_same, command, feed, ops, parse, run, view, weights
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import any_graph

from dbb_onnx import InputError, apply_passes, optimize
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.tune import winograd
from dbb_onnx.tune.channels import pad_channels
from dbb_onnx.tune.groups import widen_groups
from dbb_onnx.tune.search import Search

STAGE = """g (float[SHAPE] x, float[16,16,3,3] w_a, float[16] w_ab, float[16,16,3,3] w_b, float[24,16,3,3] w_c, float[24] w_cb)
  => (float[N,24,H,W] y, float[N,16,H,W] r) {
  a = Conv<pads=[1,1,1,1]>(x, w_a, w_ab)
  p = Relu(a)
  b = Conv<pads=[1,1,1,1]>(p, w_b)
  s = Add(b, x)
  r = LeakyRelu(s)
  y = Conv<pads=[1,1,1,1]>(r, w_c, w_cb)
}"""
GHOST = """g (float[1,8,6,6] x, float[6,8,1,1] w_a, float[6] w_ab, float[6,1,3,3] w_b, float[12,8,1,1] w_c, float[3,12,1,1] w_d,
  float[12,3,1,1] w_e, float[12,1,1] p_gain, float[8,12,1,1] w_f) => (float[1,8,12,12] y) <int64[4] larger = {1,12,12,12}> {
  a = Conv(x, w_a, w_ab)
  p = Relu(a)
  b = Conv<group=6, pads=[1,1,1,1]>(p, w_b)
  both = Concat<axis=1>(p, b)
  skip = Conv(x, w_c)
  sum = Add(both, skip)
  mean = ReduceMean<axes=[2,3]>(sum)
  d = Conv(mean, w_d)
  q = Relu(d)
  e = Conv(q, w_e)
  gate = Sigmoid(e)
  gated = Mul(gate, sum)
  scaled = Div(gated, p_gain)
  up = Resize(scaled, "", "", larger)
  y = Conv(up, w_f)
}"""


def rewritten(model, alternative):
    return Driver([alternative]).run(lambda: view(model)).to_model()


@pytest.mark.parametrize("shape", ["1,16,8,8", "2,16,7,13", "1,16,1,2"])
@pytest.mark.parametrize("variant", [(4,), (2,), (4, 3), (4, 0, True), (3, 0, True), (2, 5, True)], ids=str)
@pytest.mark.parametrize("opset", [9, 21])
def test_winograd_is_exact_in_standard_operators(variant, shape, opset):
    model = parse(STAGE.replace("SHAPE", shape), opset, 10)
    result = rewritten(model, winograd.as_pass(lambda run: winograd.Variant(*variant)))
    assert ops(result).keys() <= {
        "Gather",
        "Gemm",
        "MatMul",
        "Reshape",
        "Transpose",
        "Concat",
        "Add",
        "Relu",
        "LeakyRelu",
    }
    assert ops(result)["Transpose"] == 4  # in and out of two runs, which the second output parts
    assert_same(model, result)


def test_padded_channels_reach_through_a_concat_and_a_gate():
    model = parse(GHOST)
    result = rewritten(model, pad_channels(8))
    assert [len(weights(result)[node.input[1]]) for node in result.graph.node if node.op_type == "Conv"] == [
        8,
        8,
        16,
        8,
        16,
        8,
    ]
    assert not ops(result).keys() & {"Gather", "ReduceMean"}
    assert_same(model, result)


@pytest.mark.parametrize(
    ("weight", "groups", "expected"),
    [("16,2,3,3", 8, [(16, 8, 3, 3)]), ("32,1,3,3", 16, [(32, 8, 1, 1), (32, 1, 3, 3)])],
)
def test_narrow_groups_are_widened(weight, groups, expected):
    model = parse(
        f"g (float[N,16,H,W] x, float[{weight}] w_a) => (float[N,C,U,V] y) {{ y = Conv<group={groups}, strides=[2,1]>(x, w_a) }}"
    )
    result = rewritten(model, widen_groups(8))
    assert [weights(result)[node.input[1]].shape for node in result.graph.node] == expected
    assert_same(model, result)


def image_graph(seed):
    """Convs of odd widths and narrow groups on an image, between the operators that alternatives reach through."""
    random, lines, inputs = np.random.default_rng(seed), [], []
    channels = {"x": int(random.choice([4, 6, 8, 12]))}

    def add(width, expression):
        name = f"t{len(channels)}"
        lines.append(f"{name} = {expression}")
        channels[name] = int(width)
        return name

    def weight(*shape):
        inputs.append(f"float[{','.join(map(str, shape))}] w_{len(inputs)}")
        return f"w_{len(inputs) - 1}"

    def conv(data, width, groups=1):
        taps = random.choice([1, 3])
        operands = [data, weight(width, channels[data] // groups, taps, taps), weight(width)][: random.integers(2, 4)]
        return add(width, f"Conv<group={groups}, pads={[int(taps) // 2] * 4}>({', '.join(operands)})")

    last = "x"
    for kind in random.permutation(["grouped", "odd", *random.choice(["concat", "skip", "pool", "gate", "depth"], 3)]):
        width = channels[last]
        if kind == "grouped":
            groups, fan_in, fan_out = random.choice([4, 8]), random.choice([1, 2]), random.choice([2, 3])
            last = conv(conv(last, groups * fan_in), groups * fan_out, groups)
        elif kind == "odd":
            last = conv(last, random.choice([3, 5, 6, 7]))
        elif kind == "concat":
            other = conv(last, random.integers(2, 7))
            last = add(width + channels[other], f"Concat<axis=1>({last}, {other})")
        elif kind == "skip":
            last = add(width, f"Add({last}, {conv(last, width)})")
        elif kind == "pool":
            last = add(width, f"MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({last})")
        elif kind == "gate":
            gate = add(width, f"Sigmoid({conv(add(width, f'GlobalAveragePool({last})'), width)})")
            last = add(width, f"Mul({gate}, {last})")
        else:
            last = conv(last, width, width)
        last = add(channels[last], f"LeakyRelu<alpha=0.3>({last})")
    last = conv(last, 4)
    return parse(
        f"g (float[N,{channels['x']},H,W] x, {', '.join(inputs)}) => (float[N,4,H,W] {last}) {{ {' '.join(lines)} }}"
    )


@pytest.mark.parametrize("propose", [pad_channels, widen_groups])
def test_layout_alternatives_fire_on_most_image_graphs_and_are_exact(propose):
    fired = 0
    for seed in range(100):
        model = image_graph(seed)
        result = rewritten(model, propose(4))
        fired += list(result.graph.node) != list(model.graph.node)
        assert_same(model, result, sizes=[5 + seed % 2])
    assert fired >= 80


@given(st.integers(0, 2**32), st.sampled_from([pad_channels, widen_groups]))
def test_layout_alternatives_are_exact_on_any_graph(seed, propose):
    model, feeds = any_graph(seed, beyond=True)
    result = rewritten(model, propose(4))
    for expected, actual in zip(run(model, feeds[0]), run(result, feeds[0]), strict=True):
        if abs(expected).max() > 1e-5:  # more than rounding
            assert_close([expected], [actual])


@pytest.fixture
def clock(monkeypatch):
    """Makes every alternative this many times as fast as what it is timed against."""
    return lambda speedup: monkeypatch.setattr(
        Search, "_speedups", staticmethod(lambda runners, _: [speedup] * (len(runners) - 1))
    )


@pytest.mark.parametrize("speedup", [0.5, 1.02])
@pytest.mark.parametrize("text", [STAGE.replace("SHAPE", "1,16,8,8"), GHOST], ids=["stage", "ghost"])
def test_without_a_clear_win_the_output_is_the_default(speedup, text, clock):
    clock(speedup)
    result, report = optimize(parse(text), tune=True)
    assert (result, report.tuning.choices) == (apply_passes(parse(text)), [])


def test_a_symbolic_size_is_fixed_only_if_given_and_is_stated(clock, tmp_path):
    clock(1.5)
    model, out = parse(STAGE.replace("SHAPE", "N,16,H,W")), tmp_path / "out.onnx"
    onnx.save(model, tmp_path / "in.onnx")
    assert "--input-shape" in command("optimize", tmp_path / "in.onnx", out, "--tune").output
    assert list(onnx.load(out).graph.input) == list(model.graph.input)

    options = ["--tune", "--strict", "--threads", "1", "--input-shape", "x=2,16,9,10", "--json", tmp_path / "r.json"]
    output, result = command("optimize", tmp_path / "in.onnx", out, *options).output, onnx.load(out)
    assert "1.50x as fast as the default output, by Winograd for 3 Convs" in output
    assert "runs only at x=2,16,9,10" in output
    assert [(entry.key, entry.value) for entry in result.metadata_props] == [
        ("dbb_onnx.fixed_input_shapes", "x=2,16,9,10")
    ]
    assert [dim.dim_value for dim in result.graph.input[0].type.tensor_type.shape.dim] == [2, 16, 9, 10]
    assert json.loads((tmp_path / "r.json").read_text())["after"]["convs"] == 0
    assert_same(model, result, sizes=[9])
    assert command("verify", tmp_path / "in.onnx", out).exit_code == 0
    assert not optimize(model, tune=True, inputs=feed(model, 9)).report.tuning.fixed_shapes


def test_a_wrong_alternative_is_dropped(clock, monkeypatch):
    clock(1.5)
    monkeypatch.setattr(
        "dbb_onnx.tune.channels.np", SimpleNamespace(**vars(np) | {"diff": lambda array, prepend: array + 1})
    )  # so the copies count twice
    result, report = optimize(parse(GHOST), tune=True, strict=True)
    assert result == apply_passes(parse(GHOST))
    assert "dropped" in report.tuning.notes[0]


def test_the_budget_and_a_model_that_cannot_be_timed_are_reported():
    assert "budget" in optimize(parse(GHOST), tune=True, tune_seconds=1e-6).report.tuning.notes[0]
    custom = parse("g (float[1] x) => (float[1] y) { y = local.Custom(x) }")
    assert "could not be timed" in optimize(custom, tune=True).report.tuning.notes[0]
    with pytest.raises(InputError, match="--tune"):
        optimize(custom, threads=2)


def test_with_the_real_clock():
    model = parse(STAGE.replace("SHAPE", "1,16,12,12"))
    assert_same(model, optimize(model, tune=True, threads=1, tune_seconds=3, strict=True).model)


def test_replacements_name_only_nodes_of_the_tuned_model(clock):
    clock(1.5)
    result, report = optimize(parse(GHOST), tune=True)
    named = {name for names in report.replacements.values() for name in names}
    assert named
    assert named <= {node.name for node in result.graph.node}


def test_a_weight_that_tuning_refuses_is_no_crash(clock):
    clock(1.5)
    model = parse("g (float[1,16,6,6] x, float[16,2,3,3] w_a) => (float[1,16,4,4] y) { y = Conv<group=8>(x, w_a) }")
    assert optimize(model, tune=True).report.tuning.choices
    weight = weights(model)["w_a"].copy()
    weight[0, 0, 0, 0] = np.nan
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w_a"))
    result, report = optimize(model, tune=True)
    assert (result, report.tuning.choices) == (model, [])
    assert report.tuning.notes or report.near_misses
