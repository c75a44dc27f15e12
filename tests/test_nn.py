"""The block, `convert` and `export`."""

import os
from collections import Counter
from functools import cache

import onnx
import pytest
import timm
import torch
import torchvision
from helpers import assert_close, ops, run
from torch import nn
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dbb_onnx import optimize
from dbb_onnx.nn import DiverseBranchBlock, convert, export

pytestmark = pytest.mark.filterwarnings("ignore")
cached_registry = cache(ONNXRegistry.from_torchlib)


@pytest.fixture(autouse=True)
def quick_exports(monkeypatch):
    """The exporter spends a third of a small export on rebuilding its table of operators."""
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cached_registry))


class SideBySide(nn.ModuleList):
    """So that several blocks share the fixed cost of one export."""

    def forward(self, x):
        return [block(x) for block in self]


def narrow(create, **options):
    """The network with an eighth of its channels and features. Counts that 8 does not divide stay."""

    def eighth(count):
        return count if count % 8 else count // 8

    with torch.device("meta"):
        net = create(**options)
    for layer in net.modules():
        for name in vars(layer).keys() & {"in_channels", "out_channels", "groups", "num_features"}:
            setattr(layer, name, eighth(getattr(layer, name)))
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            small = torch.empty([*map(eighth, tensor.shape)], dtype=tensor.dtype)
            setattr(layer, name, nn.Parameter(small) if isinstance(tensor, nn.Parameter) else small)
        if hasattr(layer, "weight"):
            layer.reset_parameters()
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # or the signal dies out in a deep network
    return net


def trained(module, x):
    """After a few steps, so that no weight or statistic is trivial."""
    optimizer = torch.optim.SGD(module.parameters(), 0.3)
    for _ in range(3):
        optimizer.zero_grad()
        y = module(x + torch.randn_like(x))
        (y - torch.randn_like(y) - 1).square().mean().backward()
        optimizer.step()
    return module.eval()


CONVS = [
    {"padding": 1},
    {"padding": 1, "stride": 2, "out_channels": 16},
    {"padding": 1, "groups": 2},
    {"padding": 1, "groups": 8},
    {"padding": 1, "groups": 4, "out_channels": 4},
    {"padding": 0},
    {"padding": 2, "kernel_size": 5},
    {"padding": (2, 0), "kernel_size": (3, 5), "stride": (1, 2)},
    {"padding": 2, "dilation": 2},
    {"padding": "same", "kernel_size": 4},
    {"padding": 1, "padding_mode": "reflect"},
]
OPTIONS = [
    {"border": "pad"},
    {"norm_after_sum": True},
    {"branches": "acnet"},
    {"branches": "repvgg"},
    {"branches": ["kxk", "kxk", "kxk"]},
    {"branches": ["1x1", "1x1-kxk"]},
    {"hidden_channels": 4},
]


def assert_merges(blocks, convs, path, dynamo):
    x = torch.randn(2, 8, 11, 12)
    net = SideBySide(trained(block, x) for block in blocks)
    export(net, x[:1], path, dynamic=True, dynamo=dynamo)
    assert ops(onnx.load(path)).total() < 60 * len(blocks)
    merged = optimize(path, strict=True).model
    assert ops(merged) == Counter(Conv=len(convs), Pad=sum(conv.padding_mode != "zeros" for conv in convs))
    for shape in ((3, 8, 9, 16), (1, 8, 30, 7)):
        x = torch.randn(shape)
        assert [y.shape for y in net(x)] == [conv(x).shape for conv in convs]
        assert_close([y.detach().numpy() for y in net(x)], run(merged, {"x": x.numpy()}))


@pytest.mark.parametrize(("cases", "dynamo"), [*(([each], False) for each in CONVS), (CONVS, True)])
def test_a_block_stands_in_for_a_conv_and_merges_into_one(cases, dynamo, tmp_path):
    cases = [{"in_channels": 8, "out_channels": 8, "kernel_size": 3} | each for each in cases]
    blocks, convs = ([kind(**each) for each in cases] for kind in (DiverseBranchBlock, nn.Conv2d))
    assert_merges(blocks, convs, tmp_path / "block.onnx", dynamo)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_variant_merges(options, padding, tmp_path):
    block = DiverseBranchBlock(8, 8, 3, padding=padding, **options)
    assert_merges([block], [nn.Conv2d(8, 8, 3, padding=padding)], tmp_path / "block.onnx", dynamo=False)


def test_the_inner_1x1_starts_as_the_identity():
    x = torch.randn(1, 8, 3, 3)
    torch.testing.assert_close(DiverseBranchBlock(8, 8, 3, groups=2, branches=["1x1-kxk"]).branches[0][0](x), x)


@pytest.mark.parametrize(
    "options", [{"branches": "dbbb"}, {"branches": []}, {"branches": ["identity"]}, {"border": "zero"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"branch|border"):
        DiverseBranchBlock(4, 8, 3, **options)


def test_autocast_and_channels_last():
    block = DiverseBranchBlock(3, 16, 3, 2, 1).to(memory_format=torch.channels_last)
    x = torch.randn(128, 3, 28, 28).to(memory_format=torch.channels_last)
    for _ in range(5):  # a strided 1x1 of this shape crashed the process
        block(x).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x)
    assert y.dtype == torch.bfloat16
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y.float(), block(x), atol=0.15, rtol=0.05)


def test_it_compiles_into_one_graph():
    block, x = DiverseBranchBlock(4, 4, 3, padding=1), torch.randn(2, 4, 6, 6)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    compiled(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in block.parameters())
    torch.testing.assert_close(compiled.eval()(x), block(x))


class Tricky(nn.Module):
    def __init__(self):
        super().__init__()
        self.late_norm = nn.BatchNorm2d(4)
        self.a, self.after_relu = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.b = nn.Conv2d(4, 4, 5, padding=2)
        self.c, self.beside_a_skip = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.twice, self.once = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.untraceable = Untraceable()
        self.too_large, self.too_small = nn.Conv2d(4, 4, 7, padding=3), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.late_norm(self.b(self.after_relu(self.a(x).relu())))
        x = self.c(x)
        x = self.twice(self.once(self.twice(self.beside_a_skip(x) + x)))
        return self.too_small(self.too_large(self.untraceable(x)))


class Untraceable(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))

    def forward(self, x):
        return super().forward(x) if x.shape[2] > 2 else x


def test_a_norm_goes_only_where_it_is_the_convs_own():
    converted = convert(Tricky())
    assert [name for name, child in converted.named_children() if isinstance(child, nn.Identity)] == ["late_norm"]
    assert sum(isinstance(module, DiverseBranchBlock) for module in convert(converted).modules()) == 5


@pytest.mark.parametrize(
    "create",
    [
        Tricky,
        lambda: narrow(torchvision.models.resnet18),
        lambda: timm.create_model("test_efficientnet"),
        lambda: nn.Conv2d(3, 4, 3),
    ],
    ids=["tricky", "resnet18", "timm", "bare"],
)
def test_keeping_weights_keeps_the_function_and_every_branch_learns(create):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 64, 64)
    model = create()
    model(x)
    converted = convert(model.eval(), keep_weights=True)
    assert not any(isinstance(module, DiverseBranchBlock) for module in model.modules())
    assert not any(module.training for module in converted.modules())
    assert torch.equal(converted(x), model(x))
    assert torch.equal(converted.train()(x), model.train()(x))

    blocks = [module for module in converted.modules() if isinstance(module, DiverseBranchBlock)]
    weights = [layer.weight for block in blocks for layer in block.modules() if isinstance(layer, nn.Conv2d)]
    before = [weight.clone() for weight in weights]
    trained(converted, x)
    assert blocks
    assert not any(map(torch.equal, weights, before))


def test_export_writes_eval_mode_and_restores_each_modules_own(tmp_path):
    x = torch.randn(2, 3, 8, 8)
    net = trained(nn.Sequential(DiverseBranchBlock(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout()), x)
    expected = net(x).detach().numpy()
    net.train()[1].eval()
    export(net, x, tmp_path / "net.onnx")
    assert [module.training for module in (net, *net)] == [True, True, False, True]
    assert_close([expected], run(tmp_path / "net.onnx", {"x": x.numpy()}))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_ring_is_the_papers_in_training_too(groups):
    ring = DiverseBranchBlock(4, 6, 3, padding=1, groups=groups, branches=["1x1-kxk"]).branches[0][1]
    norm, conv = ring
    nn.init.normal_(norm.bias)
    norm.momentum = 0.0
    x = torch.randn(2, 4, 5, 5) + 1
    padded = (norm.bias - norm.weight * norm.running_mean / (norm.running_var + norm.eps).sqrt()).detach()
    padded = padded.view(1, 4, 1, 1).repeat(2, 1, 7, 7)
    padded[:, :, 1:-1, 1:-1] = norm(x)
    results = ring(x), nn.functional.conv2d(padded, conv.weight, groups=groups)
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(y.square().mean(), list(ring.parameters())) for y in results]
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(not os.environ.get("PRETRAINED"), reason="downloads a model; set PRETRAINED=1")
def test_a_pretrained_network_converts_and_merges_back(tmp_path):
    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    converted = convert(model, keep_weights=True)
    assert torch.equal(converted(x), model(x))
    export(converted, x, tmp_path / "net.onnx")
    merged, report = optimize(tmp_path / "net.onnx", strict=True)
    assert (report.before.convs, report.after.convs) == (84, 20)
    assert_close([model(x).detach().numpy()], run(merged, {"x": x.numpy()}))


class Wayward(nn.Module):
    """Uses its Conv's raw result, in ways that one trace of one module does not show."""

    def __init__(self, way):
        super().__init__()
        self.way, self.layers = way, nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=1.0))
        if way == "hook":
            self.layers[0].register_forward_hook(lambda module, arguments, result: 2 * result)
        if way == "in training":
            self.conv, self.norm = self.layers
            del self.layers

    def forward(self, x):
        if self.way == "in training":
            raw = self.conv(x.to(self.conv.weight.dtype))
            return self.norm(raw) + raw if self.training else self.norm(raw)
        if self.way == "untraceable" and x.shape[2] > 1:
            raw = self.layers[0](x)
            return self.layers[1](raw) + raw
        return self.layers(x)


@pytest.mark.parametrize("way", ["hook", "in training", "untraceable"])
def test_keeping_weights_keeps_the_function_of_wayward_models(way):
    model, x = Wayward(way).eval(), torch.randn(2, 3, 6, 6)
    converted = convert(model, keep_weights=True)
    for mode in (False, True):
        assert torch.equal(converted.train(mode)(x), model.train(mode)(x))
