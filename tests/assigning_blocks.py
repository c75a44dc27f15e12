"""A small DBB network whose ring can be spelled in any way, as code in the wild does."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Surround = Callable[[Tensor, Tensor, int], Tensor]


def by_assignment(inside: Tensor, fill: Tensor, width: int) -> Tensor:
    """The spelling that most DBB code uses. It exports as ScatterND."""
    result = nn.functional.pad(inside, [width] * 4)
    result[:, :, :width] = fill
    result[:, :, -width:] = fill
    result[:, :, :, :width] = fill
    result[:, :, :, -width:] = fill
    return result


class NormInRing(nn.BatchNorm2d):
    """BatchNorm, inside a ring of the value that it gives to zero."""

    def __init__(self, channels: int, width: int, surround: Surround) -> None:
        super().__init__(channels)
        self.width, self.surround = width, surround

    def forward(self, x: Tensor) -> Tensor:
        at_zero = self.bias - self.weight * self.running_mean / torch.sqrt(self.running_var + self.eps)
        return self.surround(super().forward(x), at_zero.view(1, -1, 1, 1), self.width)


class Block(nn.ModuleList):
    def __init__(self, cin: int, cout: int, size: int, stride: int, surround: Surround) -> None:
        branches = [
            [nn.Conv2d(cin, cout, size, stride, size // 2)],
            [nn.Conv2d(cin, cout, 1, stride)],
            [
                nn.Conv2d(cin, cin, 1, bias=False),
                NormInRing(cin, size // 2, surround),
                nn.Conv2d(cin, cout, size, stride),
            ],
            [nn.Conv2d(cin, cout, 1, bias=False), NormInRing(cout, size // 2, surround), nn.AvgPool2d(size, stride)],
        ]
        super().__init__(nn.Sequential(*layers, nn.BatchNorm2d(cout)) for layers in branches)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first)


def network(surround: Surround = by_assignment) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential(Block(3, 16, 3, 2, surround), nn.ReLU(), Block(16, 32, 5, 1, surround), nn.ReLU())
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.3, 1.2)
    return net.eval()
