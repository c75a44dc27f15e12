"""Replace the Convs of any model by blocks."""

import copy
import logging
from functools import partial
from typing import Any

from torch import nn

from dbb_onnx.nn.block import DiverseBranchBlock
from dbb_onnx.nn.checkpoints import USUAL_EPS, Site, State, fit_sites, main_branch, stand_in
from dbb_onnx.nn.layers import CONVS, NORMS, FixedNorm, geometry, has_hooks
from dbb_onnx.nn.merging import swap
from dbb_onnx.nn.response import copy_of
from dbb_onnx.nn.tracing import uses

log = logging.getLogger("dbb_onnx")


def convert(model: nn.Module, keep_weights: bool = True, **options: Any) -> nn.Module:
    """A copy of `model` in which each KxK Conv (1 < K < 7), with the BatchNorm after it, is a block.

    The copy computes exactly what `model` does: the KxK branch takes over the weights, and the last BatchNorm of
    each other branch starts at zero. `keep_weights=False` starts each block afresh, as the paper does. What was
    frozen stays frozen. `options` go to each `DiverseBranchBlock`.
    """
    holder = nn.Sequential(copy_of(model))  # so that a bare Conv has a parent too
    used = uses(holder)
    followers, sites = dict(used.pairs), []
    replacements: dict[nn.Module, nn.Module] = {}
    left: list[Site] = []
    for name, conv in _plain_convs(holder).items():
        follower = followers.get(name)
        norm: Any = holder.get_submodule(follower) if follower else None
        eps = norm.eps if norm else USUAL_EPS
        site = Site(name[2:], follower and follower[2:], False, eps, eps if keep_weights else USUAL_EPS)
        if name in used.read:
            log.warning("Left '%s' as it is: the model computes with its weights directly.", name[2:])
            left.append(site)
            continue
        block = _block_for(conv, options)
        absorbs = bool(norm and norm.track_running_stats) and name not in used.reached
        absorbs &= follower not in used.reached | used.read | used.frozen
        _freeze_as(block, holder, name, follower, used.frozen)
        if keep_weights:
            _take_over(block, conv, norm if absorbs else None)
        replacements[conv] = block
        if absorbs:
            replacements[norm] = stand_in(norm, block)
        sites.append(site._replace(is_absorbed=absorbs))
    if not sites and not left:
        log.warning("Found nothing to convert: no plain Conv1d, Conv2d or Conv3d has a kernel of 2 to 6 on every axis.")
    swap(holder, replacements)
    for hook in (partial(_restore_blocks, left, used.frozen, options), partial(fit_sites, sites + left)):
        holder[0].register_load_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]
    return holder[0]


def _block_for(conv: Any, options: dict[str, Any]) -> DiverseBranchBlock:
    return DiverseBranchBlock(**geometry(conv), device=conv.weight.device, dtype=conv.weight.dtype, **options)


def _restore_blocks(
    left: list[Site], frozen: set[str], options: dict[str, Any], model: nn.Module, state: State, prefix: str, *_: Any
) -> None:
    """A checkpoint of an earlier release may have a block where a Conv is now left, as it saw fewer reads."""
    holder, modules = nn.Sequential(model), dict(model.named_modules())
    for site in left:
        conv = modules.get(site.block)
        if isinstance(conv, CONVS) and any(key.startswith(f"{prefix}{site.block}.branches.") for key in state):
            block = _block_for(conv, options)
            _freeze_as(block, holder, f"0.{site.block}", site.norm and f"0.{site.norm}", frozen)
            swap(model, {conv: block})


def _plain_convs(holder: nn.Module) -> dict[str, Any]:
    blocks = (module for module in holder.modules() if isinstance(module, DiverseBranchBlock))
    in_blocks, found = {part for block in blocks for part in block.modules()}, {}
    for name, conv in holder.named_modules():
        if not isinstance(conv, CONVS) or conv in in_blocks or not all(1 < size < 7 for size in conv.kernel_size):
            continue
        if type(conv) not in CONVS or has_hooks(conv):
            log.warning("Left '%s' as it is: a subclass of a Conv, or a hook, may compute anything.", name[2:])
        else:
            found[name] = conv
    return found


def _freeze_as(block: DiverseBranchBlock, holder: nn.Module, name: str, follower: str | None, frozen: set[str]) -> None:
    """The block learns if the Conv did, and its statistics move if those of the BatchNorms beside the Conv did."""
    conv: Any = holder.get_submodule(name)
    if follower:
        beside = {follower: holder.get_submodule(follower)}
    else:
        parent = name.rpartition(".")[0]
        beside = {f"{parent}.{key}".lstrip("."): child for key, child in holder.get_submodule(parent).named_children()}
    norms = {key: child for key, child in beside.items() if isinstance(child, NORMS)}
    if norms.keys() & frozen or any("FrozenBatchNorm" in type(child).__name__ for child in beside.values()):
        live = (module for module in block.modules() if isinstance(module, NORMS))
        swap(block, {each: FixedNorm(each.num_features).to(conv.weight.device, conv.weight.dtype) for each in live})
    block.train(conv.training).requires_grad_(conv.weight.requires_grad)
    for own in (module for module in block.modules() if isinstance(module, NORMS) and norms):
        own.train(all(norm.training for norm in norms.values()))


def _take_over(block: DiverseBranchBlock, conv: Any, norm: Any) -> None:
    if "kxk" not in block.kinds or not isinstance(block.norm, nn.Identity):
        raise ValueError(
            "keeping the weights needs a kxk branch to hold them, and a BatchNorm in each branch; "
            "pass keep_weights=False to start afresh"
        )
    branches: list[Any] = list(block.branches)
    for branch in branches:
        nn.init.zeros_(branch[-1].weight)
    _, layers, at = main_branch(block)
    layers[at].weight, layers[at].bias = conv.weight, conv.bias
    del layers[-1]  # without a BatchNorm of the model's own, normalising would change what it computes
    if norm:
        plain = copy.copy(norm)
        plain.__class__, plain._modules = block.family.norm, {}
        layers.append(plain)
