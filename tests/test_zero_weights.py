"""Channels that the next layer gives no weight are dropped, if nothing else needs them."""

import numpy as np
import pytest
from helpers import optimized, parse, weights
from onnx import numpy_helper

GIVEN = """float[N,32,32] x, float[32,32] w_a, float[32,32] w_b, float[32] w_bias, float[32,1] w_column,
  float[32,32,3] w_conv, float[32,16,1] w_grouped, float[32,5] w_last"""
DROPPED = {
    "activation": "a = MatMul(x, w_a) t = Tanh(a)",
    "bias and gate": "a = MatMul(x, w_a) b = Add(w_bias, a) s = Sigmoid(b) t = Mul(b, s)",
    "two layers": "a = MatMul(x, w_a) b = MatMul(x, w_b) r = Relu(a) t = Mul(r, b)",
    "another axis is scaled": "a = MatMul(x, w_a) t = Max(a, w_column)",
    "spectrum": """a = Conv<pads=[1,1]>(x, w_conv, w_bias) u = Unsqueeze(a, one) p = Mul(u, u)
      v = Transpose<perm=[0,1,3,2]>(p) t = Squeeze(v, one)""",
}
KEPT = {
    "an input": "t = Tanh(x)",
    "a skip": "a = MatMul(x, w_a) r = Relu(a) t = Max(r, x)",
    "read by a layer too": "a = MatMul(x, w_a) r = Relu(a) b = MatMul(r, w_b) t = Mul(r, b)",
    "read on two axes": "a = MatMul(x, w_a) r = Transpose<perm=[0,2,1]>(a) t = Mul(r, a)",
    "a shared weight": "a = MatMul(x, w_a) r = Relu(a) b = MatMul(r, w_a) t = Tanh(b)",
    "channels mix": "a = MatMul(x, w_a) t = Softmax(a)",
    "pixels": "a = Conv<pads=[1,1]>(x, w_conv) t = Relu(a)",
    "groups": "a = Conv<group=2>(x, w_grouped) r = Relu(a) t = Transpose<perm=[0,2,1]>(r)",
}


def masked(model, zeros, axis=0):
    (tensor,) = (each for each in model.graph.initializer if each.name == "w_last")
    weight = numpy_helper.to_array(tensor).copy()
    np.moveaxis(weight, axis, 0)[zeros] = 0
    tensor.CopyFrom(numpy_helper.from_array(weight, "w_last"))
    return model


def channels_read(body, zeros=slice(3, 23), outputs=""):
    text = f"g ({GIVEN}) => (float[N,32,5] y {outputs}) <int64[1] one = {{1}}> {{ {body} y = MatMul(t, w_last) }}"
    result = optimized(masked(parse(text), zeros))
    (last,) = (weight for weight in weights(result).values() if weight.shape[-1] == 5)
    return len(last)


@pytest.mark.parametrize("name", DROPPED)
def test_unweighted_channels_go_in_whole_vectors(name):
    assert channels_read(DROPPED[name]) == 16


@pytest.mark.parametrize("name", KEPT)
def test_channels_that_are_needed_stay(name):
    assert channels_read(KEPT[name]) == 32


@pytest.mark.parametrize("zeros", [slice(15), slice(32)], ids=["less than a vector", "all"])
def test_some_masks_are_left(zeros):
    assert channels_read(DROPPED["activation"], zeros) == 32


def test_an_output_keeps_its_channels():
    assert channels_read(DROPPED["activation"], outputs=", float[N,32,32] a") == 32


@pytest.mark.parametrize(
    ("inputs", "first", "last", "axis"),
    [
        ("float[N,4] x, float[9,4] w_a, float[5,9] w_last", "Gemm<transB=1>", "Gemm<transB=1>", 1),
        ("float[N,4] x, float[4,9] w_a, float[9,5] w_last", "Gemm<alpha=2.0, beta=3.0>", "Gemm", 0),
        ("float[N,4,H,W] x, float[9,4,3,1] w_a, float[5,9,1,3] w_last", "Conv", "Conv<pads=[1,1,1,1]>", 1),
    ],
)
def test_each_kind_of_layer(inputs, first, last, axis):
    output = "float[N,5,U,V]" if first == "Conv" else "float[N,5]"
    body = f"a = {first}(x, w_a, w_bias) t = Relu(a) y = {last}(t, w_last)"
    result = optimized(masked(parse(f"g ({inputs}, float[9] w_bias) => ({output} y) {{ {body} }}"), [0, 4, 5], axis))
    assert all(6 in weight.shape for weight in weights(result).values())


@pytest.mark.parametrize(
    ("first", "last"), [("Gemm(x, w_a)", "Gemm(t, w_last, w_last)"), ("Gemm<transB=1>(x, w_a, w_a)", "Gemm(t, w_last)")]
)
def test_a_weight_that_is_also_a_bias_along_another_axis_stays_whole(first, last):
    text = "g (float[5,5] x, float[5,5] w_a, float[5,5] w_last) => (float[5,5] y)"
    result = optimized(masked(parse(f"{text} {{ a = {first} t = Tanh(a) y = {last} }}"), [0, 1]))
    assert {weight.shape for weight in weights(result).values()} == {(5, 5)}
