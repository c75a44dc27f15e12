"""The layers that a block's branches are made of, beyond PyTorch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class NearIdentity(nn.Conv2d):
    """A 1x1 whose weight is its difference from the identity, so that weight decay pulls it back there."""

    identity: Tensor

    def __init__(self, channels: int, groups: int, padding: tuple[int, int]) -> None:
        super().__init__(channels, channels, 1, padding=padding, groups=groups, bias=False)
        identity = torch.eye(channels // groups).repeat(groups, 1)
        self.register_buffer("identity", identity[:, :, None, None], persistent=False)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight + self.identity, padding=self.padding, groups=self.groups)


class RingOfBias(nn.Sequential):
    """A BatchNorm, and then layers that pad with zeros but act as if they padded with its value for zero.

    The layers are linear, so that value is taken off before them and their response to it is added after. This
    copies nothing, and exports at any size, where assigning to four slices makes hundreds of nodes that fix it.
    """

    def forward(self, input: Tensor) -> Tensor:
        norm: Any = self[0]
        result: Tensor = norm(input)
        fill = (norm.bias - norm.weight * norm.running_mean / torch.sqrt(norm.running_var + norm.eps)).detach()
        result = result - fill.to(result.dtype).view(-1, 1, 1)
        for layer in list(self)[1:]:
            result = layer(result)
        if isinstance(layer, nn.Conv2d):  # an average gives a constant back as it is
            gains = layer.weight.sum((2, 3)).view(layer.groups, -1, layer.in_channels // layer.groups)
            fill = (gains * fill.view(layer.groups, 1, -1)).sum(2)
        return torch.add(result, fill.to(result.dtype).view(-1, 1, 1))


class DilatedMean(nn.Module):
    """AvgPool2d with a dilation, which it lacks."""

    weight: Tensor

    def __init__(
        self,
        channels: int,
        size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, int],
        dilation: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.channels, self.stride, self.padding, self.dilation = channels, stride, padding, dilation
        self.register_buffer("weight", torch.full((channels, 1, *size), 1 / (size[0] * size[1])), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight, None, self.stride, self.padding, self.dilation, self.channels)
