"""The passes in order, and the loop that runs them until nothing changes."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import TypeAlias

import numpy as np

from dbb_onnx.algebra.size import guess, is_static
from dbb_onnx.errors import InputError
from dbb_onnx.graph.scope import ModelScope
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.merger import Merger
from dbb_onnx.merge.near_misses import near_misses
from dbb_onnx.passes import (
    average_pool,
    border_term,
    branch_add,
    carry_affine,
    channel_order,
    conv_bn,
    depth_concat,
    fold_constants,
    hard_swish,
    kernels,
    padding,
    prune_channels,
    remove_dead,
    remove_identity,
    resample,
    reshape,
    ring,
    siblings,
    slicing,
    space_to_depth,
    through_concat,
    transpose,
)
from dbb_onnx.passes.base import Pass
from dbb_onnx.report.census import count
from dbb_onnx.report.changes import apply_and_record, record_removals, settle_replacements
from dbb_onnx.report.dense_blocks import dense_blocks
from dbb_onnx.report.record import NearMiss, Report

# Where several have a rule for one operator, the first that matches is used.
PASSES = (
    ring.PASS,
    conv_bn.PASS,
    branch_add.PASS,
    kernels.SEQUENCE,
    depth_concat.PASS,
    average_pool.PASS,
    kernels.MULTI_SCALE,
    padding.PASS,
    slicing.PASS,
    transpose.PASS,
    reshape.PASS,
    kernels.FOLD_FORWARD,
    channel_order.PASS,
    space_to_depth.PASS,
    prune_channels.PASS,
    through_concat.PASS,
    siblings.PASS,
    carry_affine.PASS,
    resample.POOL_FIRST,
    resample.UPSAMPLE_LAST,
    hard_swish.PASS,
    border_term.PASS,
    remove_identity.PASS,
    fold_constants.PASS,
    remove_dead.PASS,
)
MOST_ROUNDS = 50  # every rewrite lowers the cost, so this is met only if two of them undo each other
OLDEST_OPSET = 7  # before it, operators broadcast by other rules

# Returns the rewrites that may be applied.
Check: TypeAlias = Callable[[Graph, Sequence[Rewrite]], Sequence[Rewrite]]
log = logging.getLogger("dbb_onnx")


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


class Pipeline:
    """One run over one model."""

    def __init__(
        self, passes: Sequence[Pass], check: Check | None = None, explain: bool = False, lean: float = 0.0
    ) -> None:
        self.passes, self.check, self.explain = passes, check, explain
        self.lean, self.report = lean, Report()
        self._frozen: dict[str, NearMiss | None] = {}  # tensors whose rewrite failed, which are not tried again

    def run(self, scope: ModelScope) -> Graph:
        model = scope.model
        self.report.model = scope.storage.model.name if scope.storage.model else model.graph.name or "model"
        if 0 < scope.opset < OLDEST_OPSET:
            raise InputError(
                f"The model uses opset {scope.opset}, and the oldest supported is {OLDEST_OPSET}; "
                "convert it with onnx.version_converter."
            )
        with np.errstate(all="ignore"):  # whatever is not finite is refused where it would be stored
            graph = Graph(model.graph, scope)
            for value in model.graph.input:
                if not is_static(shape := graph.tensors[value.name].fact.shape or ()):
                    self.report.assumed_shapes[value.name] = [guess(dim) for dim in shape]
            if self.explain:
                self.report.dense_blocks = dense_blocks(graph)
            self._optimize(graph)
        self.report.near_misses += filter(None, self._frozen.values())
        settle_replacements(self.report)
        return graph

    def _optimize(self, graph: Graph) -> bool:
        count(graph, self.report.before)
        changed = False
        for node in [node for node in graph.nodes if node.has_bodies]:
            changed |= graph.rewrite_bodies(node, self._optimize)
        for _ in range(MOST_ROUNDS):
            log.info("Rewriting %s nodes", f"{len(graph.nodes):,}")
            edits = sum(self._apply(graph, _proposals(each, graph)) for each in self.passes if each.propose)
            merger = Merger(graph, self.passes, self._frozen, self.explain, self.lean)
            edits += self._apply(graph, merger.rewrites()) + len(merger.refused)
            self._frozen |= merger.refused
            for each in self.passes:
                if each.tidy and (tidied := each.tidy(graph)):
                    self.report.tidied[each.name] += tidied
                    edits += tidied
            if not edits:
                break
            changed = True
            graph.infer_all()  # sizes that looked unrelated may now be seen to be equal
        else:
            log.warning(
                "The passes did not settle in %d rounds; the result is right but may not be final.", MOST_ROUNDS
            )
        self.report.near_misses += near_misses(graph, merger.planner)
        record_removals(graph, self.report)
        count(graph, self.report.after)
        return changed

    def _apply(self, graph: Graph, proposed: Iterable[Rewrite]) -> int:
        # One for each tensor; another can be proposed again in the next round.
        rewrites = list({each.tensor: each for each in proposed if each.tensor.name not in self._frozen}.values())
        if rewrites:
            accepted = self.check(graph, rewrites) if self.check else rewrites
            self._frozen |= dict.fromkeys(rewrite.tensor.name for rewrite in set(rewrites) - set(accepted))
            apply_and_record(graph, accepted, self.report)
        return len(rewrites)


def _proposals(by: Pass, graph: Graph) -> Iterator[Rewrite]:
    for rewrite in by.propose(graph) if by.propose else ():
        rewrite.passes |= {by.name}
        yield rewrite
