"""`--fix-shape`, where it leaves sizes open or changes those that are fixed."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, command, ops, parse, run

from dbb_onnx import InputError, apply_passes, optimize


def shape_of(value):
    return [
        dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else "?")
        for dim in value.type.tensor_type.shape.dim
    ]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


BATCHED = {
    "flatten": "(float[1,3,4,4] x, float[48,5] w_a) => (float[1,5] y) <int64[2] s = {1,-1}> { f = Reshape(x, s) y = MatMul(f, w_a) }",
    "class token": """(float[1,3,4] x, float[1,1,4] w_c) => (float[1,4] y) { c = Concat<axis=1>(w_c, x) s = Softmax<axis=1>(c)
        y = ReduceMax<axes=[1], keepdims=0>(s) }""",
    "windows": """(float[1,4,6] x) => (float[1,4,6] y) <int64[3] s = {2,2,6}, int64[3] t = {1,4,6}> {
        w = Reshape(x, s) m = Softmax<axis=1>(w) y = Reshape(m, t) }""",
    "tokens first": """(float[1,5,6] x, float[6,6] w_a) => (float[1,5,6] y) <int64[2] r = {5,6}, int64[3] s = {5,2,3}, int64[3] t = {5,1,6}> {
        f = Transpose<perm=[1,0,2]>(x) rows = Reshape(f, r) p = MatMul(rows, w_a) b = Reshape(p, t) n = Tanh(b) heads = Reshape(n, s)
        m = Softmax<axis=0>(heads) j = Reshape(m, t) y = Transpose<perm=[1,0,2]>(j) }""",
    "resize": "(float[1,2,3,3] x) => (float[1,2,6,6] y) <int64[4] s = {1,2,6,6}> { y = Resize(x, , , s) }",
    "open length": """(float[1,T,6] x) => (float[1,T,2,3] y) <int64[1] one = {1}, int64[2] k = {2,3}> {
        n = Shape<start=1, end=2>(x) s = Concat<axis=0>(one, n, k) y = Reshape(x, s) }""",
    "a first state": """(float[1,5,4] x, float[1,12,4] w_w, float[1,12,3] w_r) => (float[1,3] y) <float[1,1,3] z = {0,0,0}, int64[2] s = {1,3}> {
        t = Transpose<perm=[1,0,2]>(x) o, h = LSTM<hidden_size=3>(t, w_w, w_r, , , z, z) y = Reshape(h, s) }""",
    "in an If": """(float[1,2,3] x) => (float[1,6] y) <int64[2] s = {1,6}, float k = {1000}> { m = ReduceMax<keepdims=0>(x) c = Less(m, k)
        y = If(c) <then_branch = t () => (float[1,6] p) { p = Reshape(x, s) }, else_branch = e () => (float[1,6] q) { n = Neg(x) q = Reshape(n, s) }> }""",
    "two rows": """(float[2,3,4] x) => (float[2,3,5] y) <float[2,3,1] k = {1,2,3,1,2,3}, int64[3] s = {2,3,5}, int64[1] a = {0}, int64[1] b = {2}> {
        c = Concat<axis=2>(x, k) e = Expand(c, s) y = Slice(e, a, b, a) }""",
}


@pytest.mark.parametrize("batch", [6, "N"])
@pytest.mark.parametrize("kind", BATCHED)
def test_another_batch(kind, batch):
    model = parse("g " + BATCHED[kind])
    old, *rest = shape_of(model.graph.input[0])
    result, report = optimize(model, fix_shapes={"x": [batch, *[-1] * len(rest)]}, strict=True)
    onnx.checker.check_model(result, full_check=True)
    assert (shape_of(result.graph.input[0]), shape_of(result.graph.output[0])[0]) == ([batch, *rest], batch)
    assert "row by row" in " ".join(report.verification.comparisons[0].notes)
    x = noise(6, *(7 if size == "T" else size for size in rest))
    assert_close(
        [np.concatenate([run(model, {"x": rows})[0] for rows in np.split(x, 6 // old)])], run(result, {"x": x})
    )


def test_rows_that_mix_are_refused_even_without_verification():
    text = "g (float[1,4] x) => (float[1,4] y) { m = ReduceMean(x) y = Sub(x, m) }"
    with pytest.raises(InputError, match="ReduceMean 'm': it works across the rows"):
        apply_passes(parse(text), fix_shapes={"x": (8, 4)})


MAPS = """g (float[1,2,{h},{w}] x, float[2,2,3,3] w_a) => (float[1,2,{h},{w}] y)
  <int64[3] flat = {{1,2,{n}}}, int64[4] half = {{1,2,{a},{b}}}, int64[4] full = {{1,2,{h},{w}}}> {{
  c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w_a)
  f = Reshape(c, flat)
  s = Softmax(f)
  m = Reshape(s, half)
  u = Resize(m, , , full)
  g = GlobalAveragePool(x)
  e = Expand(g, full)
  y = Sum(x, u, e)
}}"""


@pytest.mark.parametrize("wanted", [(12, 6), ("H", "W")])
def test_another_resolution_is_as_if_exported_at_it(wanted):
    small, large = (parse(MAPS.format(h=h, w=w, a=h // 2, b=w // 2, n=h * w // 4)) for h, w in ((8, 8), (12, 6)))
    result = optimize(small, fix_shapes={"x": (1, 2, *wanted)}, strict=True).model
    assert_close(run(large, {"x": noise(1, 2, 12, 6)}), run(result, {"x": noise(1, 2, 12, 6)}))


@pytest.mark.parametrize(
    ("weight", "body", "culprit"),
    [
        ("float[32,3] w_a", "f = Flatten(x) y = Gemm(f, w_a)", "Gemm 'y'"),
        ("float[1,2,4,4] w_a", "a = Add(x, w_a) y = Flatten(a)", "Add 'a'"),
        ("float w_a", "k = Constant<value=int64[4]{3,0,1,2}>() a = Gather<axis=3>(x, k) y = Flatten(a)", "Gather 'a'"),
    ],
)
@pytest.mark.parametrize("size", [6, "W"])
def test_the_node_that_prevents_a_resolution_is_named(weight, body, culprit, size):
    with pytest.raises(InputError, match=culprit):
        apply_passes(
            parse(f"g (float[1,2,4,4] x, {weight}) => (float[1,?] y) {{ {body} }}"), fix_shapes={"x": (1, 2, 4, size)}
        )


def test_hand_built_borders_merge_before_their_sizes_change():
    text = """g (float[1,1,2] x, float[1,1,1] w_a, float[1,1,3] w_b) => (float[1,1,2] y)
      <float[1] b = {2}, int64[6] pads = {0,0,1,0,0,1}, int64[2,3] at = {0,0,0,0,0,3}, float[2] ring = {2,2}> {
      a = Conv(x, w_a, b)
      p = Pad(a, pads)
      r = ScatterND(p, at, ring)
      y = Conv(r, w_b)
    }"""
    result, report = optimize(parse(text), fix_shapes={"x": (3, 1, 9)}, strict=True)
    assert (ops(result), report.blocks, report.before.nodes) == ({"Conv": 1}, 1, 4)


CACHED = """g (float[B,S,4] x, float[B,P,4] past) => (float[B,T,4] y) { k = Tanh(x) y = Concat<axis=1>(past, k) }"""


def test_a_size_of_zero_and_a_name_that_two_inputs_share():
    result = optimize(parse(CACHED), fix_shapes={"x": (2, 3, 4), "P": 0}, strict=True).model
    assert [shape_of(value) for value in (*result.graph.input, *result.graph.output)] == [
        [2, 3, 4],
        [2, 0, 4],
        [2, 3, 4],
    ]
    assert ops(result) == {"Tanh": 1}
    with pytest.raises(InputError, match="'B' is given two values"):
        optimize(parse(CACHED), fix_shapes={"x": (2, 3, 4), "past": (1, 5, 4)})


@pytest.mark.parametrize(("given", "found"), [("x=1,-1,L,?", [1, 4, "L", "?"]), ("x=-1,4,5,-1", ["N", 4, 5, "W"])])
def test_a_shape_that_leaves_sizes_open(given, found, tmp_path):
    onnx.save(parse("g (float[N,4,H,W] x) => (float[N,4,H,W] y) { y = Relu(x) }"), tmp_path / "in.onnx")
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--fix-shape", given).exit_code == 0
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert (shape_of(graph.input[0]), shape_of(graph.output[0])[:3]) == (found, found[:3])


def test_work_is_counted_at_the_same_sizes_before_and_after():
    text = "g (float[N,T,4] x, float[4,4] w_a) => (float[N,T,4] y) { y = MatMul(x, w_a) }"
    report = optimize(parse(text), fix_shapes={"N": 2}).report
    assert report.before.multiply_adds == report.after.multiply_adds


def test_one_number_does_not_fill_an_input_of_open_size():
    model = parse("g (float[N,3] x, float[N,3] s) => (float[N,3] y) { y = Mul(x, s) }")
    with pytest.raises(InputError, match="one number cannot fill"):
        apply_passes(model, fix_values={"s": 2})


def test_a_value_is_fixed_where_initializers_have_to_be_inputs():
    model = parse("g (float[N,3] x, float[1] s) => (float[N,3] y) { y = Mul(x, s) }", 8, ir=3)
    result = apply_passes(model, fix_values={"s": 2})
    onnx.checker.check_model(result, full_check=True)
    assert_close([2 * noise(2, 3)], run(result, {"x": noise(2, 3)}))
