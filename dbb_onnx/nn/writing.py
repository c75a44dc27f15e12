"""Change a block's own parameters so that its merged weight or bias takes new values."""

from typing import Any

import torch
from torch import Tensor

from dbb_onnx.nn.checkpoints import main_branch
from dbb_onnx.nn.composition import can_compose, gain_of
from dbb_onnx.nn.refusals import refusal


@torch.no_grad()
def shift(block: Any, role: str, old: Tensor, new: Tensor) -> None:
    """The weight moves by way of the KxK branch, and the bias by way of a last layer's."""
    dtype = torch.promote_types(old.dtype, torch.float32)
    change = new.to(dtype) - old.to(dtype)
    if not can_compose(block):
        raise refusal("a layer of the block is hooked, pruned or replaced, and might alter new values")
    if role == "bias":
        lasts = [block.norm, *(branch[-1] for branch in block.branches)]
        parameter = next((last.bias for last in lasts if getattr(last, "bias", None) is not None), None)
    elif "kxk" in block.kinds:
        _, layers, at = main_branch(block)
        parameter = layers[at].weight
        for norm in (each for each in (*layers[at + 1 :], block.norm) if hasattr(each, "running_var")):
            change = torch.where(change == 0, 0, change / gain_of(norm, dtype).view(-1, *[1] * (change.ndim - 1)))
    else:
        parameter = None
    if parameter is None:
        raise refusal(f"no branch can take a new {role}")
    updated = (parameter + change).to(parameter.dtype)
    if not updated.isfinite().all():
        raise refusal("a new value is not finite, or the KxK branch has a scale of zero")
    parameter.copy_(updated)
