"""Blocks in the spellings that their authors use, each of which is one layer when converted by hand."""

import torch
from torch import nn
from torch.nn import functional

IMAGE, TOKENS = (2, 8, 12, 14), (2, 5, 32)


def conv(size, groups=1, reads=8, writes=8, **options):
    return nn.Conv2d(reads, writes, size, **{"padding": size // 2, "groups": groups} | options)


class Spelled(nn.Module):
    """`forward` is given the input and the layers."""

    def __init__(self, forward, *layers):
        super().__init__()
        self.spelling, self.layers = forward, nn.ModuleList(layers)
        for norm in (module for module in self.modules() if isinstance(module, nn.BatchNorm2d)):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return self.spelling(x, *self.layers)


def from_zeros(x, *branches):
    total = torch.zeros_like(x)
    for branch in branches:
        total += branch(x)
    return total


def like_the_first(x, first, second):
    result = first(x)
    return torch.zeros_like(result) + result + second(x)


def edge_oriented(x, square, mix, edges):
    """As in ECBSR: the ring round the 1x1's result is filled with its bias by assignment."""
    wide, fill = functional.pad(mix(x), (1, 1, 1, 1)), mix.bias.view(1, -1, 1, 1)
    wide[:, :, 0:1, :] = fill
    wide[:, :, -1:, :] = fill
    wide[:, :, :, 0:1] = fill
    wide[:, :, :, -1:] = fill
    return square(x) + edges(wide) + x


def low_rank():
    return nn.Sequential(nn.Linear(32, 2, bias=False), nn.Linear(2, 32, bias=False))


def lora_by_assignment(x, qkv, q, v):
    result = qkv(x)
    result[:, :, :32] += q(x)
    result[:, :, -32:] += v(x)
    return result


def lora_onto_zeros(x, qkv, q, v):
    update = torch.zeros(x.shape[0], x.shape[1], 96)
    update[..., :32] = q(x)
    update[..., 64:] = v(x)
    return qkv(x) + 0.5 * update


def lora_by_mask(x, qkv, down, up):
    delta = functional.conv1d(down.weight.unsqueeze(0), up.weight.unsqueeze(-1), groups=2).squeeze(0)
    placed = delta.new_zeros(96, 32)
    placed[MASK] = delta
    return qkv(x) + x @ placed.T * 0.5


def partitioned(x, dense, norm, *branches):
    """As in RepMLP, on maps of 4 by 4."""
    parts = x.reshape(-1, 8, 2, 4, 2, 4).permute(0, 2, 4, 1, 3, 5)
    result = norm(dense(parts.reshape(-1, 32, 1, 1)).reshape(-1, 2, 4, 4)).reshape(-1, 2, 2, 2, 4, 4)
    return result + sum(branch(parts.reshape(-1, 2, 4, 4)) for branch in branches).reshape(-1, 2, 2, 2, 4, 4)


def by_groups(x, *branches):
    return torch.cat([branch(part) for branch, part in zip(branches, x.chunk(len(branches), 1), strict=True)], 1)


def summed(x, *branches):
    return sum(branch(x) for branch in branches)


def padded(mode):
    branches = conv(5, padding_mode=mode), conv(3, padding_mode=mode), conv(1), nn.Identity()
    return Spelled(summed, *branches)


MASK = torch.arange(96) // 32 != 1
# For each: the block, and the shape of its input.
BLOCKS = {
    "leaky": lambda: (nn.Sequential(conv(1), nn.LeakyReLU(1.0), conv(1)), IMAGE),
    "prelu": lambda: (nn.Sequential(conv(1), nn.PReLU(8, 1.0), conv(1)), IMAGE),
    "clip": lambda: (Spelled(lambda x, a, b: b(a(x).clamp(-torch.inf, torch.inf)), conv(1), conv(1)), IMAGE),
    "stack sum": lambda: (
        Spelled(lambda x, *b: torch.stack([each(x) for each in b]).sum(0), conv(3), conv(1), nn.Identity()),
        IMAGE,
    ),
    "stack mean": lambda: (
        Spelled(lambda x, *b: torch.stack([each(x) for each in b], -1).mean(-1), conv(3), conv(1)),
        IMAGE,
    ),
    "zeros": lambda: (Spelled(from_zeros, conv(3), conv(1)), IMAGE),
    "zeros like a branch": lambda: (Spelled(like_the_first, conv(3), conv(1)), IMAGE),
    "ecbsr": lambda: (Spelled(edge_oriented, conv(3), conv(1), conv(3, 8, padding=0)), IMAGE),
    "lora concat": lambda: (
        Spelled(
            lambda x, w, q, v: w(x) + torch.cat([q(x), torch.zeros_like(x), v(x)], -1),
            nn.Linear(32, 96),
            low_rank(),
            low_rank(),
        ),
        TOKENS,
    ),
    "lora assignment": lambda: (Spelled(lora_by_assignment, nn.Linear(32, 96), low_rank(), low_rank()), TOKENS),
    "lora onto zeros": lambda: (Spelled(lora_onto_zeros, nn.Linear(32, 96), low_rank(), low_rank()), TOKENS),
    "lora mask": lambda: (Spelled(lora_by_mask, nn.Linear(32, 96), nn.Linear(32, 4), nn.Linear(2, 64)), TOKENS),
    "lora embedding": lambda: (
        Spelled(
            lambda x, e, a, b: e(x) + 0.5 * b(a(x)),
            nn.Embedding(50, 32),
            nn.Embedding(50, 2),
            nn.Linear(2, 32, bias=False),
        ),
        TOKENS[:2],
    ),
    "reflect": lambda: (padded("reflect"), IMAGE),
    "replicate": lambda: (padded("replicate"), IMAGE),
    "circular": lambda: (padded("circular"), IMAGE),
    "repmlp": lambda: (
        Spelled(partitioned, conv(1, 2, 32, 32), nn.BatchNorm2d(2), conv(3, 2, 2, 2), conv(1, 2, 2, 2)),
        (2, 8, 8, 8),
    ),
    "shortcut": lambda: (
        Spelled(lambda x, c: c(x) + functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4)), conv(3, 1, 8, 16, stride=2)),
        IMAGE,
    ),
    "groups": lambda: (
        Spelled(by_groups, *(nn.Sequential(conv(1, 1, 2, 2, bias=False), conv(3, 1, 2, 2)) for _ in range(4))),
        IMAGE,
    ),
}
