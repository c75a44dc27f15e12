"""The NumPy operators and the shape rules against onnxruntime, on the corners of their specifications."""

import numpy as np
import pytest
from helpers import operators, parse, run, view

from dbb_onnx import apply_passes

CONSTANTS = """<float[2,3] a = {1, -2, 3, -4, 5, 6}, int64[4] n = {7, -7, 6, -1}, int64[1] two = {2}, int64[1] back = {-1},
  int64[1] far = {-100}, int64[1] farther = {-200}, int64[1] zero = {0}, int64[2] same = {0, -1}, int64[4] sides = {0, -1, 1, 2},
  int64[2,1] rows = {-1, 0}, int64[3] cube = {2, 1, 1}, int64 low = {5}, int64 high = {-3}, int64 step = {-3}, float fill = {9},
  int64[3] line = {1, 1, 6}, float[1,1,3] taps = {1, 2, 3}>"""


@pytest.mark.parametrize(
    "body",
    [
        "y = Div(n, two)",
        "y = Slice(n, far, farther, zero, back)",
        "y = Slice(a, back, far, back, back)",
        "y = Reshape(a, same)",
        "y = Pad(a, sides, fill)",
        "y = Gather<axis=1>(a, back)",
        "y = ScatterND(a, rows, a)",
        "y = Expand(a, cube)",
        "y = Range(low, high, step)",
        "y = Unsqueeze(a, same)",
        "y = Shape<start=-1>(a)",
        "y = Flatten<axis=-2>(a)",
        "y = ConstantOfShape(cube)",
        "t = Reciprocal(a) y = Cast<to=7>(t)",
        "y = ReduceL2<axes=[1]>(a)",
        "y = ReduceSum<keepdims=0>(a, back)",
        "y = ReduceSum(a)",
        "y = ReduceSum<noop_with_empty_axes=1>(n)",
        "y = Mod(n, two)",
        "t = Reshape(a, line) y = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>(t)",
        "t = Reshape(a, line) y = ConvTranspose<strides=[3], pads=[2,1], output_padding=[2], dilations=[2]>(t, taps)",
    ],
)
def test_value_and_shape_are_onnxruntimes(body):
    model = parse(f"g () => (y) {CONSTANTS} {{ {body} }}")
    fact = view(model).tensors["y"].fact
    (expected,) = run(model, {})
    assert fact.shape == expected.shape
    np.testing.assert_array_equal(fact.value(), expected, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "t = Unsqueeze(a, zero) y = Squeeze(t, none)",
        "y = ReduceSum(huge)",
        "y = Cast<to=6>(beyond)",
        "y = CastLike(beyond, n)",
        "y = ScatterND(a, twice, a)",
        't = Reshape(a, line) y = LpPool<kernel_shape=[1], strides=[3], ceil_mode=1, auto_pad="SAME_LOWER">(t)',
        "y = MaxPool<kernel_shape=[4], strides=[2]>(taps)",
    ],
)
def test_what_runtimes_dispute_is_not_folded(body):
    more = """, int64[0] none = {}, int64[2] huge = {9223372036854775805, 7}, float[2] beyond = {1e19, -1e19},
      int64[2,1] twice = {1, -1}>"""
    model = parse(f"g () => (z, s) {CONSTANTS[:-1]}{more} {{ {body} z = Concat<axis=0>(y, y) s = Shape(y) }}", 19)
    result = apply_passes(model)
    assert model.graph.node[-3].op_type in operators(result)
    for expected, actual in zip(run(model, {}), run(result, {}), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
