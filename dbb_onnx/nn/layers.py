"""The layers that a block's branches are made of, beyond PyTorch's own.

None holds a tensor that a checkpoint lacks, so a block built on the meta device is whole once it is loaded.
"""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbb_onnx.nn.readout import ComputedWeights
from dbb_onnx.nn.refusals import refusal


class Family(NamedTuple):
    conv: Any
    norm: Any
    pool: Any
    pad: Any


FAMILIES = {  # by the number of spatial axes
    1: Family(nn.Conv1d, nn.BatchNorm1d, nn.AvgPool1d, nn.ZeroPad1d),
    2: Family(nn.Conv2d, nn.BatchNorm2d, nn.AvgPool2d, nn.ZeroPad2d),
    3: Family(nn.Conv3d, nn.BatchNorm3d, nn.AvgPool3d, nn.ZeroPad3d),
}
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
GEOMETRY = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


def geometry(conv: nn.Module) -> dict[str, Any]:
    return {name: getattr(conv, name) for name in GEOMETRY}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _convolve(
    input: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    if len(padding) == 1:
        return functional.conv1d(input, weight, None, stride, padding, dilation, groups)
    if len(padding) == 2:
        return functional.conv2d(input, weight, None, stride, padding, dilation, groups)
    return functional.conv3d(input, weight, None, stride, padding, dilation, groups)


class NearIdentity(nn.Module):
    """A 1x1 whose weight is its difference from the identity, so that weight decay pulls it back there."""

    def __init__(self, channels: int, groups: int, padding: tuple[int, ...]) -> None:
        super().__init__()
        self.in_channels, self.groups, self.padding = channels, groups, padding
        self.weight = nn.Parameter(torch.zeros(channels, channels // groups, *[1] * len(padding)))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        width, ones = self.in_channels // self.groups, [1] * len(self.padding)
        identity = torch.eye(width, dtype=self.weight.dtype, device=self.weight.device)
        weight = (self.weight.view(self.groups, width, width) + identity).view([-1, width] + ones)  # noqa: RUF005
        return _convolve(input, weight, ones, list(self.padding), ones, self.groups)


class RingOfBias(nn.Sequential):
    """A BatchNorm, and then layers that pad with zeros but act as if they padded with its value for zero.

    The layers are linear, so that value is taken off before them and their response to it is added after. This
    copies nothing, and exports at any size, where assigning to four slices makes hundreds of nodes that fix it.
    """

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript sees a layer's settings only in a loop over the layers.
        shape, fill = [-1], input
        for layer in self:
            if hasattr(layer, "stride"):
                shape = [-1] + [1] * len(layer.stride)
        for layer in self:
            input = layer(input)
            if hasattr(layer, "running_var"):
                fill = (
                    layer.bias - layer.weight * layer.running_mean / (layer.running_var + layer.eps).sqrt()
                ).detach()
                input = input - fill.to(input.dtype).view(shape)
            elif hasattr(layer, "groups"):  # a Conv; an average gives a constant back as it is
                gains = layer.weight.flatten(2).sum(2).view(layer.groups, -1, layer.in_channels // layer.groups)
                fill = (gains * fill.view(layer.groups, 1, -1)).sum(2)
        return torch.add(input, fill.to(input.dtype).view(shape))


class DilatedMean(nn.Module):
    """AvgPool with a dilation, which it lacks."""

    def __init__(
        self,
        channels: int,
        size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, ...],
        dilation: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.channels, self.stride, self.padding, self.dilation = channels, stride, padding, dilation
        self.shape, self.share = [channels, 1, *size], 1 / prod(size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (weight := state["_buffers"].pop("weight", None)) is not None:  # as release 0.1 pickled it
            state |= {"shape": list(weight.shape), "share": 1 / weight[0].numel()}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, input: Tensor) -> Tensor:
        weight = torch.full(self.shape, self.share, dtype=input.dtype, device=input.device)
        return _convolve(input, weight, list(self.stride), list(self.padding), list(self.dilation), self.channels)


class FixedNorm(nn.Module):
    """A BatchNorm whose statistics never move, for blocks in a backbone whose own are frozen."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps, self.weight, self.bias = eps, nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.register_buffer("num_batches_tracked", torch.tensor(0))  # so that a BatchNorm's checkpoint loads

    def forward(self, input: Tensor) -> Tensor:
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class AbsorbedNorm(ComputedWeights, nn.Identity):
    """Stands where a BatchNorm was. To code that folds it into the Conv before, it reads as one that does nothing."""

    __jit_unused_properties__ = ("weight", "running_var", "bias", "running_mean")
    like: Tensor

    def __init__(self, channels: int, like: Tensor) -> None:
        super().__init__()
        self.num_features, self.eps = channels, 0.0
        self.register_buffer("like", like.new_empty(0), persistent=False)  # follows the model's type and device

    def _values(self) -> dict[str, Tensor]:
        ones, zeros = self.like.new_ones(self.num_features), self.like.new_zeros(self.num_features)
        return {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}

    def _write(self, role: str, old: Tensor, new: Tensor) -> None:
        raise refusal("the block before this BatchNorm has absorbed it", "Change it before convert")

    weight = property(lambda self: self._readout("weight", (self.num_features,)))
    bias = property(lambda self: self._readout("bias", (self.num_features,)))
    running_mean = property(lambda self: self._readout("running_mean", (self.num_features,)))
    running_var = property(lambda self: self._readout("running_var", (self.num_features,)))
