"""DenseNet, -B and -BC for small images (Huang et al., 2017). torchvision has only the ImageNet form of -BC."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.layers import pooled


def _pre_activated(in_channels: int, out_channels: int, size: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), conv)


class DenseBlock(nn.Module):
    def __init__(self, channels: int, layers: int, growth: int, bottleneck: bool, memory_efficient: bool) -> None:
        super().__init__()
        self.memory_efficient = memory_efficient
        self.layers = nn.ModuleList(
            nn.Sequential(*_pre_activated(width, 4 * growth, 1), *_pre_activated(4 * growth, growth, 3))
            if bottleneck
            else _pre_activated(width, growth, 3)
            for width in range(channels, channels + layers * growth, growth)
        )

    def forward(self, input: Tensor) -> Tensor:
        features = [input]
        for layer in self.layers:
            if self.memory_efficient and self.training:  # the copies are made again in the backward pass, not kept
                features.append(checkpoint(_grow, layer, *features, use_reentrant=False))
            else:
                features.append(_grow(layer, *features))
        return torch.cat(features, 1)


def _grow(layer: nn.Module, *features: Tensor) -> Tensor:
    return layer(torch.cat(features, 1))


def densenet(
    num_classes: int,
    depth: int,
    growth: int = 12,
    bottleneck: bool = False,
    compression: float = 1.0,
    memory_efficient: bool = False,
) -> nn.Module:
    step = 6 if bottleneck else 3
    count, rest = divmod(depth - 4, step)
    if rest or count < 1 or not 0 < compression <= 1:
        raise ValueError(f"the depth must be 4 more than a multiple of {step}, and the compression in (0, 1]")
    channels = 2 * growth if bottleneck and compression < 1 else 16
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for is_last in (False, False, True):
        layers.append(DenseBlock(channels, count, growth, bottleneck, memory_efficient))
        channels += count * growth
        if not is_last:
            layers += [_pre_activated(channels, int(channels * compression), 1), nn.AvgPool2d(2)]
            channels = int(channels * compression)
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *pooled(), nn.Linear(channels, num_classes))
