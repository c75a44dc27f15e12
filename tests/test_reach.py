"""Opsets, element types, subgraphs, functions, sizes and names."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import BLOCK, assert_close, assert_same, feed, ops, optimized, parse, reasons, run, view, weights
from onnx import helper, numpy_helper

from dbb_onnx import InputError, apply_passes, optimize


@pytest.mark.parametrize(
    ("opset", "ir"), [(7, 3), (8, 3), (9, 4), (10, 5), (11, 6), (13, 7), (18, 8), (21, 10), (23, 11), (26, 13)]
)
def test_versions_are_kept(opset, ir):
    result = optimized(parse(BLOCK, opset, ir))
    assert (ops(result), result.opset_import[0].version, result.ir_version) == ({"Conv": 1}, opset, ir)


def test_an_opset_that_broadcasts_by_other_rules_is_refused():
    with pytest.raises(InputError, match="opset 6"):
        apply_passes(parse(BLOCK, 6, 3))


def test_bfloat16_merges_and_is_checked_as_float32():
    model = parse(BLOCK.replace("float", "bfloat16"), 22, 10)
    result, report = optimize(model, strict=True)
    before = {name: array.astype(np.float64) for name, array in weights(model).items()}
    before["w_a"][:, :, 1:2, 1:2] += before["w_b"]
    assert ops(result) == {"Conv": 1}
    np.testing.assert_array_equal(
        weights(result)[result.graph.node[0].input[1]], before["w_a"].astype(ml_dtypes.bfloat16)
    )
    assert report.verification.comparisons[0].notes == ["bfloat16 was run as float32"]


def test_a_float16_kernel_that_would_underflow_is_refused():
    model = parse("""g (float16[1,4,5,5] x, float16[2,4,1,1] w_a) => (float16[1,2,5,5] y) <float[2,1,1] tiny = {1.0, 1e-6}> {
      gain = Cast<to=10>(tiny)
      t = Conv(x, w_a)
      y = Mul(t, gain)
    }""")
    assert ops(optimized(model))["Mul"] == 1
    assert "too small" in reasons(model)


LOOP = """g (float[1,4,H,W] x, float[4,4,3,3] w_a, float[4,4,1,1] w_b) => (float[1,4,H,W] y) <int64 turns = {3}> {
  y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[1,4,H,W] state) => (bool again, float[1,4,H,W] next) {
    again = Identity(go)
    a = Conv<pads=[1,1,1,1]>(state, w_a)
    b = Conv(state, w_b)
    next = Sum(a, b, state)
  }>
}"""
SCAN = """g (float[3,1,4,6,6] x, float[4,4,3,3] w_a, float[4,4,1,1] w_b) => (float[3,1,4,6,6] y) {
  y = Scan(x) <num_scan_inputs = 1, body = turn (frame) => (result) {
    a = Conv<pads=[1,1,1,1]>(frame, w_a)
    b = Conv(frame, w_b)
    result = Add(a, b)
  }>
}"""
NESTED = """g (float[1,4,6,6] x, bool flag, float[4,4,3,3] w_a, float[4,4,1,1] w_b) => (float[1,4,6,6] y) {
  y = If(flag) <then_branch = outer () => (float[1,4,6,6] p) {
    p = If(flag) <then_branch = inner () => (float[1,4,6,6] q) {
      a = Conv<pads=[1,1,1,1]>(x, w_a)
      b = Conv(x, w_b)
      q = Add(a, b)
    }, else_branch = never () => (float[1,4,6,6] r) { r = Relu(x) }>
  }, else_branch = other () => (float[1,4,6,6] s) { s = Identity(x) }>
}"""


@pytest.mark.parametrize(
    ("text", "ir"), [(LOOP, 8), (SCAN, 8), (NESTED, 8), (NESTED, 3)], ids=["Loop", "Scan", "If", "If, IR 3"]
)
def test_blocks_in_subgraphs_merge_and_their_old_weights_go(text, ir):
    result = optimized(parse(text, 17 if ir > 3 else 9, ir))
    assert ops(result)["Conv"] == 1
    assert not {"w_a", "w_b"} & weights(result).keys()


FUNCTIONS = """g (float[N,4,H,W] x, float[4,4,3,3] w_a, float[4,1,1] w_gain) => (float[N,4,U,V] y) {
  a = local.Layer<steps=[2,2]>(x, w_a)
  b = local.Scale(a, w_gain)
  y = local.Gate(b, w_gain)
}
<domain: "local", opset_import: ["" : 17]>
Layer <steps, sides: ints = [1,1,1,1]> (input, weight, bias) => (output) {
  output = Conv<pads: ints = @sides, strides: ints = @steps>(input, weight, bias)
}
<domain: "local", opset_import: ["" : 17]>
Scale (input, gain) => (output) { output = Mul(input, gain) }
<domain: "local", opset_import: ["" : 17]>
Gate (input, ignored) => (output) {
  same = Identity(input)
  output = Sigmoid(same)
}
<domain: "local", opset_import: ["" : 17]>
Uncalled (input) => (output) { output = Relu(input) }
"""


def test_a_block_merges_across_calls_and_other_functions_stay():
    model = parse(FUNCTIONS, ir=10)
    result = optimized(model)
    assert [node.op_type for node in result.graph.node] == ["Conv", "Gate"]
    assert list(result.functions) == list(model.functions[2:])


def test_overloads_are_told_apart():
    model = parse(FUNCTIONS, ir=10)
    twin = model.functions.add()
    twin.CopyFrom(model.functions[1])
    twin.overload, twin.node[0].op_type = "shift", "Add"
    model.graph.node[1].overload = "shift"
    assert [node.op_type for node in optimized(model).graph.node] == ["Conv", "Gate"]


def test_an_input_shape_is_not_taken_for_the_only_size():
    model = parse("""g (float[N,4,H,W] x, float[6,4,3,3] w_a, float[6,4,1,1] w_b) => (float[N,6,U,V] y) {
      a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w_a)
      b = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w_b)
      y = Add(a, b)
    }""")
    result = optimized(model, input_shapes={"x": (1, 4, 8, 8)})
    assert list(result.graph.input) == list(model.graph.input)


def test_stale_shapes_in_the_file_are_not_believed():
    model = parse("""g (float[N,4,H,W] x) => (int64[4] y) <float[1,4,8,8] t> {
      t = Relu(x)
      y = Shape(t)
    }""")
    assert run(apply_passes(model), {"x": np.zeros((2, 4, 3, 5), np.float32)})[0].tolist() == [2, 4, 3, 5]


def test_a_slice_of_what_may_be_empty_has_no_fixed_size():
    model = parse("""g (float[N,4] x) => (int64[2] y) <int64[1] zero = {0}, int64[1] one = {1}> {
      first = Slice(x, zero, one, zero)
      size = Shape(first)
      y = Neg(size)
    }""")
    assert run(apply_passes(model), {"x": np.zeros((0, 4), np.float32)})[0].tolist() == [0, -4]


def test_a_conv_tells_the_channels_of_its_input():
    assert ops(optimized(parse(BLOCK.replace("[N,4,H,W]", "[N,C,H,W]")), sizes=(5,))) == {"Conv": 1}


def test_surviving_names_keep_their_values():
    model = parse("""g (float[1,4,7,7] x, float[4,4,3,3] w_a, float[4,1,1] w_gain) => (float[1,4,7,7] y) {
      a = Conv<pads=[1,1,1,1]>(x, w_a)
      b = Mul(a, w_gain)
      c = Relu(b)
      d = Conv<pads=[1,1,1,1]>(c, w_a)
      e = Mul(d, w_gain)
      y = Add(e, c)
    }""")
    result = optimized(model, keep=["d"])
    names = [node.output[0] for node in result.graph.node if len(node.output[0]) == 1]
    assert names == ["b", "c", "d", "e", "y"]
    assert all(np.array_equal(array, weights(model).get(name, array)) for name, array in weights(result).items())
    for each in (model, result):
        each.graph.output.extend(map(helper.make_empty_tensor_value_info, names[:-1]))
    assert_close(run(model, feed(model, 7)), run(result, feed(model, 7)))


def test_a_long_chain_needs_no_recursion():
    gains = np.random.default_rng(0).uniform(0.99, 1.01, 5000).astype(np.float32)
    model = parse("g (float[1,4,5,5] x, float[4,4,1,1] w_a) => (float[1,4,5,5] t5000) { t0 = Conv(x, w_a) }")
    for index, gain in enumerate(gains):
        model.graph.initializer.append(numpy_helper.from_array(gain, f"c{index}"))
        model.graph.node.append(helper.make_node("Mul", [f"t{index}", f"c{index}"], [f"t{index + 1}"]))
    result = apply_passes(model)
    assert ops(result) == {"Conv": 1}
    assert_same(model, result)


def test_nodes_out_of_order_are_an_ordinary_file():
    model = parse(BLOCK)
    shuffled = onnx.ModelProto.FromString(model.SerializeToString())
    shuffled.graph.node.reverse()
    result = optimize(shuffled, strict=True).model
    assert ops(result) == {"Conv": 1}
    assert_same(model, result)


def test_a_size_that_is_multiplied_and_divided_again_is_the_same_size():
    graph = view(
        parse("""g (float[N,3,T,8] x) => (float[N,3,T,T] y) <int64[1] last = {8}> {
      size = Shape<end=3>(x)
      merged = Flatten<axis=3>(x)
      target = Concat<axis=0>(size, last)
      back = Reshape(merged, target)
      turned = Transpose<perm=[0,1,3,2]>(back)
      y = MatMul(x, turned)
      times = Shape<start=2, end=3>(x)
      minus = Constant<value_ints=[-1]>()
      rest = Concat<axis=0>(minus, times, last)
      heads = Reshape<allowzero=1>(merged, rest)
    }""")
    )
    batch, _, length, _ = graph.tensors["x"].fact.dims
    assert graph.tensors["y"].fact.dims == (batch, 3, length, length)
    assert graph.tensors["heads"].fact.dims[0] // 3 == batch
