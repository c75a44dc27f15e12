"""Folds that are exact on paper and harmful in practice. Each refusal has a twin that must still fold."""

import numpy as np
import onnx
import pytest
from case_files import assert_same_as_noted, uneven_transposed
from helpers import ROOT, command, operators, ops, optimized, parse, reasons, unannotated, weights

from dbb_onnx import apply_passes
from dbb_onnx.graph.operators import CHECKED_OPSET


def graph(body, inputs, constants="", rank=4, dtype="float", opset=17):
    output = f"{dtype}[{','.join('?' * rank)}] y"
    return parse(f"g ({inputs}) => ({output}) {constants and f'<{constants}>'} {{ {body} }}", opset, 10)


def stored(model, **arrays):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def checked(model, **notes):
    result = apply_passes(model)
    onnx.checker.check_model(result, full_check=True)
    assert_same_as_noted(model, result, notes)
    return result


NORMALIZED = {
    "sub-div": "c = Sub(x, mean) n = Div(c, std) y = Conv(n, w)",
    "sub-mul": "c = Sub(x, mean) n = Mul(c, gain) y = Conv(n, w)",
    "batchnorm": "n = BatchNormalization<epsilon=0.0>(x, ones, zeros, means, variances) y = Conv(n, w)",
    "depthwise": "c = Sub(x, mean) n = Conv<group=3>(c, gains) y = Conv(n, w)",
    "pool": "c = Sub(x, mean) n = Div(c, std) p = MaxPool<kernel_shape=[2,2]>(n) y = Conv(p, w)",
    "average": "c = Sub(x, mean) n = Div(c, std) p = AveragePool<kernel_shape=[2,2]>(n) y = Conv(p, w)",
    "flatten": "c = Sub(x, mean) n = Div(c, std) f = Flatten(n) y = MatMul(f, matrix)",
    "deviation-in-weights": "c = Sub(x, mean) y = Conv(c, scaled)",
}


def normalized(spelling, mean, std):
    random = np.random.default_rng(0)
    w = random.normal(size=(8, 3, 3, 3))
    arrays = {"mean": mean, "std": std, "gain": 1 / std, "w": w, "scaled": w / std}
    arrays |= {"ones": np.ones(3), "zeros": np.zeros(3), "means": [mean] * 3, "variances": [std**2] * 3}
    arrays |= {"gains": np.full((3, 1, 1, 1), 1 / std), "matrix": random.normal(size=(108, 8))}
    model = graph(NORMALIZED[spelling], "float[2,3,6,6] x", rank=2 if spelling == "flatten" else 4)
    read = {name for node in model.graph.node for name in node.input}
    return stored(model, **{name: np.float32(array) for name, array in arrays.items() if name in read})


@pytest.mark.parametrize("spelling", NORMALIZED)
@pytest.mark.parametrize(("mean", "std"), [(47.6, 0.005), (101325, 5)])
def test_a_mean_far_above_the_spread_is_not_folded(spelling, mean, std):
    result = checked(normalized(spelling, mean, std), around=f"{mean} {std}")
    assert operators(result)[0] in ("Sub", "BatchNormalization")


@pytest.mark.parametrize("spelling", NORMALIZED)
@pytest.mark.parametrize(("mean", "std"), [(120, 58), (0.45, 0.22)])
def test_image_normalization_folds(spelling, mean, std):
    result = checked(normalized(spelling, mean, std), around=f"{mean} {std}")
    assert not ops(result).keys() & {"Sub", "Add", "Mul", "Div", "BatchNormalization"}


def two_slices(second):
    return f"a = Slice(x, i0, i2, i1) b = Slice(x, {second}, i1) c = Conv(a, w_a) d = Conv(b, w_b) y = Add(c, d)"


def on_channels(body, channels):
    inputs = f"float[1,{channels},8,8] x, float[8,2,3,3] w_a, float[8,2,3,3] w_b, float[8,4,3,3] w_c"
    constants = ", ".join(f"int64[1] i{index} = {{{index}}}" for index in range(6))
    lists = "int64[3] gap = {2,1,2}, int64[2] halves = {2,2}, int64[4] some = {4,3,1,0}, int64[4] all = {2,3,1,0}"
    return graph(body, inputs, f"{constants}, {lists}")


@pytest.mark.parametrize(
    ("body", "dropped"),
    [
        ("s = Slice(x, i0, i4, i1) y = Conv(s, w_c)", 4),
        ("s = Slice(x, i1, i5, i1) y = Conv(s, w_c)", 0),
        ("s = Gather<axis=1>(x, some) y = Conv(s, w_c)", 2),
        ("a, unused, b = Split<axis=1>(x, gap) c = Conv(a, w_a) d = Conv(b, w_b) y = Add(c, d)", 2),
        ("a, unused, b = Split<axis=1>(x, gap) s = Concat<axis=1>(a, b) y = Conv(s, w_c)", 2),
        (two_slices("i3, i5"), 2),
    ],
)
def test_a_dropped_channel_stays_unread(body, dropped):
    assert ops(checked(on_channels(body, 5), nan=dropped)).keys() & {"Slice", "Split", "Gather"}


@pytest.mark.parametrize(
    "body",
    [
        "s = Gather<axis=1>(x, all) y = Conv(s, w_c)",
        "a, b = Split<axis=1>(x, halves) c = Conv(a, w_a) d = Conv(b, w_b) y = Add(c, d)",
        "a, b = Split<axis=1>(x, halves) s = Concat<axis=1>(b, a) y = Conv(s, w_c)",
        two_slices("i2, i4"),
    ],
)
def test_channels_that_are_all_read_fold(body):
    assert operators(checked(on_channels(body, 4))) == ["Conv"]


PEAKS_HIDDEN_BY = [
    "r = Relu(c) p = GlobalAveragePool(r)",
    "r = Relu(c) p = AveragePool<kernel_shape=[4,4], strides=[4,4]>(r)",
    "r = Relu(c) p = ReduceMean<axes=[2,3]>(r)",
    "p = LeakyRelu(c)",
    "p = PRelu(c, p_slope)",
    "t = Tanh(x) d = Conv(t, w_b) p = Add(c, d)",
]


def scaled_after(middle, dtype, scale):
    inputs = f"{dtype}[1,4,10,10] x, {dtype}[8,4,3,3] w_a, {dtype}[8,4,3,3] w_b, {dtype}[8,1,1] p_slope"
    model = graph(f"c = Conv(x, w_a) {middle} y = Mul(p, scale)", inputs, dtype=dtype)
    return stored(model, scale=np.array(scale, np.float16 if dtype == "float16" else np.float32))


@pytest.mark.parametrize("middle", PEAKS_HIDDEN_BY)
def test_no_float16_tensor_is_enlarged_where_it_can_peak_above_the_result(middle):
    model = scaled_after(middle, "float16", 200)
    result = apply_passes(model)
    assert np.array_equal(weights(result)[result.graph.node[0].input[1]], weights(model)["w_a"])
    assert "overflow float16" in reasons(model)


@pytest.mark.parametrize("middle", PEAKS_HIDDEN_BY)
@pytest.mark.parametrize(("dtype", "scale"), [("float16", 0.5), ("float", 200)])
def test_a_scale_that_cannot_overflow_is_carried(middle, dtype, scale):
    assert "Mul" not in ops(checked(scaled_after(middle, dtype, scale)))


@pytest.mark.parametrize("pool", ["MaxPool<kernel_shape=[2,2]>", "GlobalMaxPool", "ReduceMax<axes=[2,3]>"])
def test_a_maximum_keeps_the_peaks_so_a_float16_scale_crosses_it(pool):
    assert "Mul" not in ops(checked(scaled_after(f"r = Relu(c) p = {pool}(r)", "float16", 200)))


def test_a_newer_operator_is_left_and_named():
    def scaled_gemm(opset):
        return graph(
            "a = Gemm(x, w_a) y = Mul(a, w_s)", "float[2,8] x, float[8,8] w_a, float[8] w_s", rank=2, opset=opset
        )

    newer = scaled_gemm(CHECKED_OPSET + 1)
    assert apply_passes(newer) == newer
    assert f"Gemm at opset {CHECKED_OPSET + 1} is newer" in reasons(newer)
    assert operators(apply_passes(scaled_gemm(CHECKED_OPSET))) == ["Gemm"]


@pytest.mark.parametrize(
    ("op", "operands", "folds"),
    [
        ("Pad", [[-4, 2]], False),
        ("Pad", [[2, -4]], False),
        ("Pad", [[-1, 2]], True),
        ("Slice", [[-1], [2**63 - 1], [0], [-1]], False),
        ("Slice", [[-1], [2**31 - 1], [0], [-1]], False),
        ("Slice", [[-1], [-(2**63)], [0], [-1]], True),
    ],
)
def test_a_constant_is_folded_only_where_onnx_and_onnxruntime_agree(op, operands, folds):
    named = {f"i{index}": np.int64(operand) for index, operand in enumerate(operands)}
    model = graph(f"a = {op}(c, {', '.join(named)}) y = Add(x, a)", "float[1] x", "float[3] c = {1,2,3}", rank=1)
    assert (op not in ops(optimized(stored(model, **named)))) == folds


@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_a_size_is_not_folded_if_a_ceil_mode_window_starts_in_the_padding(pool, ceil_mode):
    body = f"p = {pool}<ceil_mode={ceil_mode}, kernel_shape=[2], pads=[1,1], strides=[2]>(x) s = Shape(p) y = Cast<to=1>(s)"
    result = checked(graph(body, "float[1,1,5] x", rank=1))
    assert ceil_mode or "Shape" not in ops(result)


@pytest.mark.parametrize(
    ("dtype", "opset", "expected"),
    [("bfloat16", 13, ["Mul", "Add"]), ("bfloat16", 15, ["Mul", "Add"]), ("float16", 13, ["BatchNormalization"])],
)
def test_an_operator_is_written_only_with_types_that_it_runs_on(dtype, opset, expected):
    model = parse(
        (ROOT / "tests/cases/harm/bfloat16_affine_at_opset_13.onnxtxt").read_text().replace("bfloat16", dtype)
    )
    model.opset_import[0].version = opset
    result = apply_passes(model)
    onnx.checker.check_model(result, full_check=True)
    assert operators(result) == ["MatMul", *expected]


@pytest.mark.parametrize(
    ("attributes", "after", "folds"),
    [
        ("pads=[1,1,1,1], output_padding=[1,1]", "Mul(a, w_s)", True),
        ("pads=[1,1,1,1], output_padding=[1,0]", "Conv(a, w_b)", True),
        ("pads=[0,0,0,0], output_padding=[1,1]", "Mul(a, w_s)", True),
        ("pads=[0,0,0,0]", "Slice(a, one, last, axes)", True),
        ("pads=[0,0,0,0]", "Slice(a, zero, last, axes)", False),
    ],
)
def test_a_conv_transpose_keeps_even_pads(attributes, after, folds):
    inputs = "float[1,4,8,8] x, float[4,8,3,3] w_a, float[8,1,1] w_s, float[8,8,1,1] w_b"
    constants = "int64[2] zero = {0,0}, int64[2] one = {1,1}, int64[2] last = {-1,-1}, int64[2] axes = {2,3}"
    result = optimized(graph(f"a = ConvTranspose<strides=[2,2], {attributes}>(x, w_a) y = {after}", inputs, constants))
    assert not uneven_transposed(result)
    assert (operators(result) == ["ConvTranspose"]) == folds


def test_a_resize_with_empty_sizes_is_read_by_its_scales():
    body = 'r = Resize(x, "", scales, sizes) y = Conv(r, w_a)'
    model = graph(body, "float[1,8,4,4] x, float[8,8,1,1] w_a", "float[4] scales = {1,1,2,2}")
    assert ops(apply_passes(stored(model, sizes=np.zeros(0, np.int64)))) == {"Conv": 1, "Resize": 1}


def layers(weight_names, scale_names):
    steps = zip(weight_names, scale_names, strict=True)
    body = " ".join(
        f"m{i} = MatMul(h{i}, {w}) s{i} = Mul(m{i}, {s}) h{i + 1} = Tanh(s{i})" for i, (w, s) in enumerate(steps)
    )
    inputs = [f"float[96,96] {name}" for name in sorted(set(weight_names))]
    inputs += [f"float[96] {name}" for name in sorted(set(scale_names))]
    return graph(f"{body} y = Relu(h{len(weight_names)})", ", ".join(["float[2,96] h0", *inputs]), rank=2)


@pytest.mark.parametrize(
    ("weight_names", "scale_names", "folds"),
    [(["w_a"] * 2, ["w_s", "w_t"], False), (["w_a"] * 2, ["w_s"] * 2, True), (["w_a", "w_b"], ["w_s", "w_t"], True)],
)
def test_a_shared_weight_is_not_copied_to_save_a_scale(weight_names, scale_names, folds):
    model = layers(weight_names, scale_names)
    result = optimized(model)
    assert result.ByteSize() < 1.02 * model.ByteSize()
    assert ("Mul" not in ops(result)) == folds
    assert folds or "file larger" in reasons(model)


@pytest.mark.parametrize("dtype", ["float16", "float"])
def test_narrow_storage_is_not_widened(dtype):
    inputs = f"float[1,32,6,6] x, {dtype}[32,32,3,3] w_a, float[32,1,1] w_s"
    model = graph("k = Cast<to=1>(w_a) c = Conv(x, k) y = Mul(c, w_s)", inputs)
    result = optimized(model)
    assert result.ByteSize() < 1.02 * model.ByteSize()
    assert dtype == "float16" or operators(result) == ["Conv"]


def test_a_large_pool_does_not_become_weights():
    body = "c = Conv<pads=[1,1,1,1]>(x, w_a) y = AveragePool<kernel_shape=[56,56]>(c)"
    model = graph(body, "float[1,64,56,56] x, float[64,64,3,3] w_a")
    assert unannotated(apply_passes(model)) == model


def test_bytes_are_added_where_they_save_a_conv():
    body = "a = Conv<pads=[1,0,1,0]>(x, w_a) b = Conv<pads=[0,1,0,1]>(x, w_b) c = Conv(x, w_c) y = Sum(a, b, c)"
    model = graph(body, "float[1,16,56,56] x, float[16,16,3,1] w_a, float[16,16,1,3] w_b, float[16,16,1,1] w_c")
    assert ops(optimized(model))["Conv"] < 3


def test_the_summary_gives_the_file_size(tmp_path):
    onnx.save(layers(["w_a"], ["w_s"]), tmp_path / "in.onnx")
    assert "file size" in command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx").output.lower()
