"""Real files from both PyTorch exporters, with the ring in each spelling."""

import re

import onnx
import pytest
import torch
from assigning_blocks import Block, by_assignment
from helpers import assert_close, ops, optimized, reasons, run
from test_nn import quick_exports  # noqa: F401
from torch import nn
from torch.nn.functional import pad

from dbb_onnx import optimize

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (1, 3, 20, 24)


def by_shifting(inside, fill, width):
    return pad(inside - fill, [width] * 4) + fill


def by_concat(inside, fill, width):
    sides = fill.expand(inside.shape[0], -1, inside.shape[2], width)
    wide = torch.cat([sides, inside, sides], 3)
    caps = fill.expand(wide.shape[0], -1, width, wide.shape[3])
    return torch.cat([caps, wide, caps], 2)


def by_mask(inside, fill, width):
    mask = pad(torch.ones(inside.shape[2], inside.shape[3]), [width] * 4) > 0
    return torch.where(mask, pad(inside, [width] * 4), fill)


def by_comparing_positions(inside, fill, width):
    wide = pad(inside, [width] * 4)
    rows, columns = torch.arange(wide.shape[2])[:, None], torch.arange(wide.shape[3])
    outside = (rows < width) | (rows >= wide.shape[2] - width) | (columns < width) | (columns >= wide.shape[3] - width)
    return torch.where(outside, fill, wide)


def onto_a_canvas(inside, fill, width):
    canvas = fill.repeat(inside.shape[0], 1, inside.shape[2] + 2 * width, inside.shape[3] + 2 * width)
    canvas[:, :, width:-width, width:-width] = inside
    return canvas


def network(surround, size=3, stride=2):
    """The strided Conv in front makes the block's sizes derived ones, as they are deep in a network."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), Block(4, 8, size, stride, surround), nn.ReLU())
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.3, 1.2)
    return net.eval()


def export(net, path, dynamo, axes):
    example = torch.zeros(1 + dynamo, *SHAPE[1:])  # torch.export would fix a batch of one
    if dynamo:
        options = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {axis: f"size{axis}" for axis in axes}}, "opset_version": 17}
    torch.onnx.export(net, (example,), path, input_names=["x"], dynamo=dynamo, **options)
    return onnx.load(path)


@pytest.mark.parametrize("axes", [(), (0,), (0, 2, 3)], ids=["fixed", "any batch", "any size"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "torch.export"])
@pytest.mark.parametrize(
    "surround", [by_assignment, by_shifting, by_concat, by_mask, by_comparing_positions, onto_a_canvas]
)
def test_each_block_becomes_one_conv(surround, dynamo, axes, tmp_path):
    if (surround, dynamo, axes) == (by_assignment, False, (0, 2, 3)):
        pytest.skip("runs only at its traced size; tested below")
    net = network(surround) if axes == (0,) else network(surround, 5, 1)
    model = export(net, tmp_path / "net.onnx", dynamo, axes)
    result = optimized(model, sizes=(1, 2, 9, 14, 301))
    assert ops(result) == {"Conv": 2, "Relu": 2}
    assert list(result.graph.input) == list(model.graph.input)
    assert [node.name for node in result.graph.node if node.op_type == "Conv"][-1].split("/")[-2] == "2"


def test_a_model_that_runs_only_at_its_traced_size_merges_with_no_option(tmp_path):
    model = export(network(by_assignment), tmp_path / "net.onnx", False, (0, 2, 3))
    misfit = optimize(model, input_shapes={"x": (1, 3, 32, 32)}).report
    assert re.search(r"20\D+24", str(misfit.verification))

    result = optimize(model, strict=True).model
    assert ops(result) == {"Conv": 2, "Relu": 2}
    x = torch.randn(3, 3, 13, 31)
    assert_close([network(by_assignment)(x).detach().numpy()], run(result, {"x": x.numpy()}))


def with_zeros(inside, fill, width):
    return pad(inside, [width] * 4)


def with_one_side_forgotten(inside, fill, width):
    result = pad(inside, [width] * 4)
    result[:, :, :width] = fill
    result[:, :, -width:] = fill
    result[:, :, :, :width] = fill
    return result


def with_another_value(inside, fill, width):
    return by_assignment(inside, fill * 1.001, width)


def with_a_stripe_when_wide(inside, fill, width):
    result = by_concat(inside, fill, width)
    return torch.where(torch.arange(result.shape[3]) >= 100, fill, result)


@pytest.mark.parametrize("surround", [with_zeros, with_one_side_forgotten, with_another_value, with_a_stripe_when_wide])
def test_branches_with_a_false_ring_stay_and_the_others_merge(surround, tmp_path):
    model = export(network(surround), tmp_path / "net.onnx", True, (0, 2, 3))
    assert 2 < ops(optimized(model, sizes=(9, 301)))["Conv"] < ops(model)["Conv"]


@pytest.mark.parametrize("axes", [(), (0, 2, 3)])
def test_the_mistaken_block_is_explained_and_merges_with_a_border_term(axes, tmp_path):
    model = export(network(with_zeros), tmp_path / "net.onnx", False, axes)
    assert "--with border-term" in reasons(model)
    result = optimized(model, sizes=(1, 2, 9, 14), extra=["border-term"])
    assert ops(result)["AveragePool"] == 0
    assert ops(result)["Conv"] == (3 if axes else 2)
