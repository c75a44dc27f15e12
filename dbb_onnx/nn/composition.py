"""The kernel and bias that a block amounts to in eval mode, by arithmetic on its layers' weights.

A branch is a chain of linear layers, of which at most one has a window. A Conv after a 1x1 is a product of matrices,
a BatchNorm scales and shifts each channel, and an average spreads a 1x1 over its window. The branches then add up.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbb_onnx.nn.layers import CONVS, FAMILIES, NORMS, DilatedMean, FixedNorm, NearIdentity, RingOfBias, has_hooks

MEANS = (DilatedMean, *(family.pool for family in FAMILIES.values()))
PADS = tuple(family.pad for family in FAMILIES.values())
CHAINS = (nn.Sequential, RingOfBias)
KNOWN = (*CONVS, *NORMS, *MEANS, *PADS, *CHAINS, NearIdentity, FixedNorm, nn.Identity)


def can_compose(block: Any) -> bool:
    """Not if a layer has been replaced, or has a hook, as pruning gives it."""
    layers = [layer for part in (*block.branches, block.norm) for layer in part.modules()]
    has_statistics = all(layer.running_var is not None for layer in layers if isinstance(layer, NORMS))
    return has_statistics and all(type(layer) in KNOWN and not has_hooks(layer) for layer in layers)


def compose(block: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Of the type and on the device of `like`. Gradients flow back to the branches."""
    kernel = like.new_zeros(block.out_channels, block.in_channels // block.groups, *block.kernel_size)
    bias = like.new_zeros(block.out_channels)
    for branch in block.branches:
        own_kernel, own_bias = _branch(block, branch, like)
        kernel, bias = kernel + _centred(own_kernel, block.kernel_size), bias + own_bias
    return (kernel, bias) if isinstance(block.norm, nn.Identity) else _normalised(block.norm, kernel, bias)


def gain_of(norm: Any, dtype: torch.dtype) -> Tensor:
    """What a BatchNorm multiplies each channel by, in eval mode."""
    gain: Tensor = (norm.running_var.to(dtype) + norm.eps).rsqrt()
    return gain if norm.weight is None else gain * norm.weight.to(dtype)


def _branch(block: Any, branch: nn.Module, like: Tensor) -> tuple[Tensor, Tensor]:
    width, axes = block.in_channels // block.groups, len(block.kernel_size)
    rows = torch.eye(width, dtype=like.dtype, device=like.device).repeat(block.groups, 1)
    identity = rows.view(block.in_channels, width, *[1] * axes)
    kernel, bias, is_first = identity, like.new_zeros(block.in_channels), True
    for layer in _layers(branch):
        if isinstance(layer, (*CONVS, NearIdentity)):
            weight = layer.weight.to(like.dtype)
            if isinstance(layer, NearIdentity):
                weight = weight + identity
            if is_first:
                kernel, bias = weight, like.new_zeros(weight.shape[0])
            else:
                kernel, bias = _convolved(weight, kernel, bias, block.groups)
            if isinstance(layer, CONVS) and layer.bias is not None:
                bias = bias + layer.bias.to(like.dtype)
        elif isinstance(layer, MEANS):
            sizes = layer.shape[2:] if isinstance(layer, DilatedMean) else layer.kernel_size
            window = [sizes] * axes if isinstance(sizes, int) else sizes
            if prod(window) == 1:  # only a stride
                continue
            kernel = (kernel / prod(window)).expand(-1, -1, *window)
        else:
            kernel, bias = _normalised(layer, kernel, bias)
        is_first = False
    return kernel, bias


def _layers(chain: nn.Module) -> Iterator[Any]:
    """Without the padding, which only lines each branch up with the KxK."""
    for layer in chain.modules():
        if not isinstance(layer, (*CHAINS, *PADS, nn.Identity)):
            yield layer


def _convolved(weight: Tensor, mix: Tensor, bias: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """A Conv with `weight` after a 1x1 with `mix` and `bias`."""
    outputs, hidden, *window = weight.shape
    taps = weight.flatten(2).transpose(1, 2).reshape(groups, -1, hidden)
    # PyTorch may be set to multiply float32 matrices with fewer bits, and autocast does. Apple's GPUs lack float64.
    exact = weight.dtype if weight.is_mps else torch.float64
    columns = torch.cat([mix.reshape(groups, hidden, -1), bias.view(groups, hidden, 1)], 2)
    product = (taps.to(exact) @ columns.to(exact)).to(weight.dtype).view(outputs, prod(window), -1)
    return product[..., :-1].transpose(1, 2).reshape(outputs, -1, *window), product[..., -1].sum(1)


def _normalised(norm: Any, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    gain = gain_of(norm, kernel.dtype)
    bias = (bias - norm.running_mean.to(bias.dtype)) * gain
    if norm.bias is not None:
        bias = bias + norm.bias.to(bias.dtype)
    return kernel * gain.view(-1, *[1] * (kernel.ndim - 1)), bias


def _centred(kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """An axis with one tap has it in the middle, or just before the middle of an even size."""
    missing = [whole - taps for whole, taps in zip(size, kernel.shape[2:], strict=True)]
    sides = [side for count in reversed(missing) for side in (count // 2, count - count // 2)]
    return functional.pad(kernel, sides) if any(missing) else kernel
