"""The passes in order, and the choice among them. `driver` runs them."""

from collections.abc import Collection
from difflib import get_close_matches
from pkgutil import resolve_name

from dbb_onnx.errors import InputError
from dbb_onnx.graph.target import Target
from dbb_onnx.passes.base import Pass
from dbb_onnx.targets import DEFAULT, TARGETS

# Modules of `dbb_onnx.passes`. Where several passes know one operator, the first that matches is used.
_ORDER = (
    "blocks.ring:PASS",
    "blocks.conv_bn:PASS",
    "blocks.branch_add:PASS",
    "blocks.kernels:SEQUENCE",
    "blocks.depth_concat:PASS",
    "blocks.average_pool:PASS",
    "blocks.kernels:MULTI_SCALE",
    "blocks.across_pads:PASS",
    "blocks.across_slices:PASS",
    "blocks.assignment:PASS",
    "blocks.tables:PASS",
    "blocks.conv_as_matrix:PASS",
    "blocks.across_transposes:PASS",
    "blocks.across_reshapes:PASS",
    "blocks.kernels:FOLD_FORWARD",
    "folds.channel_order:PASS",
    "folds.space_to_depth:PASS",
    "folds.prune_channels:PASS",
    "folds.zero_weights:PASS",
    "folds.through_concat:PASS",
    "folds.siblings:PASS",
    "folds.carry_affine:PASS",
    "folds.resample:POOL_FIRST",
    "folds.resample:UPSAMPLE_LAST",
    "blocks.kernels:BORDER_TERM",
    "cleanup.remove_dead:PASS",
    "cleanup.remove_copies:PASS",
    "cleanup.fold_constants:PASS",
    "cleanup.declarations:STORE",
    "cleanup.inline_if:PASS",
    "cleanup.loop_products:PASS",
    "cleanup.share:PASS",
    "cleanup.remove_neutral:PASS",
    "cleanup.join_views:PASS",
    "cleanup.join_slices:PASS",
    "cleanup.cancel_transposes:PASS",
    "cleanup.fold_sizes:PASS",
    "cleanup.declarations:ANNOTATE",
)
SIMPLIFICATIONS: list[Pass] = [resolve_name(f"dbb_onnx.passes.{name}") for name in _ORDER]
_LOWERINGS = {each.name: each for target in TARGETS.values() for each in target.lowerings}
PASSES = [*SIMPLIFICATIONS, *_LOWERINGS.values()]


def select(
    only: Collection[str] = (),
    skip: Collection[str] = (),
    extra: Collection[str] = (),
    preset: str = "all",
    target: str = DEFAULT,
) -> tuple[list[Pass], Target]:
    """The simplifications to run, and the target with just the lowerings to run."""
    if target not in TARGETS:
        raise InputError(f"There is no target named '{target}'; choose one of {', '.join(TARGETS)}.")
    if preset not in ("all", "blocks"):
        raise InputError(f"There is no preset named '{preset}'; choose all or blocks.")
    names = [each.name for each in PASSES]
    for name in (*only, *skip, *extra):
        if name not in names:
            hint = "".join(f"did you mean '{match}'? " for match in get_close_matches(name, names, 1))
            raise InputError(f"There is no pass named '{name}'; {hint}`dbb-onnx passes` lists them.")
    own = {each.name: each for each in TARGETS[target].lowerings}
    usual = (each for each in (*SIMPLIFICATIONS, *own.values()) if each.default)
    usual_names = [each.name for each in usual if not (preset == "blocks" and each.beyond_blocks)]
    chosen = {*(only or usual_names), *extra} - set(skip)
    lowerings = [each for name, each in (_LOWERINGS | own).items() if name in chosen]
    return [each for each in SIMPLIFICATIONS if each.name in chosen], TARGETS[target]._replace(lowerings=lowerings)
