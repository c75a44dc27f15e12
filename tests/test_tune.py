"""Each alternative is exact, and the search keeps only what wins. The clock is replaced, so nothing here is timed."""

import json
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import assert_close, assert_same, command, feed, ops, parse, run, view, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import any_graph

from dbb_onnx import InputError, apply_passes, optimize, runtime
from dbb_onnx.checks import timing
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.tune import one_pixel, search, winograd
from dbb_onnx.tune.channels import pad_channels
from dbb_onnx.tune.groups import widen_groups
from dbb_onnx.tune.height_one import HEIGHT_ONE
from dbb_onnx.tune.neighbours import NEIGHBOURS
from dbb_onnx.tune.phases import Tile
from dbb_onnx.tune.softmax import SOFTMAX
from dbb_onnx.tune.winograd import WINOGRAD

STAGE = """g (float[SHAPE] x, float[24,24,3,3] w_a, float[24] w_ab, float[24,24,3,3] w_b, float[32,24,3,3] w_c, float[32] w_cb, float[24,1,1] w_gain)
  => (float[N,32,H,W] y, float[N,24,H,W] r) {
  a = Conv<pads=[1,1,1,1]>(x, w_a, w_ab)
  p = Sigmoid(a)
  b = Conv<pads=[1,1,1,1]>(p, w_b)
  s = Add(b, x)
  t = Mul(s, w_gain)
  r = LeakyRelu(t)
  y = Conv<pads=[1,1,1,1]>(r, w_c, w_cb)
}"""
LAYER = """g (float[SHAPE] x, float[24,24,3,3] w_a) => (float[N,24,H,W] y) {
  a = Conv<pads=[1,1,1,1]>(x, w_a)
  y = Relu(a)
}"""
VOICE = """g (float[N,8,T] x, float[8,8,5] w_a, float[8] w_ab, float[8,1,3] w_b, float[4,8,4] w_c, float[8,1] w_gain, float[1] w_all)
  => (float[N,4,U] y, float[N,8,T] s) <float floor = {-0.4}> {
  a = Conv<pads=[4,4], dilations=[2], kernel_shape=[5]>(x, w_a, w_ab)
  p = Mul(a, w_gain)
  q = LeakyRelu(p)
  m = Max(floor, q)
  b = Conv<group=8, auto_pad="SAME_UPPER">(m, w_b)
  s = Add(x, b)
  t = Sub(w_all, s)
  y = Conv<strides=[3], pads=[1,2]>(t, w_c)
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
    return Driver(lowerings=[alternative]).run(lambda: view(model)).to_model()


def kernels(model):
    stored = weights(model)
    return [stored[node.input[1]] for node in model.graph.node if node.op_type == "Conv"]


@pytest.mark.parametrize(
    ("shape", "opset"), [("1,24,8,8", 21), ("N,24,7,13", 9), ("2,24,5,4", 21), ("1,24,10,6", 9), ("1,24,4,7", 21)]
)
@pytest.mark.parametrize(
    "tile", [Tile(4), Tile(2), Tile(2, 2), Tile(4, 2), Tile(2, 1, True), Tile(4, 1, True)], ids=str
)
def test_winograd_is_exact_in_standard_operators(tile, shape, opset):
    model = parse(STAGE.replace("SHAPE", shape), opset, 10)
    result = rewritten(model, WINOGRAD.as_pass(lambda _: tile))
    assert ops(result).keys() - ops(model).keys() <= {"Reshape", "Transpose", "Concat", "Slice"}
    assert all(weight.shape[2:] != (3, 3) for weight in weights(result).values())
    assert_same(model, result, sizes=[9])


@pytest.mark.parametrize("shape", ["N,24,H,W", "1,24,H,6", "1,24,7,W"])
@pytest.mark.parametrize("tile", [Tile(4), Tile(2)], ids=str)
def test_winograd_keeps_sizes_symbolic(tile, shape):
    model = parse(STAGE.replace("SHAPE", shape))
    result = rewritten(model, WINOGRAD.as_pass(lambda _: tile))
    assert all(weight.shape[2:] != (3, 3) for weight in weights(result).values())
    assert_same(model, result, sizes=[1, 2, 3, 4, 5, 8])  # less than a tile, and each remainder


DENSE = """g (float[SHAPE] x, float[32,24,3,3] w_a, float[24,56,3,3] w_b, float[24] w_bb, float[24,80,3,3] w_c, float[32,1,1] w_slope)
  => (float[N,24,H,W] y OUTPUT) <float low = {0}, float high = {0.7}> {
  a = Conv<pads=[1,1,1,1]>(x, w_a)
  p = PRelu(a, w_slope)
  two = Concat<axis=1>(x, p)
  b = Conv<pads=[1,1,1,1]>(two, w_b, w_bb)
  q = Clip(b, low, high)
  three = Concat<axis=1>(q, x, p)
  c = Conv<pads=[1,1,1,1]>(three, w_c)
  y = Max(low, c)
}"""


@pytest.mark.parametrize("output", ["", ", float[N,56,H,W] two"])
@pytest.mark.parametrize(
    ("shape", "tile"), [("N,24,9,6", Tile(4)), ("1,24,7,7", Tile(2, 2)), ("N,24,H,W", Tile(4)), ("N,24,H,W", Tile(2))]
)
def test_winograd_reads_the_parts_of_a_concat_that_only_convs_need(shape, tile, output):
    model = parse(DENSE.replace("SHAPE", shape).replace("OUTPUT", output))
    result = rewritten(model, WINOGRAD.as_pass(lambda _: tile))
    assert {kernel.shape[1] for kernel in kernels(result)} == {1, 24, 32, *([56] if output else [])}
    assert not ops(result).keys() & {"PRelu", "Max"}
    assert_same(model, result, sizes=[1, 6, 9] if "H" in shape else [9])


@pytest.mark.parametrize("height", [8, 9, 10, 11])
@pytest.mark.parametrize(
    ("taps", "window"),
    [
        ("3,3", ""),
        ("3,3", "<pads=[2,0,0,1]>"),
        ("3,3", "<pads=[3,1,3,1]>"),
        ("3,3", "<pads=[1,2,1,2], dilations=[1,2]>"),
        ("3,7", "<pads=[1,3,1,0], strides=[1,3]>"),
        ("5,5", "<pads=[2,2,2,2]>"),
        ("5,4", '<auto_pad="SAME_LOWER">'),
        ("5,3", "<pads=[0,0,1,0]>"),
    ],
)
def test_winograd_takes_three_or_five_rows_with_any_pads_and_columns(taps, window, height):
    text = f"g (float[N,24,{height},17] x, float[32,24,{taps}] w_a, float[32] w_ab) => (float[N,32,U,V] y)"
    model = parse(f"{text} {{ y = Conv{window}(x, w_a, w_ab) }}")
    (section,) = WINOGRAD.sections(view(model))
    for tile in WINOGRAD.variants(section):
        result = rewritten(model, WINOGRAD.as_pass(lambda _, tile=tile: tile))
        assert {weight.shape[2] for weight in weights(result).values() if weight.shape[:2] == (32, 24)} == {1}
        assert_same(model, result, sizes=[9])


@pytest.mark.parametrize("slope", ["24,1,1", "1", "1,24,1,1"])
def test_winograd_spells_a_prelu_in_convs(slope):
    text = f"g (float[N,24,8,8] x, float[24,24,3,3] w_a, float[{slope}] w_slope) => (float[N,24,8,8] y)"
    model = parse(text + "{ a = Conv<pads=[1,1,1,1]>(x, w_a) y = PRelu(a, w_slope) }")
    result = rewritten(model, WINOGRAD.as_pass(lambda _: Tile(2)))
    assert "PRelu" not in ops(result)
    assert_same(model, result)


@pytest.mark.parametrize(
    ("weight", "product", "is_conv"),
    [
        ("6,5", "Gemm<transB=1>(x, w_a, w_ab)", True),
        ("5,6", "Gemm(x, w_a)", True),
        ("5,6", "Gemm<alpha=2.0>(x, w_a)", False),
        ("5,6", "Gemm<beta=2.0>(x, w_a, w_ab)", False),
    ],
)
def test_a_gemm_on_one_row_becomes_a_conv(weight, product, is_conv, monkeypatch):
    monkeypatch.setattr(one_pixel, "FEWEST_WEIGHTS", 1)
    model = parse(f"g (float[N,5] x, float[{weight}] w_a, float[6] w_ab) => (float[N,6] y) {{ y = {product} }}")
    result = rewritten(model, one_pixel.ONE_PIXEL)
    assert ("Conv" in ops(result)) == is_conv
    assert_same(model, result)


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_convs_over_one_axis_share_one_image_and_keep_their_activations(opset):
    model = parse(VOICE, opset, 10)
    lifted = rewritten(model, HEIGHT_ONE)
    assert (ops(lifted)["Unsqueeze"], ops(lifted)["Squeeze"]) == (1, 2)
    assert_same(model, lifted)


@pytest.mark.parametrize(
    "window", ["pads=[1,2,1,2]", "strides=[2,3], pads=[0,1,2,0]", "dilations=[2,1]", 'auto_pad="SAME_LOWER"']
)
@pytest.mark.parametrize(("count", "width"), [(2, 40), (4, 53), (8, 41)])
def test_neighbouring_pixels_as_channels(count, width, window):
    model = parse(
        f"g (float[N,5,H,{width}] x, float[3,5,3,4] w_a, float[3] w_ab) => (float[N,3,U,V] y) {{ y = Conv<{window}>(x, w_a, w_ab) }}"
    )
    result = rewritten(model, NEIGHBOURS.as_pass(lambda _: count))
    assert list(map(len, kernels(result))) == [3 * count]
    assert_same(model, result)


@pytest.mark.parametrize(
    ("opset", "axis", "is_spelled"), [(13, 1, True), (18, -2, True), (13, 2, False), (11, 1, False)]
)
def test_softmax_is_spelled_out_on_inner_axes(opset, axis, is_spelled):
    model = parse(f"g (float[N,4,T] x) => (float[N,4,T] y) {{ y = Softmax<axis={axis}>(x) }}", opset)
    result = rewritten(model, SOFTMAX)
    assert ("Softmax" not in ops(result)) == is_spelled
    assert_same(model, result)


def test_padded_channels_reach_through_a_concat_and_a_gate():
    model = parse(GHOST)
    result = rewritten(model, pad_channels(8))
    assert list(map(len, kernels(result))) == [8, 8, 16, 8, 16, 8]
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
    for seed in range(25):
        model = image_graph(seed)
        result = rewritten(model, propose(4))
        fired += list(result.graph.node) != list(model.graph.node)
        assert_same(model, result, sizes=[5 + seed % 2])
    assert fired >= 20


@settings(max_examples=settings().max_examples // 3)
@given(st.integers(0, 2**32))
def test_layout_alternatives_are_exact_on_any_graph(seed):
    model, feeds = any_graph(seed, beyond=True)
    for result in (rewritten(model, pad_channels(4)), rewritten(model, widen_groups(4))):
        if result.graph == model.graph:
            continue
        for expected, actual in zip(run(model, feeds[0]), run(result, feeds[0]), strict=True):
            if abs(expected).max() > 1e-5:  # more than rounding
                assert_close([expected], [actual])


@pytest.fixture
def clock(monkeypatch):
    """Makes every alternative this many times as fast as what it is timed against."""
    return lambda speedup: monkeypatch.setattr(timing, "speedups", lambda runners, _: [speedup] * (len(runners) - 1))


@pytest.mark.parametrize("text", [STAGE.replace("SHAPE", "1,24,8,8"), GHOST], ids=["stage", "ghost"])
def test_without_a_clear_win_the_output_is_the_default(text, clock):
    clock(1.005)
    result, report = optimize(parse(text), tune=True)
    assert (result, report.tuning.choices) == (apply_passes(parse(text)), [])


def assert_sizes_share_a_name_only_if_equal(model):
    named = [value for value in model.graph.value_info if "dbb_onnx_size" in str(value)]
    model.graph.output.extend(named)
    sizes = defaultdict(set)
    for value, array in zip(named, run(model, feed(model, 21))[2:], strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            sizes[dim.dim_param or dim.dim_value].add(size)
    assert named
    assert all(len(each) == 1 for name, each in sizes.items() if name)


def test_a_tuned_model_keeps_its_symbolic_sizes(clock, tmp_path):
    clock(1.5)
    model, out = parse(STAGE.replace("SHAPE", "N,24,H,W")), tmp_path / "out.onnx"
    onnx.save(model, tmp_path / "in.onnx")
    options = ["--tune", "--strict", "--threads", "1", "--input-shape", "x=2,24,9,10", "--json", tmp_path / "r.json"]
    output, result = command("optimize", tmp_path / "in.onnx", out, *options).output, onnx.load(out)
    assert "as fast as the default output, by Winograd for 3 Convs (1.50x)" in output
    assert list(result.graph.input) == list(model.graph.input)
    assert json.loads((tmp_path / "r.json").read_text())["after"]["convs"] == ops(result)["Conv"] > 3
    assert_same(model, result, sizes=[3, 9])
    assert command("verify", tmp_path / "in.onnx", out).exit_code == 0
    assert_sizes_share_a_name_only_if_equal(result)


@pytest.mark.parametrize("text", [LAYER.replace("SHAPE", "N,24,H,W"), VOICE], ids=["layer", "voice"])
def test_tuning_works_from_given_inputs(text, clock):
    clock(1.5)
    model = parse(text)
    result, report = optimize(model, tune=True, inputs=feed(model, 9), strict=True)
    assert report.tuning.choices
    assert_same(model, result)


def test_the_search_on_a_slow_model_ends_within_its_budget(monkeypatch):
    """Each run takes two seconds by this clock, and nothing else takes any."""
    now, run_model, repeater = [0.0], runtime.Session.run, runtime.Session.repeater

    def tick():
        now[0] += 2

    monkeypatch.setattr(runtime.Session, "run", lambda *arguments: (tick(), run_model(*arguments))[1])
    monkeypatch.setattr(runtime.Session, "repeater", lambda *arguments: (repeater(*arguments), tick)[1])
    for module in (timing, search):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    report = optimize(parse(GHOST), tune=True, tune_seconds=10, verify=False).report
    assert now[0] <= 10
    assert "budget" in report.tuning.notes[0]


@pytest.mark.parametrize("shape", ["1,24,8,8", "N,24,H,W"])
def test_a_dense_block_is_timed_in_part_tuned_and_verified(shape, clock, monkeypatch):
    clock(1.5)
    monkeypatch.setattr("dbb_onnx.tune.miniatures.MOST_CONVS", 2)
    report = optimize(parse(DENSE.replace("SHAPE", shape).replace("OUTPUT", "")), tune=True, strict=True).report
    assert report.tuning.choices[0].name == "Winograd for 3 Convs"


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
    model = parse(LAYER.replace("SHAPE", "1,24,12,12"))
    assert_same(model, optimize(model, tune=True, threads=1, tune_seconds=1, strict=True).model)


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


def test_tuning_a_model_whose_weights_are_listed_as_inputs(clock):
    clock(1.5)
    model = parse(LAYER.replace("SHAPE", "1,24,8,8"), 9, 3)
    listed = {value.name for value in model.graph.input}
    for each in (each for each in model.graph.initializer if each.name not in listed):
        model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    result, report = optimize(model, tune=True, strict=True)
    assert report.tuning.choices
    onnx.checker.check_model(result)


@pytest.mark.parametrize(("shape", "tile"), [("N,24,9,8", Tile(4)), ("N,24,9,8", Tile(2, 2)), ("N,24,H,W", Tile(4))])
def test_winograd_takes_an_empty_batch(shape, tile):
    result = rewritten(parse(STAGE.replace("SHAPE", shape)), WINOGRAD.as_pass(lambda _: tile))
    assert run(result, {"x": np.zeros((0, 24, 9, 8), np.float32)})[0].shape == (0, 32, 9, 8)


def test_the_other_winners_outlive_a_winograd_that_fails(clock, monkeypatch):
    clock(1.5)
    transformed = winograd._Writer._transformed
    monkeypatch.setattr(winograd._Writer, "_transformed", lambda *arguments: 1.1 * transformed(*arguments))
    model = parse(STAGE.replace("SHAPE", "1,24,8,8"))
    result, report = optimize(model, tune=True, strict=True)
    assert "dropped" in report.tuning.notes[0]
    assert report.tuning.choices
    assert not any("Winograd" in choice.name for choice in report.tuning.choices)
    assert_same(model, result)
