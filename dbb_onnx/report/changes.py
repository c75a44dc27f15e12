"""Apply rewrites and write down what they did."""

from collections.abc import Iterable, Sequence

from dbb_onnx.graph.builder import FILTER_OPS
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.report.captions import caption
from dbb_onnx.report.census import multiply_adds
from dbb_onnx.report.record import Change, Report

TRANSFORMS = {
    "conv-bn": "I",
    "branch-add": "II",
    "sequence": "III",
    "depth-concat": "IV",
    "average-pool": "V",
    "multi-scale": "VI",
}


def apply_and_record(graph: Graph, rewrites: Sequence[Rewrite], report: Report) -> None:
    old = [node for rewrite in rewrites for node in rewrite.replaced]
    work, captions = {node: multiply_adds(node) for node in old}, {node: caption(node) for node in old}
    counts = [_joins_and_filters(rewrite.replaced) for rewrite in rewrites]
    for rewrite, before, (added, removed) in zip(rewrites, counts, graph.apply(rewrites), strict=True):
        names = tuple(node.label for node in added)
        report.replacements |= dict.fromkeys((node.label for node in removed), names)
        if [node.op for node in added] == ["Identity"]:  # it did nothing, and `remove-identity` takes it from here
            continue
        after = _joins_and_filters(added)
        change = Change(
            name=rewrite.name or rewrite.tensor.name,
            tensor=rewrite.tensor.name,
            is_block=before[0] > after[0] or before[1] > after[1],
            passes=tuple(sorted(rewrite.passes)),
            transforms=tuple(numeral for name, numeral in TRANSFORMS.items() if name in rewrite.passes),
            before=tuple(captions[node] for node in rewrite.replaced),
            after=tuple(map(caption, added)),
            added=names,
            multiply_adds_saved=sum(work.get(node, 0) for node in removed) - sum(map(multiply_adds, added)),
            anatomy=rewrite.anatomy,
        )
        report.changes.append(change)


def _joins_and_filters(nodes: Iterable[Node]) -> tuple[int, int]:
    nodes = list(nodes)
    joins = [node for node in nodes if node.op in ("Add", "Sub", "Sum", "Mean", "Concat")]
    return sum(max(0, sum(t.is_data for t in node.inputs) - 1) for node in joins), sum(
        node.op in FILTER_OPS for node in nodes
    )


def record_removals(graph: Graph, report: Report) -> None:
    """Nodes that went without a replacement: dead, constant, or doing nothing."""
    for node in graph.removed:
        report.replacements.setdefault(node.label, ())


def settle_replacements(report: Report) -> None:
    """A replacement may have been replaced in turn. Leave the input's nodes, each with the output's."""
    final: dict[str, tuple[str, ...]] = {}
    for name, added in reversed(report.replacements.items()):
        final[name] = tuple(dict.fromkeys(last for each in added for last in final.get(each, (each,))))
    ours = {name for added in report.replacements.values() for name in added}
    report.replacements = {name: final[name] for name in report.replacements if name not in ours}
