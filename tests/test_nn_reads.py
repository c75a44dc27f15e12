"""`convert` leaves a Conv whose weights the model reads, and no other, whether or not the model can be traced."""

from functools import partial

import pytest
import torch
from helpers import warnings
from test_nn import trained
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dbb_onnx.nn import DiverseBranchBlock, convert
from dbb_onnx.nn.layers import AbsorbedNorm

X = torch.randn(3, 4, 6, 6)


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, eps=0.1)

    def forward(self, x):
        return self.bn(self.conv(x))

    @property
    def kernel(self):
        return self.conv.weight

    @torch.no_grad()
    def size(self):
        return self.conv.weight.norm()


class Decoder(nn.Module):
    def forward(self, x, layer):
        return functional.conv_transpose2d(x, layer.weight, padding=1)


class Model(nn.Module):
    def __init__(self, extra, can_trace=False):
        super().__init__()
        self.extra, self.can_trace = extra, can_trace
        self.unit, self.decoder = Unit(), Decoder()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1))

    def forward(self, x):
        y = self.layers(self.unit(x))
        if self.can_trace or x.abs().sum() > 0:
            y = y + self.extra(self, x)
        return y


def size_of(layer):
    return layer.weight.norm()


def by_a_loop(model, x):
    kernels = []
    for _, layer in enumerate(model.layers):
        kernels.append(layer.weight)
    return torch.stack(kernels).sum()


def by_a_closure(model, x):
    def inner():
        return layer.bias.sum()

    layer = model.layers[1]
    return checkpoint(inner, use_reentrant=False)


def by_recursion(module, x):
    own = module.weight.sum() if isinstance(module, nn.Conv2d) else 0
    return own + sum(by_recursion(child, x) for child in module.children())


def by_a_write(model, x):
    model.layers[0].bias.data[2:] = 1
    return 0


def only_describes(model, x):
    weight = model.unit.conv.weight
    return x.to(next(model.parameters()).device, weight.dtype) * weight.shape[0] + (model.layers[0].bias is None)


ALL = {"unit.conv", "layers.0", "layers.1"}
READS = {
    "directly": (lambda m, x: functional.conv2d(x, m.unit.conv.weight, padding=1), {"unit.conv"}),
    "through data": (lambda m, x: m.unit.conv.weight.data.sum(), {"unit.conv"}),
    "a bias": (lambda m, x: m.layers[-1].bias[0], {"layers.1"}),
    "a missing bias": (lambda m, x: m.unit.conv.bias is None, {"unit.conv"}),
    "a property": (lambda m, x: m.unit.kernel.sum(), {"unit.conv"}),
    "a child's method": (lambda m, x: m.unit.size(), {"unit.conv"}),
    "a function": (lambda m, x: size_of(layer=m.layers[0]), {"layers.0"}),
    "a partial": (lambda m, x: partial(size_of, m.layers[0])(), {"layers.0"}),
    "map": (lambda m, x: sum(map(size_of, m.layers)), {"layers.0", "layers.1"}),
    "another module": (lambda m, x: m.decoder(x, m.layers[0]), {"layers.0"}),
    "getattr": (lambda m, x: getattr(m.unit, "co" + "nv").weight.sum(), {"unit.conv"}),
    "parameters": (lambda m, x: sum(each.sum() for each in m.layers.parameters()), {"layers.0", "layers.1"}),
    "a state dict": (lambda m, x: m.unit.state_dict()["conv.weight"].sum(), {"unit.conv"}),
    "a path": (lambda m, x: m.get_parameter("layers.0.weight").sum(), {"layers.0"}),
    "a loop": (by_a_loop, {"layers.0", "layers.1"}),
    "a closure": (by_a_closure, {"layers.1"}),
    "recursion": (by_recursion, ALL),
    "a write": (by_a_write, {"layers.0"}),
    "a norm's": (lambda m, x: m.unit.bn.running_var.sum(), set()),
    "descriptions": (only_describes, set()),
}


def left(model):
    return {name for name in ALL if type(model.get_submodule(name)) is nn.Conv2d}


@pytest.mark.parametrize("can_trace", [False, True])
@pytest.mark.parametrize("way", READS)
def test_what_is_read_is_left(way, can_trace, caplog):
    extra, expected = READS[way]
    model = Model(extra, can_trace)
    converted = convert(model)
    assert left(converted) == expected
    assert len(warnings(caplog)) == len(expected)
    for mode in (True, False):
        assert torch.equal(converted.train(mode)(X), model.train(mode)(X))


def test_a_read_in_a_base_class_or_a_hook_is_found():
    class Derived(Model):
        def forward(self, x):
            return super().forward(x)

    model = Derived(READS["a bias"][0])
    model.unit.register_forward_hook(lambda unit, arguments, result: result * unit.size())
    assert left(convert(model)) == {"layers.1", "unit.conv"}


def test_a_tied_weight_stays_tied():
    model = Model(only_describes)
    model.layers[1].weight = model.layers[0].weight
    converted = convert(model, keep_weights=False)
    assert left(converted) == {"layers.0", "layers.1"}
    assert converted.layers[1].weight is converted.layers[0].weight


def test_without_a_source_every_conv_that_is_named_is_left():
    scope = {}
    exec("def forward(self, x): return self.unit.conv.weight if x.sum() > 0 else x", scope)
    assert left(convert(type("Typed", (Model,), scope)(None))) == {"unit.conv"}


@pytest.mark.parametrize("keep_weights", [False, True])
def test_a_checkpoint_with_a_block_where_a_conv_is_now_left_loads(keep_weights):
    extra = READS["a child's method"][0]
    source = trained(convert(Model(only_describes, True), keep_weights), X)
    source.extra, target = extra, convert(Model(extra, True), keep_weights)
    target.load_state_dict(source.state_dict())
    assert (type(target.unit.conv), type(target.unit.bn)) == (DiverseBranchBlock, AbsorbedNorm)
    assert torch.equal(target.eval()(X), source(X))
