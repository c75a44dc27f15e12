"""Export each benchmark network as trained and, where there is one, as converted by hand."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.timing import Stopwatch, generated
from dbb_onnx.files.reading import open_model
from dbb_onnx.graph import Graph
from dbb_onnx.nn import export
from dbb_onnx.nn.layers import RingOfBias
from models import networks

DBB = [f"dbb_{name}" for name in ("resnet18", "resnet34", "resnet50", "mobilenet", "alexnet", "vgg16")]
TIMM_WITH_BLOCKS = ["repvgg_a0", "mobileone_s0", "fastvit_t8", "ghostnetv3_100"]
WITH_BLOCKS = [*DBB, *TIMM_WITH_BLOCKS]


class AssignedRing(nn.Sequential):
    """The ring as most DBB code writes it, which exports as ScatterND."""

    def __init__(self, ring: RingOfBias) -> None:
        super().__init__(*ring)
        self.width, self[1].padding = self[1].padding[0], (0, 0)

    def forward(self, input: Tensor) -> Tensor:
        norm, layer = self
        fill = (norm.bias - norm.weight * norm.running_mean / (norm.running_var + norm.eps).sqrt()).view(1, -1, 1, 1)
        wide = nn.functional.pad(norm(input), [self.width] * 4)
        for edge in (slice(self.width), slice(-self.width, None)):
            wide[:, :, edge] = fill
            wide[:, :, :, edge] = fill
        return layer(wide)


@torch.no_grad()
def _settled(net: nn.Module, side: int) -> nn.Module:
    """With random BatchNorm parameters and fitted statistics, as after training."""
    for name, module in list(net.named_modules()):
        if isinstance(module, RingOfBias):
            net.set_submodule(name, AssignedRing(module))
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.weight.uniform_(0.3, 1.0)
            module.bias.normal_(0.1, 0.3)
        elif isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.normal_(0, 0.02)  # an optimizer would drop a bias of zeros
        elif isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size == (6, 6):
            net.set_submodule(name, nn.Identity())  # AlexNet's, which does nothing at 224 and stops this exporter
    net.train()(torch.randn(4, 3, side, side))
    return net.eval()


def exported(name: str, folder: Path, batch: int = 1) -> tuple[Path, Path | None]:
    """Files that exist are kept. A DBB network's hand file is the plain network, which is what conversion gives."""
    network = name.removesuffix(".dynamo")
    base, has_hand = network.removeprefix("dbb_"), network.startswith("dbb_") or network in TIMM_WITH_BLOCKS
    trained, hand = (folder / f"{name}_{batch}.{form}.onnx" for form in ("trained", "hand"))
    if not (trained.exists() and hand.exists() == has_hand):
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        net = timm.create_model(network) if base == network else networks.create(base, "dbb")
        side = net.pretrained_cfg["input_size"][-1] if base == network else networks.NETWORKS[base].size
        forms = {trained: _settled(net, side)}
        if has_hand:
            forms[hand] = reparameterize_model(net) if base == network else _settled(networks.create(base), side)
        options = {"dynamo": False, "opset_version": 17} if network == name else {}
        with warnings.catch_warnings(action="ignore"):
            for path, form in forms.items():
                export(form, torch.zeros(batch, 3, side, side), path, **options)
    return trained, hand if has_hand else None


def found(name: str, folder: Path, batch: int = 1) -> tuple[Path, Path | None]:
    """An ONNX file as it is, or a network's exports."""
    return (Path(name), None) if name.endswith(".onnx") else exported(name, folder, batch)


def data_for(model: Path) -> Feed | None:
    """From the .npz file of the model's name, if there is one."""
    return dict(np.load(data)) if (data := model.with_suffix(".npz")).exists() else None


def first_runner(stopwatch: Stopwatch, model: Path) -> Callable[[], None]:
    """The stopwatch then has the feed on which to time the model's rivals."""
    proto, storage = open_model(model)
    return stopwatch.runner(proto, storage, generated(Graph.of(proto, storage), data_for(model) or {}))
