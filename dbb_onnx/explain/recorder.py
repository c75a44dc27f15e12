"""Write down what the driver does."""

from collections.abc import Container, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from dbb_onnx.algebra import guess, is_static
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.anatomy import anatomy
from dbb_onnx.explain.branches import SUMS
from dbb_onnx.explain.captions import caption
from dbb_onnx.explain.census import count
from dbb_onnx.explain.dense_blocks import dense_blocks
from dbb_onnx.explain.near_misses import near_misses
from dbb_onnx.graph import FILTER_OPS, Graph, Node, Rewrite
from dbb_onnx.graph.work import multiply_adds
from dbb_onnx.linear.ledger import Option
from dbb_onnx.linear.planner import Planner
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.cleanup.remove_copies import PASS as COPIES
from dbb_onnx.report.record import Anatomy, Change, TurnedDown
from dbb_onnx.report.report import Report

KERNEL_OPS = FILTER_OPS | {"AveragePool", "GlobalAveragePool"}


class _Rest(NamedTuple):
    """A graph that has settled, with what explains why."""

    graph: Graph
    planner: Planner | None
    refusals: dict[Node, Refusal]
    declined: Mapping[tuple[Node, str], str]


class Recorder:
    """`explain` adds what takes longer: the anatomy of each block, and dense blocks."""

    def __init__(self, passes: Sequence[Pass], explain: bool = False) -> None:
        self.passes, self.explain, self.report = (COPIES, *passes), explain, Report()
        self._anatomies: dict[Rewrite, Anatomy] = {}
        self._added: set[str] = set()
        self._rests: dict[str, _Rest] = {}  # for each graph

    def start(self, graph: Graph) -> None:
        model, path = graph.context.model, graph.context.storage.model
        name, self._rests = path.name if path else model.graph.name or "model", {}
        deeds = {key: each.deed or each.name for each in self.passes for key in (each.name, each.transform)}
        self.report = Report(name, graph.context.target.name, before=graph.memo(count), deeds=deeds)
        for value in (value for value in model.graph.input if value.name in graph.tensors):
            if not is_static(shape := graph.tensors[value.name].fact.shape or ()):
                self.report.assumed_shapes[value.name] = [guess(dim) for dim in shape]
        if self.explain:
            self.report.dense_blocks = dense_blocks(graph)

    def planned(self, rewrite: Rewrite, planner: Planner, option: Option) -> None:
        if self.explain:
            self._anatomies[rewrite] = anatomy(planner, option)

    def applied(self, rewrite: Rewrite, removed: Sequence[Node]) -> None:
        added = tuple(node.label for node in rewrite.nodes)
        self._added.update(added)
        self.report.replacements |= {node.label: added for node in removed if node.label not in added}
        if rewrite.tidies or all(node.op == "Identity" for node in rewrite.nodes):
            self.report.tidied.update(rewrite.passes if rewrite.tidies else [COPIES.name])
            return
        change = Change(
            name=rewrite.name or rewrite.tensor.name,
            tensor=rewrite.tensor.name,
            is_block=_is_block(rewrite.replaced, rewrite.nodes),
            passes=tuple(sorted(rewrite.passes)),
            transforms=tuple(each.transform for each in self.passes if each.transform and each.name in rewrite.passes),
            before=tuple(map(caption, rewrite.replaced)),
            after=tuple(map(caption, rewrite.nodes)),
            added=added,
            multiply_adds_saved=sum(map(multiply_adds, removed)) - sum(map(multiply_adds, rewrite.nodes)),
            anatomy=self._anatomies.pop(rewrite, None),
        )
        self.report.changes.append(change)

    def settled(
        self, graph: Graph, planner: Planner, refusals: dict[Node, Refusal], declined: Mapping[tuple[Node, str], str]
    ) -> None:
        self._rests[graph.place] = _Rest(graph, planner, refusals, declined)
        for node in graph.removed:  # what only a subgraph had needed
            if node.label not in self._added:
                self.report.replacements.setdefault(node.label, ())

    def lowered(self, graph: Graph, refusals: Mapping[Node, Refusal]) -> None:
        rest = self._rests.setdefault(graph.place, _Rest(graph, None, {}, {}))
        rest.refusals.update({**refusals, **rest.refusals})

    def finish(self, graph: Graph) -> None:
        self.report.after = count(graph)
        for own, planner, refusals, declined in self._rests.values():
            self.report.near_misses += near_misses(own, planner, refusals, self._added)
            left = (each for each in declined.items() if each[0][0].is_attached)
            self.report.turned_down += [TurnedDown(node.label, passes, why) for (node, passes), why in left]
        self.report.replacements = chained(self.report.replacements)


def _is_block(old: Sequence[Node], new: Sequence[Node]) -> bool:
    if _kernels(old) > _kernels(new) or _joins(old, SUMS) > _joins(new, SUMS):
        return True
    # A Concat that only puts slices or other Concats together joins no branches.
    has_branch = _kernels(old) > 0 and not any(node.op in ("Slice", "Split", "Gather") for node in old)
    return has_branch and _joins(old, ["Concat"]) > _joins(new, ["Concat"])


def _joins(nodes: Sequence[Node], ops: Container[str]) -> int:
    return sum(max(0, sum(tensor.is_data for tensor in node.inputs) - 1) for node in nodes if node.op in ops)


def _kernels(nodes: Sequence[Node]) -> int:
    return sum(node.op in KERNEL_OPS for node in nodes)


def joined(reports: Sequence[Report]) -> Report:
    """The reports of runs that went on from one another, as one."""
    *earlier, last = reports or [Report()]
    for report in reversed(earlier):
        last.before, last.changes, last.tidied = (
            report.before,
            report.changes + last.changes,
            report.tidied + last.tidied,
        )
        last.replacements = chained(report.replacements | last.replacements)
        last.dense_blocks = report.dense_blocks
    return last


def chained(replacements: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """A replacement may have been replaced in turn. Leave the input's nodes, each with the output's."""
    final: dict[str, tuple[str, ...]] = {}
    for added, entries in groupby(reversed(replacements.items()), itemgetter(1)):  # a rewrite's nodes share theirs
        lasts = tuple(dict.fromkeys(last for each in added for last in final.get(each, (each,))))
        final |= {name: lasts for name, _ in entries}
    ours = {name for added in set(replacements.values()) for name in added}
    return {name: final[name] for name in replacements if name not in ours}
