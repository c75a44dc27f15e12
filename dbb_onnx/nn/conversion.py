"""Replace the Convs of any model by blocks."""

import copy
import logging
from collections import Counter
from typing import Any

from torch import fx, nn

from dbb_onnx.nn.block import DiverseBranchBlock

log = logging.getLogger("dbb_onnx")


def convert(model: nn.Module, keep_weights: bool = False, **options: Any) -> nn.Module:
    """A copy of `model` in which each KxK Conv2d (1 < K < 7), with the BatchNorm after it, is a block.

    With `keep_weights`, the copy computes exactly what `model` does: the KxK branch takes over the weights, and
    the last BatchNorm of each other branch starts at zero. `options` go to each `DiverseBranchBlock`.
    """
    holder = nn.Sequential(copy.deepcopy(model))  # so that a bare Conv has a parent too
    norm_names = dict(_norms_after_convs(holder, training=True) & _norms_after_convs(holder, training=False))
    in_blocks = {
        part for block in holder.modules() if isinstance(block, DiverseBranchBlock) for part in block.modules()
    }
    replacements: dict[nn.Module, nn.Module] = {}
    for name, conv in holder.named_modules():
        if not isinstance(conv, nn.Conv2d) or conv in in_blocks or not all(1 < size < 7 for size in conv.kernel_size):
            continue
        if type(conv) is not nn.Conv2d or _has_hooks(conv):
            log.warning(
                "Left '%s' as it is: a subclass of Conv2d, or a hook, may compute anything.", name.removeprefix("0.")
            )
            continue
        norm = holder.get_submodule(norm_names[name]) if name in norm_names else None
        replacements[conv] = _block(conv, norm, keep_weights, options).train(conv.training)
        if norm is not None:
            replacements[norm] = nn.Sequential(*norm.children()) if any(norm.children()) else nn.Identity()
            replacements[norm].training = norm.training
    for name, module in list(holder.named_modules(remove_duplicate=False)):
        if module in replacements:
            holder.set_submodule(name, replacements[module])
    return holder[0]


def _block(conv: nn.Conv2d, norm: Any, keep_weights: bool, options: dict[str, Any]) -> DiverseBranchBlock:
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    geometry = {name: getattr(conv, name) for name in names}
    block = DiverseBranchBlock(**geometry, device=conv.weight.device, dtype=conv.weight.dtype, **options)
    if not keep_weights:
        return block
    if "kxk" not in block.kinds or options.get("norm_after_sum"):
        raise ValueError("keep_weights needs a kxk branch to hold the weights, and a BatchNorm in each branch")
    branches: list[Any] = list(block.branches)
    for branch in branches:
        nn.init.zeros_(branch[-1].weight)
    main = branches[block.kinds.index("kxk")]
    main[-2].weight, main[-2].bias = conv.weight, conv.bias
    if norm is None:
        del main[-1]  # normalising would change what the model computes
    else:
        main[-1] = nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name, tensor in (*norm.named_parameters(recurse=False), *norm.named_buffers(recurse=False)):
            setattr(main[-1], name, tensor)
    return block


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _norms_after_convs(model: nn.Module, training: bool) -> set[tuple[str, str]]:
    """By name, each Conv whose result goes to one BatchNorm and nowhere else, and that BatchNorm.

    The order of attributes does not tell, so each module's `forward` is traced. Where one cannot be, its
    BatchNorms stay after the blocks, which is always right.
    """
    model = copy.deepcopy(model).train(training)  # tracing runs user code, which may store what it is given
    calls: Counter[nn.Module] = Counter()
    pairs: list[tuple[str, str]] = []
    for prefix, parent in model.named_modules():
        if not any(isinstance(module, nn.Conv2d) for module in parent.modules()) or not any(parent.children()):
            continue
        try:
            nodes = _OneLevel().trace(parent).nodes
        except Exception as error:  # whatever the user's `forward` makes of a stand-in for a tensor
            log.debug("Could not trace '%s': %s", prefix, error)
            # It may step through the layers of a Sequential by itself.
            calls.update(layer for child in parent.children() if isinstance(child, nn.Sequential) for layer in child)
            continue
        names = {node: f"{prefix}.{node.target}".lstrip(".") for node in nodes if node.op == "call_module"}
        calls.update(map(model.get_submodule, names.values()))
        pairs += [
            (name, names[user])
            for node, name in names.items()
            for user in node.users
            if len(node.users) == 1 and user in names
        ]
    owners = Counter(child for parent in model.modules() for child in parent.children())
    once = {name for name, module in model.named_modules() if calls[module] == owners[module] == 1}
    return {(conv, norm) for conv, norm in pairs if {conv, norm} <= once and _is_norm(model.get_submodule(norm))}


def _is_norm(module: nn.Module) -> bool:
    """timm's BatchNormAct2d runs its children, a dropout and an activation, after normalising."""
    is_known = isinstance(module, nn.BatchNorm2d) and type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d")
    return is_known and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
