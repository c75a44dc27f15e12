"""Turn each block into the plain Conv that it equals in eval mode."""

from collections.abc import Mapping

from torch import nn

from dbb_onnx.nn.block import DiverseBranchBlock
from dbb_onnx.nn.response import copy_of


def merge(model: nn.Module) -> nn.Module:
    """A copy of `model` in which each block is one Conv, on the block's device and of its type."""
    holder = nn.Sequential(copy_of(model))  # so that a bare block has a parent too
    swap(holder, {block: block.fuse() for block in holder.modules() if isinstance(block, DiverseBranchBlock)})
    return holder[0]


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Under every name that each module has."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])
