"""No count of branches or steps drops a merge in silence."""

import pytest
from helpers import operators, ops, optimized, parse, reasons

from dbb_onnx.linear.planner import MOST_SOURCES

KERNELS = [(5, 5), (1, 1), (3, 3), (3, 1), (1, 3)]


@pytest.mark.parametrize("count", [10, 33, 120])
@pytest.mark.parametrize("also_scaled", [False, True])
def test_any_number_of_branches_into_a_concat_and_a_1x1(count, also_scaled):
    weights, lines, parts = [], [], [f"c{at}" for at in range(count)]
    for at in range(count):
        height, width = KERNELS[at % len(KERNELS)]
        weights.append(f"float[48,3,{height},{width}] w_{at}, float[48] w_b{at}")
        lines.append(f"c{at} = Conv<pads={[height // 2, width // 2] * 2}>(x, w_{at}, w_b{at})")
        if also_scaled:  # each branch enters the Concat twice
            weights.append(f"float[48,1,1] p_{at}")
            lines.append(f"n{at} = Mul(c{at}, p_{at})")
            parts.append(f"n{at}")
    model = parse(
        f"g (float[N,3,H,W] x, {', '.join(weights)}, float[12,{48 * len(parts)},1,1] w_o) => (float[N,12,H,W] y)"
        f"{{ {' '.join(lines)} c = Concat<axis=1>({', '.join(parts)}) y = Conv(c, w_o) }}"
    )
    assert operators(optimized(model, input_shapes={"x": (1, 3, 24, 24)})) == ["Conv"]


def test_a_scale_is_carried_any_distance():
    pools = " ".join(f"h{at + 1} = MaxPool<kernel_shape=[2]>(h{at})" for at in range(20))
    model = parse(
        "g (float[1,4,40] x, float[4,4,3] w_a, float[4,1] p_s) => (float[1,4,18] y)"
        f"{{ h0 = Conv(x, w_a) {pools} y = Mul(h20, p_s) }}"
    )
    assert "Mul" not in ops(optimized(model))


def test_tables_are_added_at_any_depth():
    steps = " ".join(f"h{at + 1} = {'Add' if at % 2 else 'Mul'}(h{at}, p_s)" for at in range(20))
    model = parse(
        "g (int64[N,T] ids, float[9,4] w_a, float[9,4] w_b, float[4] p_s) => (float[N,T,4] y)"
        f"{{ a = Gather(w_a, ids) h0 = Gather(w_b, ids) {steps} y = Add(a, h20) }}"
    )
    assert operators(optimized(model)) == ["Gather"]


def test_siblings_join_behind_an_activation_of_any_length():
    steps = " ".join(f"{side}{at + 1} = Tanh({side}{at})" for side in "ab" for at in range(20))
    model = parse(
        "g (float[1,4,9] x, float[4,4,3] w_a, float[4,4,3] w_b) => (float[1,8,7] y)"
        f"{{ a0 = Conv(x, w_a) b0 = Conv(x, w_b) {steps} y = Concat<axis=1>(a20, b20) }}"
    )
    assert ops(optimized(model)) == {"Conv": 1, "Tanh": 20}


def test_a_sum_that_is_too_long_to_search_is_reported():
    count = MOST_SOURCES + 2
    inputs = ", ".join(f"float[1,4,9] x{at}" for at in range(count))
    sums = " ".join(f"s{at + 1} = Add(s{at}, x{at})" for at in range(count))
    model = parse(f"g (float[1,4,9] x, {inputs}, float[4,4,1] w_a) => (s{count}) {{ s0 = Conv(x, w_a) {sums} }}")
    assert f"over {MOST_SOURCES} tensors" in reasons(model)


def test_two_branches_merge_with_many_other_terms_between_them():
    inputs = ", ".join(f"float[1,4,9] x{at}" for at in range(20))
    sums = " ".join(f"s{at + 1} = Add(s{at}, x{at})" for at in range(20))
    model = parse(
        f"g (float[1,4,9] x, {inputs}, float[4,4,1] w_a, float[4,4,1] w_b) => (float[1,4,9] y)"
        f"{{ s0 = Conv(x, w_a) {sums} b = Conv(x, w_b) y = Add(s20, b) }}"
    )
    assert ops(optimized(model))["Conv"] == 1
