"""The block as someone who fine-tunes and deploys meets it: merging, checkpoints, freezing and other tools."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from helpers import assert_close, ops, run, warnings
from test_nn import OPTIONS, SideBySide, quick_exports, trained  # noqa: F401
from torch import nn
from torch.nn.utils import prune

from dbb_onnx import optimize
from dbb_onnx.nn import PRESETS, DiverseBranchBlock, convert, export, merge

pytestmark = pytest.mark.filterwarnings("ignore")
GEOMETRIES = [
    {"padding": 1},
    {"padding": 1, "stride": 2, "groups": 2},
    {"padding": 2, "dilation": 2, "groups": 4},
    {"padding": 1, "padding_mode": "reflect"},
    {"padding": 1, "padding_mode": "circular", "stride": 2},
    {"padding": "same", "padding_mode": "replicate", "dilation": 2},
]
X = torch.randn(3, 4, 9, 9)


def blocks(model):
    return [module for module in model.modules() if isinstance(module, DiverseBranchBlock)]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_block_its_merged_module_and_its_optimized_export_agree(axes, preset, tmp_path):
    x = torch.randn(2, 4, *(7, 8, 9)[:axes])
    net = SideBySide(trained(DiverseBranchBlock(4, 4, (3,) * axes, branches=preset, **each), x) for each in GEOMETRIES)
    dynamo = preset == "dbb" and axes != 2  # test_nn.py gives torch.export the blocks of two axes
    export(net, x, tmp_path / "net.onnx", dynamic=True, dynamo=dynamo)
    optimized, convs = optimize(tmp_path / "net.onnx", strict=True).model, merge(net)
    assert {type(conv) for conv in convs} == {(nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]}
    assert preset == "light" or ops(optimized)["Conv"] == len(net)
    x = torch.randn(3, 4, *(10, 5, 6)[:axes])
    torch.testing.assert_close(convs(x), net(x))
    torch.testing.assert_close([torch.jit.script(block)(x) for block in net], net(x))
    assert_close([y.detach().numpy() for y in net(x)], run(optimized, {"x": x.numpy()}))


def test_merge_keeps_the_type_and_leaves_the_model_alone():
    block = trained(DiverseBranchBlock(4, 6, (4, 3), (3, 2), (5, 0), dtype=torch.float64), X.double()).train()
    with torch.inference_mode():
        conv = merge(block)
    assert block.training
    torch.testing.assert_close(conv(X.double()), block.eval()(X.double()), atol=1e-12, rtol=0)


@pytest.mark.parametrize("options", [*OPTIONS, *({"branches": preset} for preset in PRESETS)], ids=str)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_merge_is_exact_and_runs_no_layer(axes, options, monkeypatch):
    uneven = {"kernel_size": (4, 2, 5)[:axes], "stride": (2, 1, 3)[:axes], "padding": (3, 0, 1)[:axes]}
    others = [uneven, uneven | {"out_channels": 8, "groups": 4, "dilation": 2}, {"kernel_size": (1, 3, 1)[:axes]}]
    x = torch.randn(2, 4, *[9] * axes, dtype=torch.float64)
    for arguments in GEOMETRIES + others:
        arguments = {"in_channels": 4, "out_channels": 4, "kernel_size": (3,) * axes} | arguments
        block = DiverseBranchBlock(**arguments, **options, dtype=x.dtype).eval()
        for tensor in filter(torch.is_floating_point, block.state_dict().values()):
            tensor.uniform_(*((0.5, 1.5) if tensor.ndim == 1 else (-0.5, 0.5)))
        with monkeypatch.context() as patch:
            patch.setattr(nn.Sequential, "forward", None)
            conv = merge(block)
        torch.testing.assert_close(conv(x), block(x), atol=1e-12, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_merge_rounds_once_whatever_autocast_says(dtype):
    block = trained(DiverseBranchBlock(4, 4, 3, padding=1), X).to(dtype)
    with torch.autocast("cpu"):
        conv = merge(block)
    torch.testing.assert_close(conv.state_dict(), merge(block.double()).to(dtype).state_dict())


@pytest.mark.parametrize(
    "edit",
    [
        lambda branch: prune.l1_unstructured(branch[0], "weight", 0.5),
        lambda branch: nn.utils.parametrizations.weight_norm(branch[0]),
        lambda branch: branch.register_forward_hook(lambda module, arguments, result: 2 * result),
        lambda branch: branch.append(torchvision.ops.FrozenBatchNorm2d(4, eps=3.0)),
    ],
)
def test_a_block_with_an_edited_layer_merges(edit):
    block = DiverseBranchBlock(4, 4, 3, 2, 1)
    edit(block.branches[0])
    torch.testing.assert_close(merge(trained(block, X))(X), block(X))


def test_timm_and_fx_take_blocks():
    net = trained(nn.Sequential(DiverseBranchBlock(4, 4, 3, padding=2, dilation=2)), X)
    plain = timm.utils.reparameterize_model(net)
    assert not blocks(plain)
    torch.testing.assert_close(plain(X), net(X))
    torch.testing.assert_close(torch.fx.symbolic_trace(net)(X), net(X))


@pytest.mark.parametrize("assign", [False, True])
def test_a_block_built_on_the_meta_device_is_whole_once_loaded(assign):
    source = trained(DiverseBranchBlock(4, 4, 3, padding=2, dilation=2), X)
    with torch.device("meta"):
        block = DiverseBranchBlock(4, 4, 3, padding=2, dilation=2)
    (block if assign else block.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(block.eval()(X), source(X))


class Reaching(nn.Module):
    """Cannot be traced, and calls its child's layers by itself."""

    def __init__(self):
        super().__init__()
        self.unit = Unit()

    def forward(self, x):
        raw = self.unit.conv(x)
        return self.unit.bn(raw) + (raw if x.shape[2] > 1 else 0)


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, eps=0.1)

    def forward(self, x):
        return self.bn(self.conv(x))


def mixed():
    layers = (
        Unit(),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 3),
        nn.BatchNorm1d(4, 0.2),
    )
    return nn.Sequential(Reaching(), *layers)


@pytest.mark.parametrize("keep_weights", [False, True])
def test_checkpoints_of_the_first_release_load(keep_weights):
    stored = torch.load(Path(__file__).with_name("checkpoints_1.pt"), weights_only=False)
    model = convert(mixed(), keep_weights)
    model.load_state_dict(stored[keep_weights]["state"])
    torch.testing.assert_close(model.eval()(stored["x"]), stored[keep_weights]["y"])
    for each in (stored["pickled"], merge(stored["pickled"])):
        torch.testing.assert_close(each(stored["x"]), stored["y"])


@pytest.mark.parametrize("keep_weights", [False, True])
def test_a_checkpoint_loads_under_the_other_setting(keep_weights):
    source, target = trained(convert(mixed(), keep_weights), X), convert(mixed(), not keep_weights)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.eval()(X), source(X))
    assert torch.equal(torch.jit.script(target[1])(X), source[1](X))


class KeepsItsNormFrozen(Unit):
    def train(self, mode=True):
        super().train(mode).bn.eval()
        return self


class SharesItsKernel(Unit):
    def forward(self, x):
        return super().forward(x) + nn.functional.conv2d(x, self.conv.weight, padding=1)


@pytest.mark.parametrize("create", [mixed, KeepsItsNormFrozen, SharesItsKernel])
def test_convert_keeps_the_function_by_default(create):
    model = trained(create(), X)
    converted = convert(model)
    for mode in (False, True):
        torch.testing.assert_close(converted.train(mode)(X), model.train(mode)(X), atol=0, rtol=0)


def test_a_norm_in_eval_mode_stays_there():
    model = trained(Unit(), X).train()
    model.bn.eval()
    converted = convert(model)
    assert torch.equal(converted(X), model(X))
    assert not any(module.training for module in converted.modules() if isinstance(module, nn.BatchNorm2d))


def test_what_was_frozen_stays_frozen():
    assert not any(each.requires_grad for each in convert(Unit().requires_grad_(False)).parameters())
    converted = convert(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), torchvision.ops.FrozenBatchNorm2d(4))).train()
    before = [buffer.clone() for buffer in converted.buffers()]
    trained(converted, X)
    assert blocks(converted)
    assert all(map(torch.equal, before, converted.buffers()))
    torch.testing.assert_close(merge(converted)(X), converted.train()(X))


@pytest.mark.parametrize(
    "hook", [lambda conv: prune.l1_unstructured(conv, "weight", 0.5), nn.utils.weight_norm, nn.utils.spectral_norm]
)
def test_hooked_convs_are_left(hook):
    model = nn.Sequential(hook(nn.Conv2d(4, 4, 3)), nn.Conv2d(4, 4, 3)).eval()
    expected, converted = model(X), convert(model)
    assert len(blocks(converted)) == 1
    torch.testing.assert_close(merge(converted)(X), expected)


def test_a_norm_without_a_bias_gains_none():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, bias=False)).double()
    assert torch.equal(convert(model)(X.double()), model(X.double()))


def test_nothing_to_convert_is_said(caplog):
    convert(nn.Linear(2, 2))
    assert "nothing to convert" in warnings(caplog)[0]


@pytest.mark.parametrize(("create", "branches"), [(Unit, "dbb"), (Unit, "light"), (KeepsItsNormFrozen, "dbb")])
@pytest.mark.parametrize("through_data", [False, True])
def test_code_that_folds_a_norm_into_a_conv_is_right(create, branches, through_data):
    model = trained(convert(create(), keep_weights=branches == "dbb", branches=branches), X)
    block, norm, expected = model.conv, model.bn, model(X)
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    weight, bias = nn.utils.fuse_conv_bn_weights(block.weight, block.bias, *statistics)
    if through_data:
        block.weight.data, block.bias.data = weight, bias
    else:
        block.weight, block.bias = weight, bias
    torch.testing.assert_close(block(X), expected)


@pytest.mark.parametrize("norm_after_sum", [False, True])
def test_a_new_weight_is_taken_or_refused(norm_after_sum):
    block = trained(DiverseBranchBlock(4, 4, 3, padding=1, norm_after_sum=norm_after_sum), X)
    weight, bias = torch.randn(4, 4, 3, 3), torch.randn(4)
    block.weight, block.bias = weight, bias
    torch.testing.assert_close(block(X), nn.functional.conv2d(X, weight, bias, padding=1), atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="merge"):
        DiverseBranchBlock(4, 4, 3, branches="light").weight = weight
