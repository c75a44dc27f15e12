"""The passes in order, and the choice among them. `driver` runs them."""

from collections.abc import Collection
from difflib import get_close_matches
from pkgutil import resolve_name

from dbb_onnx.errors import InputError
from dbb_onnx.passes.base import Pass

# Modules of `dbb_onnx.passes`. Where several passes know one operator, the first that matches is used.
_ORDER = (
    "ring:PASS",
    "conv_bn:PASS",
    "branch_add:PASS",
    "kernels:SEQUENCE",
    "depth_concat:PASS",
    "average_pool:PASS",
    "kernels:MULTI_SCALE",
    "padding:PASS",
    "slicing:PASS",
    "assignment:PASS",
    "tables:PASS",
    "conv_as_matrix:PASS",
    "transpose:PASS",
    "reshape:PASS",
    "kernels:FOLD_FORWARD",
    "channel_order:PASS",
    "space_to_depth:PASS",
    "prune_channels:PASS",
    "zero_weights:PASS",
    "through_concat:PASS",
    "siblings:PASS",
    "carry_affine:PASS",
    "resample:POOL_FIRST",
    "resample:UPSAMPLE_LAST",
    "hard_swish:PASS",
    "kernels:BORDER_TERM",
    "remove_dead:PASS",
    "remove_identity:PASS",
    "fold_constants:PASS",
    "declarations:STORE",
    "inline_if:PASS",
    "loop_products:PASS",
    "share:PASS",
    "no_ops:PASS",
    "join_views:PASS",
    "join_slices:PASS",
    "cancel_transposes:PASS",
    "fold_sizes:PASS",
    "gemm:PASS",
    "declarations:ANNOTATE",
)
PASSES: tuple[Pass, ...] = tuple(resolve_name(f"dbb_onnx.passes.{name}") for name in _ORDER)


def select(
    only: Collection[str] = (), skip: Collection[str] = (), extra: Collection[str] = (), preset: str = "all"
) -> list[Pass]:
    if preset not in ("all", "blocks"):
        raise InputError(f"There is no preset named '{preset}'; choose all or blocks.")
    names = [each.name for each in PASSES]
    for name in (*only, *skip, *extra):
        if name not in names:
            hint = "".join(f"did you mean '{match}'? " for match in get_close_matches(name, names, 1))
            raise InputError(f"There is no pass named '{name}'; {hint}`dbb-onnx passes` lists them.")
    usual = [each.name for each in PASSES if each.default and not (preset == "blocks" and each.beyond_blocks)]
    chosen = {*(only or usual), *extra} - set(skip)
    return [each for each in PASSES if each.name in chosen]
