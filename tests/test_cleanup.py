"""Random graphs of operators that move data or do nothing, at fixed and symbolic sizes."""

import numpy as np
import onnx
import pytest
from helpers import assert_same, operators, ops, optimized, parse, run
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from dbb_onnx import apply_passes, optimize

END = 2**63 - 1


class Mover:
    """Each node is kept only if onnxruntime runs it at every size, and gives the same rank."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], []
        self.opset = self.pick([11, 13, 17, 21])
        shape = [self.pick([1, 2, 3, 4, 6]) for _ in range(self.pick([2, 3, 4]))]
        self.dims = [f"s{axis}" if self.random.random() < 0.35 else size for axis, size in enumerate(shape)]
        sizes = (
            [
                size + turn * axis + turn if isinstance(dim, str) else size
                for axis, (size, dim) in enumerate(zip(shape, self.dims, strict=True))
            ]
            for turn in (0, 1, 2)
        )
        self.values = [{"x": self.random.normal(size=size).astype(np.float32)} for size in sizes]
        self.data = ["x"]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def constant(self, value, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def with_axes(self, op, data, axis):
        return self.node(op, data, axes=[axis]) if self.opset < 13 else self.node(op, data, self.constant([axis]))

    def size(self, data, axis):
        if self.random.random() < 0.5:
            return self.with_axes("Unsqueeze", self.node("Gather", self.node("Shape", data), self.constant(axis)), 0)
        narrow = self.node("Cast", self.node("Shape", data), to=TensorProto.INT32)
        return self.node("Cast", self.node("Gather", narrow, self.constant([axis])), to=TensorProto.INT64)

    def step(self, data):
        shape, pick = self.values[0][data].shape, self.pick
        rank = len(shape)
        axis = int(self.random.integers(-rank, rank))
        other = pick([name for name in self.data if self.values[0][name].shape == shape])
        match pick(
            ["turn"] * 5
            + ["view"] * 4
            + ["slice"] * 3
            + ["each"] * 5
            + ["nothing"] * 2
            + ["again", "sized", "sized", "if"]
        ):
            case "turn":
                earlier = [
                    n.attribute[0].ints
                    for n in self.nodes
                    if n.op_type == "Transpose" and len(n.attribute[0].ints) == rank
                ]
                perm = pick([np.argsort(each) for each in earlier] + earlier + [self.random.permutation(rank)])
                return self.node("Transpose", data, perm=[int(each) for each in perm])
            case "view":
                target = pick(
                    [[0, -1], [-1, shape[-1]], [-1, 2], [1, -1, 1], [0, 1, -1], [*shape[:-2], -1], shape[::-1]]
                )
                return pick(
                    [
                        lambda: self.node("Reshape", data, self.constant(target)),
                        lambda: self.node("Flatten", data, axis=axis),
                        lambda: self.with_axes("Unsqueeze", data, axis),
                        lambda: self.with_axes("Squeeze", data, shape.index(1) if 1 in shape else axis),
                    ]
                )()
            case "slice":
                bounds = pick([0, 0, 1, -1, -2]), pick([END, END, -1, 1, 2, 3, -END]), axis, pick([1, 1, 1, 2, -1])
                return self.node("Slice", data, *(self.constant([each]) for each in bounds))
            case "each":
                gain = self.constant(
                    self.random.normal(size=pick([(), shape[-1:], (shape[0], *[1] * (rank - 1))])), np.float32
                )
                op, *operands = pick(
                    [
                        ("Relu",),
                        ("Neg",),
                        ("Tanh",),
                        ("Add", other),
                        ("Mul", other),
                        ("Sub", other),
                        ("Mul", gain),
                        ("Max", gain),
                        ("Concat", other),
                    ]
                )
                return self.node(op, data, *operands, **{"axis": axis} if op == "Concat" else {})
            case "nothing":
                zeros = pick(
                    [
                        lambda: self.constant(np.zeros(pick([(), (1,) * (rank + 1), shape[-1:]])), np.float32),
                        lambda: self.node("ConstantOfShape", self.node("Shape", other)),
                    ]
                )()
                return pick(
                    [
                        lambda: self.node("Add", zeros, data),
                        lambda: self.node("Sub", zeros, data),
                        lambda: self.node("Pad", data, self.constant([0] * 2 * rank)),
                    ]
                )()
            case "again" if self.nodes and (last := pick(self.nodes)).output[0] in self.data and last.op_type != "If":
                return self.node(
                    last.op_type, *last.input, **{a.name: helper.get_attribute_value(a) for a in last.attribute}
                )
            case "if":
                name = f"b{len(self.nodes)}"
                condition = self.node("Equal", self.size(data, axis), self.constant([shape[axis]]))
                arms = {
                    arm: helper.make_graph(
                        [helper.make_node(op, [source], [name + op])],
                        arm,
                        [],
                        [helper.make_tensor_value_info(name + op, 1, None)],
                    )
                    for arm, op, source in (
                        ("then_branch", pick(["Identity", "Sin"]), data),
                        ("else_branch", "Cos", other),
                    )
                }
                return self.node("If", condition, **arms)
        sizes = [self.size(other, each) for each in self.random.permutation(rank).tolist()]
        joined = pick(
            [
                sizes,
                [self.constant([1]), *sizes],
                [self.node("Mul", sizes[0], sizes[-1]), *sizes[1:-1]],
                [*sizes[:1], self.constant([-1])],
            ]
        )
        return self.node("Reshape", data, self.node("Concat", *joined, axis=0))

    def model(self, outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.dims)
        declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in dict.fromkeys(outputs)]
        graph = helper.make_graph(self.nodes, "moves", [x], declared, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def grow(self):
        count = len(self.nodes)
        name = self.step(self.pick(self.data[-1:] if self.random.random() < 0.75 else self.data))
        try:
            results = [run(self.model([name]), {"x": values["x"]})[0] for values in self.values]
        except Exception:  # onnxruntime's exceptions have no common base
            results = []
        if not results or any(
            not 0 < each.size < 10_000 or each.ndim != results[0].ndim or not 0 < each.ndim < 7 for each in results
        ):
            del self.nodes[count:]
            return
        self.data.append(name)
        for values, result in zip(self.values, results, strict=True):
            values[name] = result


def moving_graph(seed):
    mover = Mover(seed)
    for _ in range(mover.random.integers(4, 14)):
        mover.grow()
    read = {name for node in mover.nodes for name in node.input}
    outputs = [name for name in mover.data[1:] if name not in read or mover.random.random() < 0.1]
    return mover.model(outputs or [mover.node("Sin", "x")]), [{"x": values["x"]} for values in mover.values]


@example(1676)
@example(1012)
@given(st.integers(0, 2**32))
def test_cleaning_up_keeps_results_adds_no_node_and_settles(seed):
    model, feeds = moving_graph(seed)
    result, report = optimize(model, inputs=feeds[0])
    assert not report.verification.faults
    for feed in feeds:
        for expected, actual in zip(run(model, feed), run(result, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
    assert ops(result).total() - ops(result)["Identity"] <= ops(model).total()
    assert apply_passes(result) == result


def test_most_random_graphs_shrink():
    models = [moving_graph(seed)[0] for seed in range(30)]
    assert sum(len(apply_passes(model).graph.node) < len(model.graph.node) for model in models) > 20


def test_a_state_of_zeros_is_dropped_with_what_built_it():
    model = parse("""g (float[T,N,4] x, float[1,12,4] w_a, float[1,12,3] w_b) => (float[T,1,N,3] y)
    <int64[1] one = {1}, int64[1] width = {3}, float zero = {0}> {
      batch = Shape<start=1, end=2>(x)
      size = Concat<axis=0>(one, batch, width)
      state = Expand(zero, size)
      y = LSTM<hidden_size=3>(x, w_a, w_b, "", "", state, state)
    }""")
    assert operators(optimized(model)) == ["LSTM"]


def test_work_is_shared_inside_a_subgraph_and_under_a_name_that_it_reads():
    model = parse("""g (float[N,4] x, bool flag) => (float[N,4] y) {
      a = Tanh(x)
      b = Tanh(x)
      y = If(flag) <then_branch = yes () => (float[N,4] t) { p = Sin(a) q = Sin(b) t = Max(p, q) },
                    else_branch = no () => (float[N,4] s) { s = Cos(b) }>
    }""")
    assert ops(optimized(model)) == {"Tanh": 1, "If": 1, "Sin": 1, "Max": 1, "Cos": 1}


def test_an_inlined_branch_brings_its_weights_and_keeps_clear_of_outer_names():
    model = parse("""g (float[N,2] x) => (float[N,2] y) <bool on = {1}> {
      u = If(on) <then_branch = yes () => (float[N,2] t) <float[2] w = {1, -2}> { v = PRelu(x, w) t = Sin(v) },
                  else_branch = no () => (float[N,2] t) <float[2] w = {3, 4}> { t = Max(x, w) }>
      v = Cos(u)
      y = Tanh(v)
    }""")
    assert operators(optimized(model)) == ["PRelu", "Sin", "Cos", "Tanh"]


@pytest.mark.parametrize(
    ("dtype", "values", "body"),
    [("bool", "{1,0,1,1}", "i = NonZero(c) f = Cast<to=1>(i)"), ("int8", "{1,-2,3,4}", "n = Abs(c) f = Cast<to=1>(n)")],
)
def test_any_deterministic_operator_on_constants_folds(dtype, values, body):
    model = parse(f"g (float[1,1] x) => (float[A,B] y) <{dtype}[4] c = {values}> {{ {body} y = Max(x, f) }}")
    assert operators(optimized(model)) == ["Max"]


def test_the_blocks_preset_cleans_up_nothing_more():
    model = parse("g (float[N,4] x) => (float[N,4] y) { a = Tanh(x) b = Tanh(x) y = Max(a, b) }")
    assert apply_passes(model, preset="blocks") == model


def test_a_name_that_two_sizes_share_is_not_spread():
    model = parse("g (float[N,S,S] x) => (float[N,S,S] y) { t = Transpose<perm=[0,2,1]>(x) y = Softmax(t) }")
    (declared,) = apply_passes(model).graph.value_info
    assert declared == onnx.helper.make_tensor_value_info("t", TensorProto.FLOAT, ["N", None, None])


LOOP = """g (float[T,2,8] x, float[2,8] start, float[8,8] w_a, float[8,8] w_b) => (float[2,8] y, float[U,2,8] all) <int64 zero = {0}, int64 one = {1}, float limit = {9}> {
  size = Shape(x)
  length = Gather(size, zero)
  go = Less(zero, length)
  last, y, same, all = Loop("", go, zero, start, w_a) <body = step (int64 i, bool on, int64 t, float[2,8] state, float[8,8] weight)
    => (bool more, int64 later, float[2,8] next, float[8,8] kept, float[2,8] seen) {
    later = Add(t, one)
    early = Less(later, length)
    top = ReduceMax<keepdims=0>(state)
    calm = Less(top, limit)
    more = And(early, CONDITION)
    kept = Identity(weight)
    scores = ReduceSum<keepdims=0>(state)
    bit = Greater(scores, limit)
    found = Cast<to=7>(bit)
    row = Gather(x, STEP)
    product = MatMul(row, weight)
    turned = MatMul(state, w_b)
    sum = Add(product, turned)
    next = Tanh(sum)
    seen = Identity(next)
  }>
}"""


@pytest.mark.parametrize(
    ("step", "condition", "moves"),
    [("t", "early", True), ("i", "on", True), ("found", "early", False), ("t", "calm", False)],
)
def test_a_product_leaves_a_loop_that_reads_every_row(step, condition, moves):
    model = parse(LOOP.replace("STEP", step).replace("CONDITION", condition))
    result = optimize(model, strict=True).model
    assert any(node.op_type == "MatMul" for node in result.graph.node) == moves
    assert apply_passes(result) == result
    assert_same(model, result)


WINDOWS = """g (float[BATCH,2,3,4] x, float[4,8] w_a, float[8] w_ab) => (float[M,2,24] y) <int64[3] rows = {-1,6,4}, int64[3] heads = {-1,2,24}> {
  flat = Reshape(x, rows)
  product = MatMul(flat, w_a)
  sum = Add(w_ab, product)
  y = Reshape(sum, heads)
}"""


@pytest.mark.parametrize(
    ("batch", "expected"), [("N", {"Reshape": 2, "Gemm": 1}), ("2", {"Reshape": 2, "MatMul": 1, "Add": 1})]
)
def test_a_gemm_takes_the_place_of_matmul_and_add_at_a_symbolic_batch(batch, expected):
    model = parse(WINDOWS.replace("BATCH", batch))
    result = optimize(model, strict=True).model
    assert ops(result) == expected
    assert_same(model, result)


@pytest.mark.parametrize(
    ("lines", "moves"),
    [
        ("product = Gemm<transB=1>(row, w_a, w_ab)", True),
        ("product = Gemm<alpha=2.0>(row, w_a)", False),
        ("ones = ConstantOfShape<value=float[1] {1}>(square)  product = MatMul(row, ones)", False),
        (
            "turned = Transpose(w_a)  own = MatMul(row, turned)  other = MatMul(state, w_a)  product = Add(own, other)",
            False,
        ),
    ],
)
def test_a_weight_leaves_a_loop_only_if_it_is_not_stored_twice(lines, moves):
    model = parse(
        f"""g (float[5,2,64] x, float[2,64] start, float[64,64] w_a, float[64] w_ab) => (float[2,64] y) <int64 count = {{5}}, int64[2] square = {{64,64}}> {{
          y = Loop(count, "", start) <body = step (int64 t, bool go, float[2,64] state) => (bool more, float[2,64] next) {{
            more = Identity(go)
            row = Gather(x, t)
            {lines}
            next = Max(product, state)
          }}>
        }}"""
    )
    result = apply_passes(model)
    assert any(node.op_type == "MatMul" for node in result.graph.node) == moves
    assert result.ByteSize() < model.ByteSize() + 1000
    assert_same(model, result)
