"""`convert` leaves a Conv whose weights the model may read, whether or not the model can be traced."""

from functools import partial
from operator import attrgetter

import pytest
import timm
import torch
from helpers import warnings
from test_nn import trained
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dbb_onnx.nn import convert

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
    def __init__(self, extra, can_trace=False, decoder=None):
        super().__init__()
        self.extra, self.can_trace = extra, can_trace
        self.unit, self.decoder = Unit(), decoder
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


def only_describes(self, x):
    return x.to(next(self.parameters()).device, self.unit.conv.weight.dtype) * self.layers[0].bias.shape[0]


ALL, UNIT, LAYERS = {"unit.conv", "layers.0", "layers.1"}, {"unit.conv"}, {"layers.0", "layers.1"}
READS = {
    "directly": (lambda self, x: functional.conv2d(x, self.unit.conv.weight, padding=1), UNIT),
    "through data": (lambda self, x: self.unit.conv.weight.data.sum(), UNIT),
    "a bias": (lambda self, x: self.layers[-1].bias[0], LAYERS),
    "a missing bias": (lambda self, x: self.unit.conv.bias is None, UNIT),
    "a property": (lambda self, x: self.unit.kernel.sum(), UNIT),
    "a child's method": (lambda self, x: self.unit.size(), UNIT),
    "parameters": (lambda self, x: sum(each.sum() for each in self.layers.parameters()), LAYERS),
    "a norm's": (lambda self, x: self.unit.bn.running_var.sum(), set()),
    "descriptions": (only_describes, set()),
    # These do not spell out the layer, so they leave each Conv that the code can name.
    "a choice": (lambda self, x: (self.unit.conv if self.training else self.unit.bn).weight.sum(), ALL),
    "a function": (lambda self, x: size_of(layer=self.layers[0]), LAYERS),
    "a partial": (lambda self, x: partial(size_of, self.layers[0])(), LAYERS),
    "map": (lambda self, x: sum(map(size_of, self.layers)), LAYERS),
    "another module": (lambda self, x: self.decoder(x, self.layers[0]), LAYERS),
    "getattr": (lambda self, x: getattr(self.unit, "co" + "nv").weight.sum(), ALL),
    "a state dict": (lambda self, x: self.unit.state_dict()["conv.weight"].sum(), UNIT),
    "a string": (lambda self, x: attrgetter("weight")(self.layers[0]).sum(), LAYERS),
    "a key": (lambda self, x: {"weight": 2}["weight"], set()),
    "a path": (lambda self, x: self.get_parameter("layers.0.weight").sum(), ALL),
    "a loop": (by_a_loop, LAYERS),
    "a closure": (by_a_closure, LAYERS),
    "recursion": (by_recursion, ALL),
    "a write": (by_a_write, LAYERS),
}


def left(model):
    return {name for name in ALL if type(model.get_submodule(name)) is nn.Conv2d}


@pytest.mark.parametrize("can_trace", [False, True])
@pytest.mark.parametrize("way", READS)
def test_what_is_read_is_left(way, can_trace, caplog):
    extra, expected = READS[way]
    model = Model(extra, can_trace, Decoder() if way == "another module" else None)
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
    assert left(convert(model)) == ALL


@pytest.mark.parametrize("name", ["test_byobnet", "test_convnext", "test_efficientnet", "test_resnet", "test_vit2"])
def test_nothing_is_left_in_an_ordinary_network(name, caplog):
    convert(nn.Sequential(nn.Conv2d(3, 3, 3), timm.create_model(name)))
    assert not warnings(caplog)


def test_a_norm_that_reads_only_its_own_tensors_is_absorbed():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), timm.layers.BatchNormAct2d(4))
    converted = convert(model)
    assert not converted[1].state_dict()
    assert torch.equal(converted(X), model(X))


def test_a_tied_weight_stays_tied():
    model = Model(only_describes)
    model.layers[1].weight = model.layers[0].weight
    converted = convert(model, keep_weights=False)
    assert left(converted) == {"layers.0", "layers.1"}
    assert converted.layers[1].weight is converted.layers[0].weight


def test_a_read_is_found_without_a_source():
    scope = {}
    exec("def forward(self, x): return self.unit.conv.weight if x.sum() > 0 else x", scope)
    assert left(convert(type("Typed", (Model,), scope)(None))) == {"unit.conv"}


@pytest.mark.parametrize("keep_weights", [False, True])
def test_a_checkpoint_with_a_block_where_a_conv_is_now_left_loads(keep_weights):
    extra = READS["a child's method"][0]
    source = trained(convert(Model(only_describes, True), keep_weights), X)
    source.extra, target = extra, convert(Model(extra, True), keep_weights)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.eval()(X), source(X))
