"""Export each benchmark network as trained and, where there is one, as converted by hand."""

import warnings
from pathlib import Path

import timm
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from dbb_onnx.nn import export
from dbb_onnx.nn.layers import RingOfBias
from models import networks

DBB = [f"dbb_{name}" for name in ("resnet18", "resnet50", "mobilenet", "alexnet", "vgg16")]
TIMM = {"repvgg_a0": 224, "mobileone_s0": 224, "fastvit_t8": 256, "ghostnetv3_100": 224}
NAMES = [*DBB, *TIMM, "densenet121", "resnet50"]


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
        elif isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size == (6, 6):
            net.set_submodule(name, nn.Identity())  # AlexNet's, which does nothing at 224 and stops this exporter
    net.train()(torch.randn(4, 3, side, side))
    return net.eval()


def exported(name: str, folder: Path, side: int | None = None, batch: int = 1) -> tuple[Path, Path | None]:
    """Files that exist are kept. A DBB network's hand file is the plain network, which is what conversion gives."""
    base = name.removeprefix("dbb_")
    side = side or TIMM.get(name) or networks.NETWORKS[base].size
    trained, hand = (folder / f"{name}_{batch}x{side}.{form}.onnx" for form in ("trained", "hand"))
    has_hand = name in TIMM or name != base
    if not (trained.exists() and hand.exists() == has_hand):
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        net = _settled(
            timm.create_model(name) if name in TIMM else networks.create(base, "dbb" if has_hand else "none"), side
        )
        forms = {trained: net}
        if has_hand:
            forms[hand] = reparameterize_model(net) if name in TIMM else _settled(networks.create(base), side)
        with warnings.catch_warnings(action="ignore"):
            for path, form in forms.items():
                export(form, torch.zeros(batch, 3, side, side), path, dynamo=False, opset_version=17)
    return trained, hand if has_hand else None
