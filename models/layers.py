"""Pieces that several networks share."""

from torch import nn


def conv_norm_relu(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def pooled() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
