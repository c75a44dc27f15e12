"""Blocks that their authors merge by hand, as both exporters write them, and what is said of those that stay."""

import onnx
import pytest
import torch
from helpers import assert_close, ops, optimized, parse, run
from spelled_blocks import BLOCKS

from dbb_onnx import optimize

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.usefixtures("one_export_registry")
@pytest.mark.parametrize("is_symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "torch.export"])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_spelling_becomes_one_layer(name, dynamo, is_symbolic, tmp_path):
    block, shape = BLOCKS[name]()
    x = torch.randint(0, 50, shape) if name == "lora embedding" else torch.randn(shape)
    axes = () if not is_symbolic else (0,) if name == "repmlp" else (0, 2, 3) if len(shape) == 4 else (0, 1)
    if dynamo:
        options = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {axis: f"size{axis}" for axis in axes}}, "opset_version": 17}
    torch.onnx.export(block.eval(), (x,), tmp_path / "block.onnx", input_names=["x"], dynamo=dynamo, **options)

    result = optimize(onnx.load(tmp_path / "block.onnx"), strict=True).model
    assert sum(ops(result)[op] for op in ("Conv", "MatMul", "Gemm")) == (name != "lora embedding")
    assert_close([block(x).detach().numpy()], run(result, {"x": x.numpy()}))


def test_a_branch_padded_with_zeros_stays_apart_from_a_reflected_one():
    model = parse("""g (float[N,8,H,W] x, float[8,8,3,3] w_a, float[8,8,3,3] w_b) => (float[N,8,H,W] y)
        <int64[8] sides = {0,0,1,1,0,0,1,1}> {
        wide = Pad<mode="reflect">(x, sides)
        a = Conv(wide, w_a)
        b = Conv<pads=[1,1,1,1]>(x, w_b)
        y = Add(a, b) }""")
    assert ops(optimized(model))["Conv"] == 2
    assert optimize(model, verify=False).report.near_misses


@pytest.mark.parametrize(
    ("op", "step"),
    [
        ("Transpose", "Transpose<perm=[0,1,3,2]>(a)"),
        ("Slice", "Slice(a, back, far, last, back)"),
        ("Gather", "Gather<axis=3>(a, order)"),
    ],
)
def test_the_node_that_keeps_branches_apart_is_named(op, step):
    model = parse(f"""g (float[1,8,4,4] x, float[8,8,3,3] w_a, float[8,8,3,3] w_b) => (float[1,8,4,4] y)
        <int64[1] back = {{-1}}, int64[1] far = {{-9}}, int64[1] last = {{3}}, int64[4] order = {{1,0,3,2}}> {{
        a = Conv<pads=[1,1,1,1]>(x, w_a)
        moved = {step}
        b = Conv<pads=[1,1,1,1]>(x, w_b)
        y = Add(moved, b) }}""")
    (miss,) = optimize(model, verify=False).report.near_misses
    assert op == miss.op or op in miss.reason
