"""The passes in order. `options` chooses among them, and `driver` runs them."""

from pkgutil import resolve_name

from dbb_onnx.passes.base import Pass
from dbb_onnx.targets import TARGETS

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
    "cleanup.leaky_relu:PASS",
    "blocks.kernels:BORDER_TERM",
    "cleanup.remove_dead:PASS",
    "cleanup.remove_copies:PASS",
    "cleanup.fold_constants:PASS",
    "cleanup.declarations:STORE",
    "cleanup.inline_if:PASS",
    "cleanup.loop_products:PASS",
    "cleanup.share:PASS",
    "cleanup.share_masks:PASS",
    "cleanup.open_sequences:PASS",
    "cleanup.remove_neutral:PASS",
    "cleanup.join_views:PASS",
    "cleanup.join_slices:PASS",
    "cleanup.undo_concat:PASS",
    "cleanup.cancel_transposes:PASS",
    "cleanup.fold_sizes:PASS",
    "cleanup.declarations:ANNOTATE",
)
SIMPLIFICATIONS: list[Pass] = [resolve_name(f"dbb_onnx.passes.{name}") for name in _ORDER]
LOWERINGS = {each.name: each for target in TARGETS.values() for each in target.lowerings}
PASSES = [*SIMPLIFICATIONS, *LOWERINGS.values()]
