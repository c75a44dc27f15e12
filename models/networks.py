"""The networks of the Diverse Branch Block and DenseNet papers, and a small one for Fashion-MNIST."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torchvision
from torch import nn

from dbb_onnx.nn import PRESETS, convert
from models.dense_prediction import CenterNet, PSPNet
from models.densenet import densenet
from models.layers import conv_norm_relu, pooled


def vgg16(num_classes: int) -> nn.Module:
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"][:-1], batch_norm=True)
    return nn.Sequential(features, *pooled(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, num_classes))


def alexnet(num_classes: int) -> nn.Module:
    net = torchvision.models.alexnet(num_classes=num_classes)
    layers: list[nn.Module] = []
    for layer in net.features:
        layers += [layer, nn.BatchNorm2d(layer.out_channels)] if isinstance(layer, nn.Conv2d) else [layer]
    net.features = nn.Sequential(*layers)
    return net


def small(num_classes: int) -> nn.Module:
    layers = [conv_norm_relu(*spec) for spec in ((3, 16, 3, 2), (16, 32, 3, 1), (32, 64, 3, 2), (64, 64, 3, 1))]
    return nn.Sequential(*layers, *pooled(), nn.Linear(64, num_classes))


class Network(NamedTuple):
    create: Callable[..., nn.Module]
    size: int  # of the images that it was designed for
    classes: int
    is_classifier: bool = True


NETWORKS = {
    "vgg16": Network(vgg16, 32, 10),
    "alexnet": Network(alexnet, 224, 1000),
    "mobilenet": Network(partial(timm.create_model, "mobilenetv1_100"), 224, 1000),
    "resnet18": Network(torchvision.models.resnet18, 224, 1000),
    "resnet34": Network(torchvision.models.resnet34, 224, 1000),
    "resnet50": Network(torchvision.models.resnet50, 224, 1000),
    "centernet": Network(CenterNet, 512, 80, is_classifier=False),
    "pspnet": Network(PSPNet, 480, 19, is_classifier=False),
    "densenet": Network(partial(densenet, depth=40), 32, 10),
    "densenet-b": Network(partial(densenet, depth=100, bottleneck=True), 32, 10),
    "densenet-bc": Network(partial(densenet, depth=100, bottleneck=True, compression=0.5), 32, 10),
    "densenet121": Network(torchvision.models.densenet121, 224, 1000),
    "small": Network(small, 28, 10),
}
BLOCKS = ("none", *PRESETS)


def create(
    name: str, blocks: str = "none", classes: int | None = None, border: str = "fill", **options: Any
) -> nn.Module:
    """`options` go to the network: a DenseNet takes depth, growth, compression and memory_efficient."""
    net = NETWORKS[name].create(num_classes=classes or NETWORKS[name].classes, **options)
    return net if blocks == "none" else convert(net, keep_weights=False, branches=blocks, border=border)
