"""Computing only what is read. Each graph is also compared with its original, at several sizes."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, command, feed, operators, ops, optimized, parse, products, run, weights

from dbb_onnx import InputError, apply_passes, optimize

SIZES = (2, 9, 30)  # the first is one token
CONSTANTS = """int64 first = {0}, int64 last = {-1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
  int64[1] back = {-2}, int64[1] end = {9999999999}, int64[2] rows = {-1,32}, int64[4] heads = {0,0,4,8},
  int64[3] joined = {0,0,32}, float scale = {0.2}"""


def layers(body, inputs="float[N,T,32] x", outputs="y", opset=17):
    stored = "".join(f", float[32,32] w_{name}" for name in "abqkv" if f"w_{name}" in body)
    model = parse(f"g ({inputs}{stored}) => ({outputs}) <{CONSTANTS}> {{ {body} }}", opset)
    for value, array in zip(model.graph.output, run(model, feed(model, 9)), strict=True):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, [None] * array.ndim))
    return model


def share_of_work(model, **options):
    return products(optimized(model, SIZES, **options), 40) / products(model, 40)


PICKS = [
    "y = Gather<axis=1>(z, first)",
    "y = Gather<axis=-2>(z, last)",
    "y = Slice(z, zero, one, one)",
    "y = Slice(z, back, end, one)",
]
CARRYING = [
    "z = Tanh(a)",
    "z = Softmax(a)",
    "z = Add(a, x)",
    "l, r = Split<axis=2>(a) g = Tanh(l) z = Mul(g, r)",
    "l, unread = Split<axis=2>(a) z = Tanh(l)",
    "m = ReduceMax<axes=[2]>(a) z = Sub(a, m)",
    "t = Transpose<perm=[1,0,2]>(a) r = Relu(t) z = Transpose<perm=[1,0,2]>(r)",
    "h = Reshape(a, heads) s = Softmax(h) z = Reshape(s, joined)",
    "s = Shape(a) r = Relu(a) f = Reshape(r, rows) g = Gemm(f, w_b) z = Reshape<allowzero=1>(g, s)",
    'r = Relu(a) z = Einsum<equation="ntc,cd->ntd">(r, w_b)',
]


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize("steps", CARRYING)
def test_a_selection_passes_what_carries_its_axis(steps, pick):
    assert share_of_work(layers(f"a = MatMul(x, w_a) {steps} {pick}")) < 0.1


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize(
    "steps",
    [
        "z = Softmax<axis=1>(a)",
        "z = CumSum<reverse=1>(a, one)",
        "m = ReduceMax<axes=[1]>(a) z = Sub(a, m)",
        'z = Einsum<equation="ntc,nuc->ntc">(a, a)',
        "z = Concat<axis=1>(x, a, x)",
        "l, r = Split<axis=2>(a) m = ReduceMax<axes=[1]>(l) z = Mul(m, r)",
    ],
)
def test_it_stops_at_what_mixes_its_axis(steps, pick):
    assert share_of_work(layers(f"a = MatMul(x, w_a) {steps} {pick}")) == 1


@pytest.mark.parametrize(
    ("steps", "is_linear"),
    [
        ("z = Add(a, x)", True),
        ("z = Mul(a, scale)", True),
        ("z = Relu(a)", False),
        ("z = Mul(a, x)", False),
        ("z = Sub(a, x)", False),
    ],
)
def test_a_mean_passes_only_what_is_linear(steps, is_linear):
    share = share_of_work(layers(f"r = Relu(x) a = MatMul(r, w_a) {steps} y = ReduceMean<axes=[1]>(z)"))
    assert share < 0.1 if is_linear else share == 1


def test_two_selections_do_not_pass_each_other_for_ever():
    body = "a = Relu(x) b = ReduceMean<axes=[1]>(a) y = ReduceMean<axes=[2]>(b)"
    assert operators(optimized(layers(body, "float[N,T,U,32] x"))).count("ReduceMean") <= 2


def test_each_row_of_a_batch_keeps_its_own_best_boxes():
    model = parse("""g (float[N,300,32] x, float[32,64] w_a) => (float[N,5,64] y)
        <int64[1] five = {5}, int64[3] wide = {1,1,64}> {
          s = ReduceMax<axes=[2]>(x)  best, at = TopK<axis=1>(s, five)  index = Tile(at, wide)
          a = MatMul(x, w_a)  r = Relu(a)  y = GatherElements<axis=1>(r, index) }""")
    assert share_of_work(model) < 0.1


def assert_same_on(model, *shapes):
    """Unverified, so that the rule alone has to be right, at sizes that a check might not pick."""
    random = np.random.default_rng(0)
    values = {v.name: random.normal(size=s).astype("f4") for v, s in zip(model.graph.input, shapes, strict=True)}
    assert_close(run(model, values), run(apply_passes(model), values))


def test_each_row_picks_from_a_table_that_all_rows_share():
    model = parse("""g (float[N,T,32] x, float[32,32] w_a) => (float[N,2,32] y)
        <int64[1] few = {2}, int64[3] wide = {1,1,32}> {
          s = ReduceMax<axes=[2]>(x)  best, at = TopK<axis=1>(s, few)  index = Tile(at, wide)
          anchors = ReduceMax<axes=[0], keepdims=0>(x)  a = MatMul(x, w_a)  r = Add(a, anchors)  y = GatherElements<axis=1>(r, index) }""")
    assert_same_on(model, (3, 20, 32))
    assert operators(apply_passes(model))[-1] == "Add"


@pytest.mark.parametrize("join", ["Concat<axis=0>(a, a, a)", "Gather(a, same)"])
def test_rows_that_are_copied_from_one_pick_their_own_positions(join):
    model = parse(f"""g (float[1,300,32] x, float[3,300,1] s, float[32,64] w_a) => (float[3,5,64] y)
        <int64[1] five = {{5}}, int64[3] wide = {{1,1,64}}, int64[3] same = {{0,0,0}}> {{
          best, at = TopK<axis=1>(s, five)  index = Tile(at, wide)
          a = MatMul(x, w_a)  r = {join}  y = GatherElements<axis=1>(r, index) }}""")
    assert_same_on(model, (1, 300, 32), (3, 300, 1))


@pytest.mark.parametrize(
    ("inputs", "target", "shape"),
    [
        ("float[N,12,32] x, float[T] t", "Concat<axis=0>(rest, length, width)", (2, 12, 32)),
        ("float[6,T,32] x, float[U] t", "Concat<axis=0>(length, rest, width)", (6, 2, 32)),
        ("float[3,12,32] x, float[U] t", "Concat<axis=0>(rest, length, width)", (3, 12, 32)),
    ],
)
def test_sizes_that_never_meet_are_not_taken_to_broadcast(inputs, target, shape):
    model = parse(f"""g ({inputs}, float[32,32] w_a) => (float[?,32] y)
        <int64[1] rest = {{-1}}, int64[1] width = {{32}}, int64 last = {{-1}}> {{
          a = MatMul(x, w_a)  length = Shape(t)  target = {target}
          z = Reshape<allowzero=1>(a, target)  y = Gather<axis=1>(z, last) }}""")
    assert_same_on(model, shape, (4,))


@pytest.mark.parametrize("step", ["MaxPool<kernel_shape=[3]>(a)", "InstanceNormalization(a, p_s, w_b)"])
def test_a_selection_that_may_keep_nothing_leaves_full_tensors_to_what_needs_them(step):
    model = parse(f"""g (float[40,4,L] x, float[4] p_s, float[4] w_b) => (float[?,4,?] y)
        <int64[1] from = {{-9}}, int64[1] to = {{1}}> {{ a = Tanh(x)  z = {step}  y = Slice(z, from, to) }}""")
    assert operators(apply_passes(model))[-1] == "Slice"


def test_a_weight_is_not_picked_from_in_each_run():
    model = parse("""g (float[1,64] x, int64[100] at, float[64,400] w_a) => (float[1,100] y)
        { a = MatMul(x, w_a)  y = Gather<axis=1>(a, at) }""")
    assert operators(optimized(model))[-1] == "Gather"


def test_single_elements_are_not_gathered_twice_to_spare_a_sum():
    model = parse("""g (float[500,400] a, float[500,400] b, int64[100] at) => (float[500,100] y)
        { s = Add(a, b)  r = Relu(s)  y = Gather<axis=1>(r, at) }""")
    assert ops(optimized(model))["Gather"] == 1


def test_a_window_of_zero_counts_the_positions_of_the_queries():
    model = parse(
        """g (float[1,2,90,8] q, float[1,2,90,8] k) => (float[1,2,8] y) <int64 last = {-1}>
        { r = Tanh(q)  z = Attention<left_window_size=0>(r, k, k)  y = Gather<axis=2>(z, last) }""",
        25,
        12,
    )
    assert operators(apply_passes(model))[-2:] == ["Attention", "Gather"]


@pytest.mark.parametrize("opset", [9, 10])
def test_a_selection_from_an_open_size_still_runs_at_old_opsets(opset):
    body = "k = MatMul(x, w_k) t = Transpose<perm=[0,2,1]>(k) q = MatMul(x, w_q) r = Relu(q) s = MatMul(r, t) v = MatMul(x, w_v)"
    optimized(layers(f"{body} z = MatMul(s, v) {PICKS[1]}", opset=opset), SIZES)


def test_heads_that_are_regrouped_with_the_batch_are_no_repeat():
    model = parse("""g (float[M,6,1,8] q, float[4,2,5,8] k) => (float[?,6,1,?] y)
        <int64[1] one = {1}, int64[1] two = {2}, int64[5] thrice = {1,1,3,1,1}, int64[3] rest = {6,-1,8}, int64[1] zero = {0}> {
          s = Shape(q)  m = Gather(s, zero)  heads = Concat<axis=0>(m, rest)  u = Unsqueeze(k, two)  e = Expand(u, thrice)
          r = Reshape(e, heads)  t = Transpose<perm=[0,1,3,2]>(r)  y = MatMul(q, t) }""")
    assert_same_on(model, (2, 6, 1, 8), (4, 2, 5, 8))


def test_keys_may_be_gathered_from_a_tensor_of_another_rank():
    model = parse("""g (float[2,3,4,8] q, float[8,5,2] k) => (float[2,3,4,5] y) <int64[2,3] at = {0,0,0,1,1,1}>
        { r = Gather<axis=-1>(k, at)  t = Transpose<perm=[2,3,0,1]>(r)  y = MatMul(q, t) }""")
    optimized(model)


def test_parts_of_a_given_size_lose_their_axis_as_on_onnxruntime():
    model = parse("""g (float[2,3,4] x) => (float[?,?] y) <int64 one = {1}>
        { parts = SplitToSequence<axis=1, keepdims=0>(x, one)  y = SequenceAt(parts, one) }""")
    assert_same_on(model, (2, 3, 4))


def test_a_mask_is_not_converted_whole_for_crops_that_the_data_decide():
    model = parse("""g (float[N,T] mask, int64[1] a, int64[1] b) => (float[N,U] y, float[N,V] z)
        <int64[1] zero = {0}, int64[1] one = {1}>
        { first = Slice(mask, zero, a, one)  second = Slice(mask, zero, b, one)  y = Neg(first)  z = Neg(second) }""")
    assert ops(optimized(model))["Neg"] == 2


@pytest.mark.parametrize(
    ("cut", "is_undone"),
    [
        ("boxes, scores = Split<axis=-1>(turned, sizes)", True),
        ("boxes = Slice(turned, zero, four, last)  scores = Slice(turned, four, end, last)", True),
        ("boxes = Slice(turned, zero, four, last)  scores = Slice(turned, zero, end, last)", False),
        ("scores, boxes = Split<axis=-1>(turned, swapped)", False),
    ],
)
def test_a_detector_that_joins_boxes_and_scores_decodes_only_those_that_it_keeps(cut, is_undone):
    model = parse(f"""g (float[1,64,900] x, float[1,8,900] s, float[1,16,1,1] w_bins) => (float[1,5,4] y)
        <int64[1] five = {{5}}, int64[3] wide = {{1,1,4}}, int64[4] bins = {{1,4,16,900}}, int64[3] flat = {{1,4,900}},
         int64[2] sizes = {{4,8}}, int64[2] swapped = {{8,4}}, int64[1] zero = {{0}}, int64[1] four = {{4}},
         int64[1] end = {{12}}, int64[1] last = {{-1}}> {{
          r = Reshape(x, bins)  t = Transpose<perm=[0,2,1,3]>(r)  p = Softmax<axis=1>(t)  c = Conv(p, w_bins)
          b = Reshape(c, flat)  both = Concat<axis=1>(b, s)  turned = Transpose<perm=[0,2,1]>(both)  {cut}
          m = ReduceMax<axes=[2]>(scores)  best, at = TopK<axis=1>(m, five)  index = Expand(at, wide)
          y = GatherElements<axis=1>(boxes, index) }}""")
    found = operators(optimized(model))
    assert (found.index("TopK") < found.index("Softmax")) == is_undone


def test_a_reshape_is_passed_whose_batch_is_taken_from_another_tensor():
    body = """m = Add(x, other)  f = Reshape(m, rows)  g = Gemm(f, w_b)  s = Shape(x)
        z = Reshape<allowzero=1>(g, s)  y = Gather<axis=1>(z, last)"""
    assert share_of_work(layers(body, "float[N,T,32] x, float[M,1,32] other")) < 0.1


def test_a_selection_enters_the_branches_of_an_if():
    branch = "{name} () => (float[N,T,32] {name}_y) {{ {name}_a = MatMul(x, w_{name}) {name}_y = Relu({name}_a) }}"
    body = f"z = If(c) <then_branch = {branch.format(name='a')}, else_branch = {branch.format(name='b')}> {PICKS[1]}"
    result = optimized(layers(body, "float[N,T,32] x, bool c"), SIZES)
    assert [op for op in operators(result) if op in ("Gather", "MatMul")] == ["Gather", "MatMul"] * 2


@pytest.mark.parametrize(
    ("other", "is_cut"),
    [("Gather<axis=1>(z, one)", True), ("Slice(z, one, two, one)", True), ("Gather<axis=1>(z, back)", False)],
)
def test_two_tokens_at_the_front_are_selected_together(other, is_cut):
    model = layers(f"a = MatMul(x, w_a) z = Tanh(a) u = Gather<axis=1>(z, zero) v = {other} y = Add(u, v)")
    assert (products(optimized(model), 40) < 0.1 * products(model, 40)) == is_cut


@pytest.mark.parametrize("more", ["y = Neg(u)", "v = Gather<axis=2>(t, one) y = Add(u, v)"])
def test_a_selection_stays_off_a_tensor_whose_rank_only_its_reader_tells(more):
    body = f"s = Squeeze(x) r = Transpose<perm=[0,2,1,3]>(s) t = Tanh(r) u = Gather<axis=2>(t, zero) {more}"
    model = layers(body, "float[N,T,U,32] x")
    found = operators(apply_passes(model))
    assert found[:2] == ["Squeeze", "Transpose"]
    assert len(found) <= len(operators(model)) + 1


def test_a_kept_tensor_stays_whole():
    assert share_of_work(layers(f"a = MatMul(x, w_a) z = Relu(a) {PICKS[0]}"), keep=["z"]) == 1


ATTENTION = """q0 = MatMul(x, w_q)  k0 = MatMul(x, w_k)  v0 = MatMul(x, w_v)
  k1 = Add(k0, w_c)  v1 = Add(v0, w_d)
  q2 = Reshape(q0, heads)  k2 = Reshape(k1, heads)  v2 = Reshape(v1, heads)
  q = Transpose<perm=[0,2,1,3]>(q2)  k = Transpose<perm=[0,2,3,1]>(k2)  v = Transpose<perm=[0,2,1,3]>(v2)
  s0 = MatMul(q, k)  s1 = Mul(s0, scale)  s = Add(s1, mask)  p = Softmax(s)  c0 = MatMul(p, v)
  c1 = Transpose<perm=[0,2,1,3]>(c0)  z = Reshape(c1, joined)  y = Gather<axis=1>(z, first)"""


@pytest.mark.parametrize("mask", ["1,1,1,200", "1,1,200,200", "200,200"])
def test_a_single_query_forms_no_keys_or_values(mask):
    model = layers(ATTENTION, f"float[N,200,32] x, float[{mask}] mask, float[32] w_c, float[32] w_d")
    assert 10 * share_of_work(model) < share_of_work(model, skip=["reorder-products"]) * 2 < 1 / 3


def test_keys_that_go_into_a_cache_are_still_formed():
    inputs = "float[N,200,32] x, float[200] mask, float[32] w_c, float[32] w_d"
    result = optimized(layers(ATTENTION, inputs, "y, k, v"), SIZES)
    assert products(result, 40) >= 2 * 200 * 32 * 32


@pytest.mark.parametrize(
    ("inputs", "is_reordered"),
    [
        ("float[64,64] a, float[64,64] b, float[64,1] c", True),
        ("float[1,64] a, float[64,64] b, float[64,64] c", False),
        ("float[M,64] a, float[64,64] b, float[64,8] c", False),  # dearer if M is 1
        ("float16[64,64] a, float16[64,64] b, float16[64,1] c", False),
    ],
)
def test_products_are_reordered_only_if_no_size_gets_dearer(inputs, is_reordered):
    model = parse(f"g ({inputs}) => ({inputs.partition('[')[0]}[?,?] y) {{ ab = MatMul(a, b) y = MatMul(ab, c) }}")
    assert list(optimized(model).graph.node[0].input) == (["b", "c"] if is_reordered else ["a", "b"])


@pytest.mark.parametrize(
    ("repeat", "is_grouped"),
    [
        ("u = Unsqueeze(k, two) e = Expand(u, thrice) r = Reshape(e, heads)", True),
        ("u = Unsqueeze(k, two) e = Tile(u, thrice) r = Reshape(e, heads)", True),
        ("r = Gather<axis=1>(k, in_a_row)", True),
        ("r = Gather<axis=1>(k, in_turns)", False),
        ("u = Unsqueeze(k, one) e = Expand(u, outer) r = Reshape(e, heads)", False),
    ],
)
@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_queries_are_grouped_if_each_head_is_repeated_in_a_row(repeat, is_grouped, target):
    model = parse(f"""g (float[N,6,S,8] q, float[N,2,T,8] k) => (float[N,6,S,T] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[5] thrice = {{1,1,3,1,1}}, int64[5] outer = {{1,3,1,1,1}},
         int64[4] heads = {{0,6,-1,8}}, int64[6] in_a_row = {{0,0,0,1,1,1}}, int64[6] in_turns = {{0,1,0,1,0,1}}>
        {{ {repeat} t = Transpose<perm=[0,1,3,2]>(r) y = MatMul(q, t) }}""")
    result = optimized(model, SIZES, target=target)
    (keys,) = (node.input[1] for node in result.graph.node if node.op_type == "MatMul")
    result.graph.output.append(onnx.helper.make_empty_tensor_value_info(keys))
    assert run(result, feed(model, 9))[-1].shape[1] == (2 if is_grouped and target == "onnxruntime" else 6)


def test_heads_that_a_reshape_leaves_open_are_told_by_those_of_the_queries():
    model = parse("""g (float[N,6,S,8] q, float[N,2,T,8] k) => (float[N,6,S,T] y)
        <int64[1] two = {2}, int64[5] thrice = {1,1,3,1,1}, int64[1] rest = {-1}> {
          n = Shape<end=1>(k)  tail = Shape<start=2>(k)  open = Identity(rest)  heads = Concat<axis=0>(n, open, tail)
          u = Unsqueeze(k, two)
          e = Tile(u, thrice)  r = Reshape(e, heads)  t = Transpose<perm=[0,1,3,2]>(r)  y = MatMul(q, t) }""")
    assert "Tile" not in ops(optimized(model, SIZES))


@pytest.mark.parametrize(
    ("first", "fill", "is_short"), [("Softmax", 0, True), ("Softmax", 1, False), ("Neg", 0, False)]
)
def test_a_row_that_is_masked_whole_still_gives_zeros(first, fill, is_short):
    model = parse(f"""g (float[3,40] x) => (float[3,40] y) <float fill = {{{fill}}}>
        {{ p = {first}(x)  empty = IsNaN(p)  y = Where(empty, fill, p) }}""")
    values = feed(model, 9)
    values["x"][0], values["x"][1, 5], values["x"][2, :20] = -np.inf, np.nan, -np.inf
    result = optimized(model)
    assert ("Where" not in ops(result)) == is_short
    np.testing.assert_array_equal(run(result, values), run(model, values))


TIED = """g (int64[N,T] ids, float[200,8] w_table, float[8,200] w_table_T) => (float[N,T,200] y) {
  x = Gather(w_table, ids)  h = Tanh(x)  y = MatMul(h, w_table_T) }"""


def test_tables_that_differ_in_one_bit_are_not_tied():
    model = parse(TIED)
    head = weights(model)["w_table_T"].copy()
    head[-1, -1] = np.nextafter(head[-1, -1], np.float32(9))
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(head, "w_table_T"))
    assert len(weights(optimized(model))) == 2


def test_a_table_is_tied_with_a_head_inside_an_if():
    head = "{0} () => (float[N,T,200] {0}_y) {{ {0}_h = {1}(x) {0}_y = MatMul({0}_h, w_table_T) }}"
    choice = f"y = If(c) <then_branch = {head.format('a', 'Tanh')}, else_branch = {head.format('b', 'Relu')}>"
    model = parse(TIED.replace("ids,", "ids, bool c,").replace("h = Tanh(x)  y = MatMul(h, w_table_T)", choice))
    assert list(weights(optimized(model))) == ["w_table"]


def test_a_slice_with_a_step_joins_the_one_before():
    body = "a = Slice(x, one, end, one, two) y = Slice(a, one, end, one, two)"
    assert ops(optimized(layers(body), (9, 14, 30))) == {"Slice": 1}


HEAD = layers("hidden = Tanh(x) logits = MatMul(hidden, w_a)", outputs="logits, hidden")


@pytest.mark.parametrize(
    ("text", "index"),
    [
        (":, -1:", np.s_[:, -1:]),
        (":,-1", np.s_[:, -1]),
        ("..., 4:20:3", np.s_[..., 4:20:3]),
        ("0, ::-1", np.s_[0, ::-1]),
        (":", np.s_[:]),
    ],
)
def test_part_of_an_output_keeps_its_name_and_the_others_stay(text, index):
    result, report = optimize(HEAD, slice_outputs=[f"logits[{text}]"], strict=True)
    onnx.checker.check_model(result, full_check=True)
    assert [value.name for value in result.graph.output] == ["logits", "hidden"]
    assert report.verification.comparisons
    logits, hidden = run(HEAD, values := feed(HEAD, 9))
    assert_close([logits[index], hidden], run(result, values))


def test_an_output_that_is_listed_twice_is_cut_in_both_places():
    result = apply_passes(layers("y = MatMul(x, w_a)", outputs="y, y"), slice_outputs=["y[:, -1]"])
    assert [(value.name, len(value.type.tensor_type.shape.dim)) for value in result.graph.output] == [("y", 2)] * 2


def test_only_that_part_is_computed():
    assert products(apply_passes(HEAD, slice_outputs=["logits[:, -1:]"]), 40) < 0.1 * products(HEAD, 40)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["logits"], "not of the form"),
        (["scores[0]"], "no output named 'scores'"),
        (["logits[0,0,0,0]"], "has 3 axes"),
        (["logits[:, a]"], "neither a number nor a range"),
        (["logits[..., 32]"], "keeps nothing"),
        (["logits[:, -9::-1]"], "could start before"),
        (["logits[::0]"], "keeps nothing"),
        (["logits[0]", "logits[1]"], "give one"),
    ],
)
def test_a_bad_part_is_refused_and_nothing_is_written(texts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        apply_passes(HEAD, slice_outputs=texts)
    onnx.save(HEAD, tmp_path / "in.onnx")
    options = [word for text in texts for word in ("--slice-output", text)]
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", *options).exit_code == 2
    assert not (tmp_path / "out.onnx").exists()
