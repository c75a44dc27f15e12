"""`--opset`, down and up."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, feed, ops, parse, run

from dbb_onnx import InputError, apply_passes, optimize

IMAGE = "(float[N,6,H,W] x) => (float[?,?,?,?] y)"
# Each with its opset, and the oldest that it reaches.
NODES = {
    "Softmax": (13, 7, IMAGE, "y = Softmax<axis=1>(x)"),
    "Softmax by default": (13, 7, IMAGE, "y = LogSoftmax(x)"),
    "ReduceMean": (18, 7, IMAGE + " <int64[2] k = {-1,-2}>", "y = ReduceMean<noop_with_empty_axes=1>(x, k)"),
    "ReduceSum": (18, 7, IMAGE + " <int64[1] k = {-3}>", "y = ReduceSum(x, k)"),
    "ReduceMax of flags": (
        20,
        11,
        IMAGE + " <int64[1] k = {1}, float z = {1}>",
        "b = Greater(x, z) m = ReduceMax(b, k) y = Cast<to=1>(m)",
    ),
    "equal Split": (18, 7, IMAGE, "a, b = Split<axis=1, num_outputs=2>(x) y = Mul(a, b)"),
    "uneven Split": (
        18,
        7,
        "(float[N,5] x) => (float[N,3] a, float[N,2] b)",
        "a, b = Split<axis=-1, num_outputs=2>(x)",
    ),
    "Split of an open size": (
        18,
        10,
        "(float[N,T] x) => (float[N,?] a, float[N,?] b)",
        "a, b = Split<axis=1, num_outputs=2>(x)",
    ),
    "allowzero": (
        18,
        7,
        "(float[N,6,H,W] x) => (float[?,?] y) <int64[1] k = {-1}>",
        "n = Shape<end=1>(x) s = Concat<axis=0>(n, k) y = Reshape<allowzero=1>(x, s)",
    ),
    "Resize by scales": (
        19,
        10,
        IMAGE + " <float[4] k = {1,1,2,3}>",
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , k)',
    ),
    "Resize by sizes": (19, 11, IMAGE + " <int64[2] k = {7,5}>", 'y = Resize<mode="linear", axes=[3,-2]>(x, , , k)'),
    "Pad": (19, 7, IMAGE + " <int64[2] k = {1,2}, int64[1] a = {-1}, float v = {3}>", "y = Pad(x, k, v, a)"),
    "Clip and Slice": (
        13,
        7,
        IMAGE + " <float v = {0.5}, int64[1] a = {1}, int64[1] b = {-1}>",
        "c = Clip(x, , v) y = Slice(c, a, b, b, a)",
    ),
    "Gemm": (13, 7, "(float[N,4] x, float[3,4] w_a) => (float[N,3] y)", "y = Gemm<transB=1>(x, w_a)"),
    "Pow": (15, 7, IMAGE + " <int64 k = {3}>", "y = Pow(x, k)"),
    "Trilu": (14, 11, IMAGE + " <int64 k = {1}>", "a = Trilu(x, k) b = Trilu<upper=0>(x) y = Sub(a, b)"),
    "integer Clip": (
        14,
        9,
        IMAGE + " <int64 a = {0}, int64 b = {1}>",
        "i = Cast<to=7>(x) c = Clip(i, a, b) y = Cast<to=1>(c)",
    ),
    "HardSwish and Mish": (18, 7, IMAGE, "a = HardSwish(x) y = Mish(a)"),
    "Gelu": (20, 9, IMAGE, 'a = Gelu(x) y = Gelu<approximate="tanh">(a)'),
    "LayerNormalization": (
        17,
        7,
        "(float[N,T,8] x, float[8] p_g, float[8] w_b) => (float[N,T,8] y)",
        "y = LayerNormalization(x, p_g, w_b)",
    ),
    "GroupNormalization": (
        21,
        11,
        "(float[N,6,H,W] x, float[6] p_g, float[6] w_b) => (float[N,6,H,W] y)",
        "y = GroupNormalization<num_groups=2>(x, p_g, w_b)",
    ),
    "RMSNormalization": (23, 11, "(float[N,T,8] x, float[8] p_g) => (float[N,T,8] y)", "y = RMSNormalization(x, p_g)"),
    "Attention": (23, 13, "(float[N,2,T,8] x) => (float[N,2,T,8] y)", "y = Attention<is_causal=1>(x, x, x)"),
    "a subgraph": (
        18,
        11,
        "(float[N,6] x, bool c) => (float[N,6] y) <int64[1] k = {1}>",
        "y = If(c) <then_branch = t () => (float[N,6] p) { m = ReduceMax(x, k) p = Sub(x, m) }, else_branch = e () => (float[N,6] p) { p = Softmax<axis=0>(x) }>",
    ),
}


@pytest.mark.parametrize("kind", NODES)
def test_lowering(kind):
    opset, oldest, header, body = NODES[kind]
    model = parse(f"g {header} {{ {body} }}", opset, ir=10)
    for wanted in {oldest, max(oldest, min(opset - 1, 13))}:
        result, report = optimize(model, opset=wanted, strict=True, providers=["cpu"])
        onnx.checker.check_model(result, full_check=True)
        assert [(each.domain, each.version) for each in result.opset_import] == [("", wanted)]
        assert result.ir_version <= 7
        assert report.before.nodes == len(model.graph.node) or "If" in ops(model)
        for size in (9, 14):
            assert_close(run(model, feed(model, size)), run(result, feed(model, size)))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('k = Constant<value=int64[8]{0,0,1,1,0,0,1,1}>() y = Pad<mode="wrap">(x, k)', "its mode cannot be 'wrap'"),
        (
            'k = Constant<value=float[4]{1,1,0.5,0.5}>() y = Resize<mode="linear", antialias=1>(x, , k)',
            "no 'antialias'",
        ),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)", "no 'dilations'"),
    ],
)
def test_what_an_older_opset_cannot_say_is_named(body, cause):
    with pytest.raises(InputError, match=f"'y' to opset 13: .*{cause}"):
        apply_passes(parse(f"g {IMAGE} {{ {body} }}", 19), opset=13)


def test_what_merges_away_need_not_be_lowered():
    text = f"g {IMAGE} {{ unread = Round(x) y = Relu(x) }}"
    assert ops(apply_passes(parse(text), opset=9)) == {"Relu": 1}


def test_raising_keeps_the_names_of_subgraphs_apart():
    pair = "{0}u = Unsqueeze<axes=[0]>({1}) {0}a = Abs({0}u) {0} = Squeeze<axes=[0]>({0}a) "
    text = f"""g (float[N,4] x, bool c) => (float[N,4] y) {{ {pair.format("a", "x")} {pair.format("b", "a")}
      y = If(c) <then_branch = t () => (float[N,4] p) {{ {pair.format("i", "b")} {pair.format("j", "i")} {pair.format("p", "j")} }},
                 else_branch = e () => (float[N,4] q) {{ q = Neg(b) }}> }}"""
    result = optimize(parse(text, 11), opset=13, strict=True).model
    onnx.checker.check_model(result, full_check=True)
    assert b"spacer" not in result.SerializeToString()


def test_raising_keeps_the_default_of_a_functions_attribute():
    text = """g (float[N,4] x) => (float[N,4] y) { y = local.F(x) }
    <domain: "local", opset_import: ["" : 17]> F <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    result = apply_passes(parse(text, ir=9), opset=19)
    assert run(result, {"x": np.full((1, 4), -2, np.float32)})[0].tolist() == [[-1] * 4]


@pytest.mark.parametrize("node", ["Mul<broadcast=1, axis=1>", "PRelu"])
@pytest.mark.parametrize("where", ["<float[3] k = {1,2,3}> {", "{ k = Constant<value=float[3]{1,2,3}>()"])
def test_opset_6_broadcasts_from_an_axis(node, where):
    result = apply_passes(
        parse(f"g (float[N,3,3,3] x) => (float[N,3,3,3] y) {where} y = {node}(x, k) }}", 6, 4), opset=13
    )
    assert run(result, {"x": -np.ones((1, 3, 3, 3), np.float32)})[0][0, :, 0, 0].tolist() == [-1, -2, -3]


@pytest.mark.parametrize("dtype", ["float16", "double"])
@pytest.mark.parametrize("bounds", ["<min=-0.5, max=0.25>", "<max=0.25>", "<min=-0.5, max=3e38>"])
def test_raised_bounds_have_the_type_of_the_data(dtype, bounds):
    body = f"p = Pad<pads=[0,1,0,1], value=-0.125>(x) y = Clip{bounds}(p)"
    result = apply_passes(parse(f"g ({dtype}[N,4] x) => ({dtype}[N,6] y) {{ {body} }}", 9), opset=13)
    onnx.checker.check_model(result, full_check=True)
    x = feed(result, 9)["x"]
    low, high = (-0.5 if "min" in bounds else None), (0.25 if "0.25" in bounds else None)
    assert_close([np.pad(x, [(0, 0), (1, 1)], constant_values=-0.125).clip(low, high)], run(result, {"x": x}))


def test_constants_that_broadcast_by_the_old_rules_are_raised():
    body = "a = Constant<value=float[2]{1,2}>() b = Constant<value=float{2}>() c = Mul<broadcast=1>(a, b)"
    model = parse(f"g (float[N,2] x) => (float[N,2] y) {{ {body} y = Add<broadcast=1>(x, c) }}", 6, ir=3)
    assert_close([np.float32([[3, 5]])], run(optimize(model, opset=13).model, {"x": np.ones((1, 2), "f")}))


def test_a_loop_without_a_condition_is_lowered():
    body = "b (int64 i, bool c, float[2] a) => (bool d, float[2] r) { d = Identity(c) r = Neg(a) }"
    model = parse(f'g (float[2] x, int64 n) => (float[2] y) {{ y = Loop(n, "", x) <body = {body}> }}', 13)
    assert_close(run(model, feed(model, 9)), run(apply_passes(model, opset=11), feed(model, 9)))
