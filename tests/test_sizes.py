"""What is claimed of sizes holds in every run, and a guess neither grows nor changes a result."""

import operator
import os
import random

import numpy as np
import onnx
import pytest
from helpers import assert_close, assert_same, operators, ops, optimized, parse, reasons, run, view
from size_graphs import SIZES, attempt, exposing, size_graph

from dbb_onnx import apply_passes, inspect
from dbb_onnx.algebra import size_functions
from dbb_onnx.algebra.size import guess, input_size, least, newest_unknown, product, quotient
from dbb_onnx.graph.concrete import evaluate

SEEDS = range(int(os.environ.get("SIZE_GRAPHS", 60)))
FUNCTIONS = [  # each beside what it is for numbers
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    (size_functions.minimum, min),
    (size_functions.maximum, max),
    (lambda a, b: a // 2 // 3 + b // 4, lambda a, b: a // 6 + b // 4),
    (size_functions.divide, lambda a, b: abs(a) // abs(b) * np.sign(a * b)),
    (size_functions.modulo, operator.mod),
    (
        lambda a, b: size_functions.sliced(size_functions.maximum(a, 0), b, a - 2, 2),
        lambda a, b: len(range(a)[b : a - 2 : 2]),
    ),
]


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_on_sizes_is_arithmetic_on_their_values(seed):
    draw, inputs = random.Random(seed), [input_size(5), input_size(7)]
    for _ in range(40):
        values = {size.symbol: draw.randrange(9) for size in inputs}
        pool = [*((size, values[size.symbol]) for size in inputs), (3, 3), (-2, -2)]
        for _ in range(8):
            (function, plain), (a, x), (b, y) = draw.choice(FUNCTIONS), draw.choice(pool), draw.choice(pool)
            if y and abs(x * y) < 1e6:
                pool.append((function(a, b), int(plain(x, y))))
        for size, value in pool:
            assert evaluate(size, values) == value >= least(size)


def test_sums_and_products_have_one_form():
    batch, past, new = (input_size(likely) for likely in (1, 5, 3))
    assert (past + new) * batch - batch * past == new * batch
    assert quotient(batch * (past + new) * 768, (new + past) * 64) == 12 * batch
    assert ((new + 1) // 2 + 1) // 2 == (new + 3) // 4
    assert least(past - 32 + new) < 0


def test_a_product_of_many_sums_is_not_multiplied_out():
    assert guess(product(input_size(1) + input_size(1) for _ in range(40))) == 2**40


@pytest.mark.parametrize("seed", SEEDS)
def test_every_claim_about_a_random_graph_holds(seed):
    model = size_graph(seed)
    names = [node.output[0] for node in model.graph.node]
    tensors = view(model).tensors
    for sizes in SIZES:
        batch, new, past = sizes
        dims = (*tensors["x"].fact.dims[:2], *tensors["past"].fact.dims[:2])
        values = {dim.symbol: size for dim, size in zip(dims, (batch, new, batch, past), strict=True)}
        for name, array in zip(names, attempt(exposing(model.graph.node, names), sizes) or (), strict=False):
            fact = tensors[name].fact
            claims = [*zip(fact.shape, array.shape, strict=True)] if fact.shape is not None else []
            claims += zip(fact.sizes.flat, array.flat, strict=True) if fact.sizes is not None else ()
            for claim, real in claims:
                assert real >= least(claim), (name, sizes)
                assert newest_unknown([claim]) or evaluate(claim, values) == real, (name, sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_its_results(seed):
    model = size_graph(seed)
    result = apply_passes(model)
    for sizes in SIZES:
        if expected := attempt(model, sizes):
            assert_close(expected, attempt(result, sizes))
    assert apply_passes(result) == result


def test_a_decoder_is_costed_at_one_set_of_sizes():
    model = parse("""g (float[N,new,8] x, float[N,past,8] cache, float[N,1,total] mask) => (float[N,new,?] y) {
      keys = Concat<axis=1>(cache, x)
      turned = Transpose<perm=[0,2,1]>(keys)
      scores = MatMul(x, turned)
      y = Add(scores, mask)
    }""")
    model.graph.input[2].type.tensor_type.shape.dim[2].dim_param = "past + new"
    report = inspect(model, input_shapes={"x": [2, 5, 8]})
    assert report.assumed_shapes == {"x": [2, 5, 8], "cache": [2, 64, 8], "mask": [2, 1, 69]}
    assert report.before.multiply_adds == 2 * 5 * 69 * 8


def test_a_guess_does_not_grow_from_one_reshape_to_the_next():
    steps = " ".join(f"r{at} = Reshape(h{at}, to) h{at + 1} = Tanh(r{at})" for at in range(20))
    model = parse(f"g (float[N,T,8] h0, int64[3] to, float[8,8] w_a) => (y) {{ {steps} y = MatMul(h20, w_a) }}")
    assert inspect(model).before.multiply_adds == 64 * 8 * 8


def test_an_input_is_guessed_long_enough_for_its_convs():
    model = parse("g (float[1,1,T] x, float[4,1,400] w_a) => (y) { y = Conv<strides=[160]>(x, w_a) }")
    assert inspect(model).assumed_shapes["x"][2] >= 400


LORA = "a = MatMul(h, w_a) b = MatMul(h, w_b) y = Add(a, b)"


@pytest.mark.parametrize(
    "body",
    [
        "h = If(flag) <then_branch = a () => (float[] p) { p = Relu(x) }, else_branch = b () => (float[] q) { q = Neg(x) }>",
        'h = Loop(two, "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) { d = Identity(c) u = Tanh(v) }>',
        "parts = SplitToSequence<axis=1>(x) h = SequenceAt(parts, two)",
    ],
)
def test_a_rank_is_proved_through_control_flow_and_sequences(body):
    inputs = "float[N,T,8] x, bool flag, float[8,8] w_a, float[8,8] w_b"
    model = parse(f"g ({inputs}) => (float[N,?,8] y) <int64 two = {{2}}> {{ {body} {LORA} }}")
    for node in model.graph.node:  # they declare no shapes
        for value in (value for each in node.attribute for value in (*each.g.input[2:], *each.g.output[-1:])):
            value.type.tensor_type.ClearField("shape")
    assert ops(optimized(model))["MatMul"] == 1


def test_branches_of_different_ranks_prove_no_rank():
    model = parse("""g (float[N,5] x, bool flag) => (int64[1] n) <int64[1] last = {-1}, int64[1] zero = {0}, float[N,5] h> {
      h = If(flag) <then_branch = a () => (float[?,?,?] p) { p = Unsqueeze(x, zero) }, else_branch = b () => (float[?,?] q) { q = Neg(x) }>
      s = Shape(h)
      n = Gather(s, last)
    }""")
    assert view(model).tensors["h"].fact.shape is None
    assert_same(model, apply_passes(model))


@pytest.mark.parametrize(
    "attributes",
    [
        'auto_pad="SAME_UPPER", strides=[2]',
        'auto_pad="SAME_LOWER", strides=[5]',
        'auto_pad="SAME_UPPER", strides=[2], output_padding=[1]',
        'auto_pad="SAME_UPPER", strides=[4], dilations=[2]',
        'auto_pad="VALID", strides=[2]',
        "strides=[2], output_shape=[11]",
    ],
)
def test_the_size_behind_a_conv_transpose_is_onnxruntimes(attributes):
    model = parse(
        "g (float[1,1,5] x, float[1,1,3] w_a) => (y, s)"
        f"{{ c = ConvTranspose<{attributes}>(x, w_a) s = Shape(c) y = Reshape(c, s) }}"
    )
    given = {"x": np.ones((1, 1, 5), np.float32)}
    assert_close(run(model, given), run(apply_passes(model), given))


def test_sizes_stay_computed_only_round_a_dispute():
    model = parse("""g (float[1,1,5] x, float[2,3] z) => (int64[3] s, float[2] t) {
      p = MaxPool<ceil_mode=1, kernel_shape=[2], pads=[1,1], strides=[2]>(x) s = Shape(p) u = Shape(z) t = Cast<to=1>(u)
    }""")
    assert operators(optimized(model)) == ["MaxPool", "Shape"]


def test_an_invalid_branch_that_is_never_taken_goes():
    model = parse("""g (float[2,4] x) => (float[?,?] y) <int64[1] rest = {-1}, int64[1] one = {1}> {
      s = Shape<start=1>(x)
      is_one = Equal(s, one)
      y = If(is_one) <then_branch = a () => (float[?,?] p) { d = Sub(s, one) to = Concat<axis=0>(rest, d) p = Reshape(x, to) },
                      else_branch = b () => (float[?,?] q) { q = Relu(x) }>
    }""")
    assert operators(optimized(model)) == ["Relu"]


def test_a_dispute_is_reported():
    text = "g (float[1] x) => (y) <float a = {0.1}, float b = {1.1}> { r = Range(a, b, a) y = Add(r, x) }"
    assert "different sizes" in reasons(parse(text))


@pytest.mark.parametrize(
    ("body", "goes"),
    [
        ("Clip(x)", False),
        ('Clip(x, "", high)', False),
        ("Clip(x, lowest, largest)", False),
        ("MaxPool<kernel_shape=[1]>(x)", False),
        ("Clip(x, low, high)", True),
        ("Max(x, low)", True),
        ("AveragePool<kernel_shape=[1]>(x)", True),
    ],
)
def test_a_node_goes_only_if_it_passes_inf_and_nan_on(body, goes):
    constants = "float low = {-inf}, float high = {inf}, float lowest = {-3.4028235e38}, float largest = {3.4028235e38}"
    model = parse(f"g (float[1,1,4] x) => (float[1,1,4] y) <{constants}> {{ a = {body} y = Neg(a) }}")
    result, given = apply_passes(model), {"x": np.float32([[[np.inf, -np.inf, np.nan, 1]]])}
    onnx.checker.check_model(result, full_check=True)
    np.testing.assert_array_equal(run(result, given), run(model, given))
    assert (operators(result) == ["Neg"]) == goes


def test_a_size_that_comes_to_zero_in_a_check_raises_no_false_alarm():
    model = parse("""g (float[N,T] x) => (int64[1] y) <int64 one = {1}, int64 zero = {0}, int64[1] axis = {0}> {
      s = Shape(x) n = Gather(s, zero) t = Gather(s, one) d = Sub(n, t)
      r = Range(one, d, one) c = Cast<to=1>(r) size = Shape(c) length = Gather(size, zero) y = Unsqueeze(length, axis)
    }""")
    assert "Unsqueeze" not in ops(optimized(model))
