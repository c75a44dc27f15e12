"""The table of axes against onnxruntime: reordering a carried axis in the operands must reorder it in the result."""

import numpy as np
import pytest
from helpers import assert_close, feed, parse, run, view

from dbb_onnx.graph.axes import BROADCAST, MIXED, roles

INPUTS = """float[2,4,6,5] x, float[4,1,5] b, float[4,5,3] m, float[7,4,3,1] k, float[4,1,3,3] depthwise, float[7] bias,
  float[4] c, float[5] last, float[3,5] rows, float[7,5] matrix"""
CONSTANTS = """<int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[3] joined = {2,4,30}, int64[4] swapped = {2,6,4,5},
  int64[5] parted = {2,2,2,6,5}, int64[8] pads = {0,0,1,0,0,0,1,0}, float[4] scales = {1,1.1,2,1}, float[4] ones = {1,1,1,1},
  int64[5] wider = {3,1,1,1,1}>"""


@pytest.mark.parametrize(
    ("call", "carried"),
    [
        ("Add(x, b)", [0, 1, 2, 3]),
        ("Softmax<axis=1>(x)", [0, 2, 3]),
        ("ReduceSum<keepdims=0>(x, one)", [0, 1, 2]),
        ("ReduceMax<axes=[-1,1]>(x)", [0, 2]),
        ("ReduceMean(x)", []),
        ("LayerNormalization(x, last)", [0, 1, 2]),
        ("InstanceNormalization(x, c, c)", [0, 1]),
        ("BatchNormalization(x, c, c, c, ones)", [0, 1, 2, 3]),
        ("MatMul(x, m)", [0, 1, 2, 3]),
        ("Gemm<transB=1>(rows, matrix, bias)", [0, 1]),
        ("Conv(x, k, bias)", [0, 1, 3]),
        ("Conv<strides=[1,2]>(x, k)", [0, 1]),
        ("Conv<pads=[0,0,0,1]>(x, k)", [0, 1]),
        ("Split<axis=1>(x)", [0, 2, 3]),
        ("Conv<group=4>(x, depthwise)", [0, 1]),
        ("MaxPool<kernel_shape=[2,2]>(x)", [0, 1]),
        ("Reshape(x, joined)", [0, 1]),
        ("Reshape(x, swapped)", [0, 3]),
        ("Reshape(x, parted)", [0, 3, 4]),
        ("Unsqueeze(x, two)", [0, 1, 3, 4]),
        ("Transpose<perm=[1,3,0,2]>(x)", [0, 1, 2, 3]),
        ("Concat<axis=-2>(x, x)", [0, 1, 3]),
        ("Slice(x, one, three, two)", [0, 1, 3]),
        ("Pad(x, pads)", [0, 1, 3]),
        ("Gather<axis=1>(x, two)", [0, 1, 2, 3]),
        ("Expand(x, wider)", [1, 2, 3, 4]),
        ('Resize(x, "", scales)', [0, 3]),
        ("CumSum(x, one)", []),
    ],
)
def test_a_carried_axis_can_be_reordered_on_either_side(call, carried):
    model = parse(f"g ({INPUTS}) => (y) {CONSTANTS} {{ y = {call} }}")
    (node,) = view(model).nodes
    assert [
        axis for axis in range(len(node.outputs[0].fact.dims)) if any(axis in own for own in roles(node))
    ] == carried
    values = feed(model, 9)
    (expected,) = run(model, values)
    for axis in carried:
        places = {
            each.name: own.index(axis) for each, own in zip(node.operands, roles(node), strict=True) if axis in own
        }
        rolled = {name: np.roll(values[name], 1, at) for name, at in places.items() if name in values}
        assert_close([np.roll(expected, 1, axis)], run(model, values | rolled))


def test_an_axis_is_carried_broadcast_or_mixed():
    (node,) = view(parse("g (float[2,4,6,5] x, float[1,5,3] m) => (y) { y = MatMul(x, m) }")).nodes
    assert roles(node) == [[0, 1, 2, MIXED], [BROADCAST, MIXED, 3]]


def test_no_axis_is_carried_into_a_result_whose_reader_takes_another_rank():
    text = (
        "g (float[1,4,6,6,2] x, float[4,4,1,1] w_a) => (y) { s = local.Sizes(x) r = Resize(x, , , s) y = Conv(r, w_a) }"
    )
    assert roles(view(parse(text)).nodes[1])[0] == [MIXED] * 5
