"""Load a checkpoint whichever way its model was converted.

A KxK branch that took over a Conv has that Conv's bias and its BatchNorm, or none. A fresh one has no bias and a
BatchNorm. Loading gives the branch the form that the checkpoint has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dbb_onnx.nn.layers import CONVS, AbsorbedNorm

USUAL_EPS = 1e-5
State = dict[str, Any]


def main_branch(block: Any) -> tuple[str, nn.Sequential, int]:
    """The KxK branch: its name in the block, its layers, and the position of its Conv."""
    index = block.kinds.index("kxk")
    layers = block.branches[index]
    return f"branches.{index}.", layers, next(at for at, layer in enumerate(layers) if isinstance(layer, CONVS))


def note_eps(block: Any, state: Any, prefix: str) -> None:
    """In the metadata, since a BatchNorm's eps is in no tensor."""
    if "kxk" in block.kinds and hasattr(state, "_metadata") and hasattr(last := main_branch(block)[1][-1], "eps"):
        state._metadata[prefix[:-1]]["eps"] = last.eps


def fit_main_branch(block: Any, state: State, prefix: str, eps: float | None) -> None:
    if "kxk" not in block.kinds:
        return
    name, layers, at = main_branch(block)
    conv: Any = layers[at]
    of_conv, of_norm = f"{prefix}{name}{at}.", f"{prefix}{name}{at + 1}."
    if of_conv + "weight" not in state:
        return

    def fit(layer: nn.Module, key: str, is_stored: bool) -> None:
        if is_stored != (getattr(layer, key) is not None):
            parameter = nn.Parameter(conv.weight.new_zeros(block.out_channels), conv.weight.requires_grad)
            setattr(layer, key, parameter if is_stored else None)

    fit(conv, "bias", of_conv + "bias" in state)
    if not block._normalises:
        return
    if not any(of_norm + key in state for key in ("weight", "running_mean")):
        # Some tools save parameters alone, or weights alone. A whole checkpoint has the other branches' statistics.
        if any(f"{prefix}branches.{key}" in state for key, _ in block.branches.named_buffers()):
            del layers[at + 1 :]
        return
    if len(layers) == at + 1:
        norm = block.family.norm(block.out_channels, device=conv.weight.device, dtype=conv.weight.dtype)
        layers.append(norm.train(block.training).requires_grad_(conv.weight.requires_grad))
    if of_norm + "running_mean" in state:
        for key in ("weight", "bias"):
            fit(layers[-1], key, of_norm + key in state)
    if eps:
        layers[-1].eps = eps  # type: ignore[assignment]


class Site(NamedTuple):
    """Where `convert` put a block."""

    block: str
    norm: str | None  # the BatchNorm that follows it
    is_absorbed: bool
    own_eps: float  # that BatchNorm's
    eps: float  # the KxK branch's, had it absorbed that BatchNorm


def fit_sites(sites: Sequence[Site], model: nn.Module, state: State, prefix: str, metadata: Any, *_: Any) -> None:
    """Admit a checkpoint that has a plain Conv for a block, or that absorbed a BatchNorm which now stands apart."""
    for site in sites:
        try:
            block: Any = model.get_submodule(site.block)
            norm = model.get_submodule(site.norm) if site.norm else None
        except AttributeError:  # the model has been edited since
            continue
        if "kxk" not in getattr(block, "kinds", ()) or not block._normalises:
            continue
        name, layers, at = main_branch(block)
        own, of_norm = f"{prefix}{site.block}.".lstrip("."), f"{prefix}{site.norm}."
        if own + "weight" in state:
            _spread(block, state, own, of_norm if site.is_absorbed else None)
            if site.is_absorbed:
                layers[-1].eps = site.own_eps  # type: ignore[assignment]
        elif site.norm and norm and not site.is_absorbed and f"{own}{name}{at + 1}.running_mean" in state:
            keys = norm.state_dict()
            if keys and not any(of_norm + key in state for key in keys):
                model.set_submodule(site.norm, stand_in(norm, block))
                fit_main_branch(block, state, own, site.eps)


def _spread(block: Any, state: State, prefix: str, of_norm: str | None) -> None:
    """Give a plain Conv's tensors to the KxK branch, and silence the others."""
    name, _, at = main_branch(block)
    silenced = tuple(f"branches.{index}.{len(layers) - 1}." for index, layers in enumerate(block.branches))
    for key, tensor in block.state_dict().items():
        if not key.startswith(name):
            is_output = key.startswith(silenced) and key.endswith(("weight", "bias"))
            state[prefix + key] = torch.zeros_like(tensor) if is_output else tensor
    for old, position in ((prefix, at), (of_norm, at + 1)):
        for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            if old is not None and old + key in state:
                state[f"{prefix}{name}{position}.{key}"] = state.pop(old + key)


def stand_in(norm: nn.Module, block: Any) -> nn.Module:
    """What is left of a BatchNorm that a block absorbs. timm's BatchNormAct2d has a dropout and an activation."""
    children = list(norm.children())
    rest = nn.Sequential(*children) if children else AbsorbedNorm(block.out_channels, next(block.parameters()))
    rest.training = norm.training
    return rest
