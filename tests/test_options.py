"""The options that change a model's interface, opset or types."""

import numpy as np
import onnx
import pytest
from helpers import BLOCK, assert_close, command, feed, ops, parse, run, weights
from onnx import helper

from dbb_onnx import InputError, VerificationError, inspect, optimize
from dbb_onnx.convert import plan
from dbb_onnx.convert.opsets import raising

CHAIN = """
g (float[N,4,H,W] x, float[4,4,3,3] w_a, float[4,4,3,3] w_b) => (float[N,?] y) {
  a = Conv<pads=[1,1,1,1]>(x, w_a)
  r = Relu(a)
  b = Conv<pads=[1,1,1,1]>(r, w_b)
  t = Tanh(b)
  y = Flatten(t)
}"""
OLD = """<ir_version: 3, opset_import: ["" : 6]>
g (float[1,4,5,5] x, float[4,4,1,1] w_a, float[4,4,1,1] w_b) => (float[1,4,5,5] y) {
  a = Conv(x, w_a)
  b = Conv(x, w_b)
  s = Add(a, b)
  y = Relu(s)
}"""


def shapes(values):
    return {v.name: [dim.dim_value or dim.dim_param for dim in v.type.tensor_type.shape.dim] for v in values}


def checked(model, **options):
    before = model.SerializeToString()
    result, report = optimize(model, strict=True, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    assert report.before.nodes == len(model.graph.node) or model.functions or "If" in ops(model)
    return result, report


def assert_agree(model, result, rtol=1e-4):
    values = feed(result, 9)
    for expected, found in zip(run(model, values), run(result, values), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max())


def with_overridable_weights(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


@pytest.mark.parametrize("spelling", ["x=2,4,6,5", "x:2x4x6x5", "[2, 4, 6, 5]", "N=2 H=6 W=5"])
def test_fix_shape_declares_outputs(spelling, tmp_path):
    onnx.save(parse(CHAIN), tmp_path / "in.onnx")
    options = [word for each in (spelling.split() if "N" in spelling else [spelling]) for word in ("--fix-shape", each)]
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--strict", *options).exit_code == 0
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert shapes([*graph.input, *graph.output]) == {"x": [2, 4, 6, 5], "y": [2, 120]}


def test_one_named_size_leaves_the_others_symbolic():
    result, _ = checked(parse(BLOCK), fix_shapes={"N": 1})
    assert shapes([*result.graph.input, *result.graph.output]) == {"x": [1, 4, "H", "W"], "y": [1, 6, "H", "W"]}


def test_cut_is_the_middle_of_the_original():
    model = parse(CHAIN)
    helper.set_model_props(model, {"names": "cat"})
    result, report = checked(model, from_tensors="r", to_tensors=["b"])
    assert shapes([*result.graph.input, *result.graph.output]) == {"r": ["N", 4, "H", "W"], "b": ["N", 4, "H", "W"]}
    assert (list(weights(result)), result.metadata_props) == (["w_b"], model.metadata_props)
    assert not report.verification.comparisons[0].notes
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, "rb"))
    _, r, b = run(model, feed(model, 9))
    assert_close([b], run(result, {"r": r}))


@pytest.mark.parametrize("fixed", [{"x": (1, 4, 6, 6)}, {"r": (1, 4, 6, 6)}, {"": (1, 4, 6, 6)}])
def test_cut_with_fixed_sizes(fixed):
    result, _ = checked(parse(CHAIN), from_tensors=["r"], fix_shapes=fixed)
    assert shapes([*result.graph.input, *result.graph.output]) == {"r": [1, 4, 6, 6], "y": [1, 144]}


def test_cut_at_one_of_two_outputs():
    text = "g (float[4] x) => (float[2] y) { a, b = Split(x) y = Mul(a, b) }"
    result, _ = checked(parse(text), from_tensors=["a"])
    assert run(result, {"a": np.float32([1, 2]), "x": np.float32([0, 0, 3, 4])})[0].tolist() == [3, 8]


def test_cut_drops_an_operator_that_does_not_run():
    model = parse("g (float[4] x) => (float[4] y) { r = Relu(x) y = local.Unknown(r) }")
    result, report = checked(model, to_tensors=["r"])
    assert list(ops(result)) == ["Relu"]
    assert "from cut to cut" in report.verification.comparisons[0].notes[0]


def test_a_wrong_cut_is_caught(monkeypatch):
    def wrong(*arguments, right=plan.cut):
        model = right(*arguments)
        model.graph.node[1].op_type = "Abs"
        return model

    monkeypatch.setattr(plan, "cut", wrong)
    with pytest.raises(VerificationError):
        optimize(parse(CHAIN), from_tensors=["r"])


def test_freeze_weights():
    model = with_overridable_weights(parse(BLOCK))
    result, _ = checked(model, freeze_weights=True)
    assert (ops(result), [value.name for value in result.graph.input]) == ({"Conv": 1}, ["x"])
    assert inspect(model, freeze_weights=True).blocks == 1
    assert_agree(model, result)


@pytest.mark.parametrize(
    "text",
    [
        BLOCK,
        "g (float[1,4,5,5] x, float[4,4,1,1] w_a, float[4,4,1,1] w_b) => (float[1,4,5,5] y) { a = Conv(x, w_a) y = Conv(a, w_b) }",
        "g (float[2,4] x, float[4,4] w_a, float[4,4] w_b) => (float[2,4] y) { a = Gemm(x, w_a) y = Gemm(a, w_b) }",
        "g (float[2,4] x, float[4,4] w_a, float[4,4] w_b) => (float[2,4] y) { a = MatMul(x, w_a) y = MatMul(a, w_b) }",
    ],
)
def test_the_summary_names_freeze_weights(text, tmp_path):
    onnx.save(with_overridable_weights(parse(text)), tmp_path / "in.onnx")
    assert "--freeze-weights" in command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx").output


def test_opset_admits_old_files():
    with pytest.raises(InputError, match="--opset"):
        optimize(parse(OLD))
    result, report = optimize(parse(OLD), opset=13)
    assert report.verification.gaps == [
        "the comparison on cpu left out the change of opset, as the original does not run"
    ]
    assert (ops(result), result.opset_import[0].version) == ({"Conv": 1, "Relu": 1}, 13)
    assert [value.name for value in result.graph.input] == ["x"]


def test_opset_keeps_metadata_and_what_functions_and_subgraphs_compute():
    text = """
    g (float[2,3] x, bool c) => (float[?] y) {
      f = local.F(x)
      y = If(c) <then_branch = t () => (float[?] a) { a = ReduceMax<axes=[0], keepdims=0>(f) },
                 else_branch = e () => (float[?] b) { b = ReduceMin<axes=[1], keepdims=0>(f) }>
    }
    <domain: "local", opset_import: ["" : 17]>
    F (p) => (q) { m = ReduceMean<axes=[1]>(p) q = Sub(p, m) }"""
    model = parse(text)
    helper.set_model_props(model, {"names": "cat"})
    model.graph.node[1].metadata_props.add(key="scope", value="head")
    result, _ = checked(model, opset=18)
    assert result.metadata_props == model.metadata_props
    assert result.graph.node[-1].metadata_props == model.graph.node[1].metadata_props
    assert_agree(model, result)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "old"), [("Upsample", 9), ("Resize", 10)])
def test_opset_keeps_where_a_resize_samples(op, old, mode):
    text = (
        f'g (float[1,2,4,4] x) => (float[1,2,10,12] y) <float[4] s = {{1,1,2.5,3}}> {{ y = {op}<mode="{mode}">(x, s) }}'
    )
    # On CUDA, onnxruntime's Upsample is itself wrong at a fractional scale.
    assert_agree(parse(text, old), checked(parse(text, old), opset=13, providers=["cpu"])[0])


def test_a_fault_of_the_converter_is_caught(monkeypatch):
    monkeypatch.setattr(raising, "_restore_notes", lambda model, _: setattr(model.graph.node[1], "op_type", "Abs"))
    with pytest.raises(VerificationError):
        optimize(parse(CHAIN, 10), opset=13)


@pytest.mark.parametrize("ir", [3, 8])
def test_a_fixed_value_decides_an_if(ir, tmp_path):
    text = """g (float[N,4] x, int64 sr, bool[1] loud) => (float[N,4] y) {
      fast = Constant<value=int64{16000}>()
      is_fast = Equal(sr, fast)
      c = And(is_fast, loud)
      y = If(c) <then_branch = t () => (float[N,4] p) { p = Tanh(x) }, else_branch = e () => (float[N,4] q) { q = Neg(x) }>
    }"""
    onnx.save(parse(text, ir=ir), tmp_path / "in.onnx")
    options = ["--fix-value", "sr=16000", "--fix-value", "loud=true", "--strict"]
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", *options).exit_code == 0
    result = onnx.load(tmp_path / "out.onnx")
    assert (ops(result), [value.name for value in result.graph.input]) == ({"Tanh": 1}, ["x"])
    with pytest.raises(InputError, match="cannot hold"):
        optimize(parse(text), fix_values={"sr": 0.5})


def test_rename_swaps_names_and_moves_an_inner_tensor_aside():
    model = parse(CHAIN)
    for names in ({"x": "y", "y": "x"}, {"x": "r", "y": "t"}):
        result, _ = checked(model, rename=names, inputs=feed(model, 9))
        assert [result.graph.input[0].name, result.graph.output[0].name] == [names["x"], names["y"]]
        assert_close(run(model, feed(model, 9)), run(result, {names["x"]: feed(model, 9)["x"]}))


@pytest.mark.parametrize("options", ["--fix-shape N=1 --fix-shape N=2", "--fix-value x", "--rename x=a --rename x=b"])
def test_options_that_contradict_themselves_or_lack_a_value(options, tmp_path):
    onnx.save(parse(CHAIN), tmp_path / "in.onnx")
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", *options.split()).exit_code == 2
    assert not (tmp_path / "out.onnx").exists()


def test_cut_behind_an_operator_of_onnxruntime():
    text = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
    g (float[N,8] x, float[8] w_b, float[8,3] w_a) => (float[N,3] y) {
      a = com.microsoft.BiasGelu(x, w_b)
      m = MatMul(a, w_a)
      y = Relu(m)
    }"""
    result, _ = checked(parse(text), from_tensors=["a"], to_tensors=["m"])
    assert shapes([*result.graph.input, *result.graph.output]) == {"a": ["N", 8], "m": ["N", 3]}


def test_strip():
    model = parse(CHAIN, ir=10)
    helper.set_model_props(model, {"names": "cat"})
    for part in (model.graph, model.graph.node[1], model.graph.input[0], model.graph.initializer[0]):
        part.doc_string = "/home/me"
        part.metadata_props.add(key="stack_trace", value="/home/me")
    result, _ = checked(model, strip=True)
    assert b"/home/me" not in result.SerializeToString()
    assert result.metadata_props == model.metadata_props


def test_everything_together_with_external_data_and_tuning(tmp_path):
    model = with_overridable_weights(parse(CHAIN.replace("4,", "16,").replace("Tanh", "Abs"), 11))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, location="in.data", size_threshold=0)
    options = "--fix-shape 1,16,8,8 --from r --to t --freeze-weights --opset 18 --dtype float16 --strip --strict"
    tuning = "--tune --tune-seconds 1 --threads 1"
    done = command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", *options.split(), *tuning.split())
    assert done.exit_code == 0, done.output
    result = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert shapes([*result.graph.input, *result.graph.output]) == {"r": [1, 16, 8, 8], "t": [1, 16, 8, 8]}
    assert (tmp_path / "out.onnx.data").stat().st_size == 16 * 16 * 9 * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix_shapes": {"z": (1,)}}, "named sizes are H, N, W"),
        ({"fix_shapes": {"x": (1, 3, 8, 8)}}, "Conv 'a': it needs a size of 4, where there would be 3"),
        ({"fix_shapes": {"x": (1, 4, 8)}}, "has 4 axes"),
        ({"fix_shapes": {"x": (1, 4, 8, 8), "N": 2}}, "two values, 1 and 2"),
        ({"fix_values": {"z": 1}}, "no input named 'z'"),
        ({"fix_values": {"x": [1, 2, 3]}}, "3 values do not fit"),
        ({"fix_values": {"x": "one"}}, "Only numbers"),
        ({"rename": {"r": "s"}}, "no input or output named 'r'"),
        ({"rename": {"x": "y"}}, "Two inputs or outputs"),
        ({"rename": {"x": ""}}, "cannot be the name"),
        ({"float16_io": True}, "for --dtype float16"),
        ({"dtype": "fp16", "keep_float32": ["Tan"]}, "did you mean 'Tanh'"),
        ({"fix_shapes": {"N": (1, 2)}}, "one number"),
        ({"fix_shapes": {"N": -2}}, "from 0 up"),
        ({"fix_shapes": {"N": 1}, "input_shapes": {"x": (2, 4, 8, 8)}}, "does not fit"),
        ({"to_tensors": ["rr"]}, "did you mean 'r'"),
        ({"from_tensors": ["b"], "to_tensors": ["r"]}, "No output depends on 'b'"),
        ({"from_tensors": ["y"]}, "both an input and an output"),
        ({"opset": 6}, "choose one from 7"),
        ({"opset": 1000}, "choose one from 7"),
        ({"dtype": "int8"}, "float16"),
    ],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        optimize(parse(CHAIN), tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("y = Round(x)", {"opset": 10}, "Round 'y' to opset 10: it has no Round"),
        ("r = Relu(x) y = local.Unknown(r)", {"dtype": "float16"}, "has to run"),
        ("k = Constant<value=float[3]{1,2,3}>() y = Add(x, k)", {"fix_shapes": {"N": 4}}, "does not run at"),
    ],
)
def test_models_that_cannot_be_converted(body, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        optimize(parse(f"g (float[N] x) => (float[N] y) {{ {body} }}"), tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())
