"""Change a block's own parameters so that its merged weight or bias takes new values."""

from typing import Any

import torch
from torch import Tensor, nn

from dbb_onnx.nn.checkpoints import main_branch
from dbb_onnx.nn.composition import can_compose, gain_of
from dbb_onnx.nn.refusals import refusal


def parameters_behind(block: nn.Module, role: str) -> list[nn.Parameter]:
    """The layers' biases for the bias, and all their other parameters for the weight."""
    return [each for name, each in block.named_parameters() if name.endswith(".bias") == (role == "bias")]


@torch.no_grad()
def shift(block: Any, role: str, old: Tensor, new: Tensor) -> None:
    """The weight moves by way of the KxK branch, and the bias by way of a last layer's."""
    dtype = torch.promote_types(old.dtype, torch.float32)
    old, new = old.to(dtype), new.to(dtype)
    if old.is_meta or new.allclose(old, rtol=0, atol=0, equal_nan=True):
        return
    parameter, gain = _inlet_for_weight(block, dtype) if role == "weight" else _inlet_for_bias(block)
    change = torch.where(new == old, 0, (new - old) / gain)
    updated = (parameter + change).to(parameter.dtype)
    if not updated.isfinite().all():
        raise refusal(role, "a value is not finite, or the KxK branch has a scale of zero, so it cannot be written")
    before = parameter.clone()
    parameter.copy_(updated)
    if not can_compose(block) and not _has_arrived(block._merged()[role].to(dtype), old, new, parameter.dtype):
        parameter.copy_(before)
        raise refusal(role, "a layer that is hooked or replaced alters the new values")


def _has_arrived(merged: Tensor, old: Tensor, new: Tensor, dtype: torch.dtype) -> bool:
    rounding = 16 * torch.finfo(dtype).eps * max(old.abs().max().item(), new.abs().max().item())
    return merged.allclose(new, rtol=0, atol=rounding)


def _inlet_for_weight(block: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | int]:
    """A parameter, and what the block multiplies it by."""
    if "kxk" not in block.kinds:
        raise refusal("weight", "there is no KxK branch to take new values")
    _, layers, at = main_branch(block)
    weight = layers[at].weight
    if not isinstance(weight, nn.Parameter):
        raise refusal("weight", "the KxK branch is pruned or parametrized, and cannot take new values")
    gain: Tensor | int = 1
    for norm in (*layers[at + 1 :], block.norm):
        if hasattr(norm, "running_var"):
            gain = gain * gain_of(norm, dtype).view(-1, *[1] * (weight.ndim - 1))
    return weight, gain


def _inlet_for_bias(block: Any) -> tuple[Tensor, int]:
    lasts = [branch[-1] for branch in block.branches] if isinstance(block.norm, nn.Identity) else [block.norm]
    for last in lasts:
        if getattr(last, "bias", None) is not None:
            return last.bias, 1
    raise refusal("bias", "no branch has a bias to take new values")
