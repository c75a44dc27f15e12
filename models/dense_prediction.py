"""The detection and segmentation networks of the Diverse Branch Block paper, both on ResNet-18."""

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from models.layers import conv_norm_relu


class CenterNet(nn.Module):
    """Gives a heat map of object centres, and a size and an offset at each position, at a quarter of the resolution."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18", features_only=True, out_indices=[4])
        self.up = nn.Sequential()
        for channels in (512, 256, 256):
            self.up.extend([nn.ConvTranspose2d(channels, 256, 4, 2, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU()])
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(256, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, outputs, 1))
            for outputs in (num_classes, 2, 2)
        )

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.up(self.backbone(input)[0])
        heat, size, offset = (head(features) for head in self.heads)
        return heat.sigmoid(), size, offset


class PSPNet(nn.Module):
    """Gives class scores for each pixel. Sides that are multiples of 48 pool evenly into every level of the pyramid."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18", features_only=True, out_indices=[4], output_stride=8)
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), conv_norm_relu(512, 128, 1)) for bins in (1, 2, 3, 6)
        )
        self.head = nn.Sequential(conv_norm_relu(1024, 512, 3), nn.Dropout2d(0.1), nn.Conv2d(512, num_classes, 1))

    def forward(self, input: Tensor) -> Tensor:
        features = self.backbone(input)[0]
        levels = [interpolate(level(features), features.shape[2:], mode="bilinear") for level in self.pyramid]
        return interpolate(self.head(torch.cat([features, *levels], 1)), input.shape[2:], mode="bilinear")
