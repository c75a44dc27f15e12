"""The sentences of a report, which the terminal and the page share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from dbb_onnx.report.record import Change, Comparison, NearMiss, Record, Tuning, Verification

T = TypeVar("T")
MOST_STEPS = 12


class Line(NamedTuple):
    text: str
    tone: Literal["note", "good", "warning", "bad"] = "note"


def many(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    return f"'{names[0]}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def headline(report: Record) -> str:
    merge, make, clean = ("merge", "make", "clean up") if report.is_dry_run else ("merged", "made", "cleaned up")
    before, after, folds = report.before.nodes, report.after.nodes, len(report.changes) - report.blocks
    deeds = [f"{merge} {many(report.blocks, 'block')}"] if report.blocks else []
    deeds += [f"{make} {many(folds, 'other fold' if deeds else 'fold')}"] if folds else []
    if report.tidied or (after < before and not deeds):  # dead nodes go without a pass
        deeds.append(f"{clean} the graph")
    if not deeds:
        return "Nothing is left to merge or clean up." if report.is_dry_run else "Found nothing to merge or clean up."
    done = " and ".join(filter(None, [", ".join(deeds[:-1]), deeds[-1]]))
    nodes = f", from {many(before, 'node')} to {after:,}" if before != after else ""
    return f"{f'Would {done}' if report.is_dry_run else done.capitalize()}{nodes}."


def work(report: Record) -> list[Line]:
    """What the headline's folds and clean-ups were."""
    folds = Counter(name for change in report.changes if not change.is_block for name in change.passes)
    lines = []
    for label, by_pass in (("Folds", folds), ("Clean-ups", Counter(report.tidied))):
        if deeds := Counter(report.deeds[name] for name in by_pass.elements()):  # two passes can share a deed
            tally = ", ".join(f"{deed} ({number:,})" for deed, number in deeds.most_common())
            lines.append(Line(f"{label}: {tally}."))
    return lines


def operators(report: Record) -> list[tuple[str, int, int]]:
    """Each operator with its nodes before and after, the largest change first."""
    before, after = report.before.operator_counts, report.after.operator_counts
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in before | after]
    return sorted(rows, key=lambda row: (-abs(row[1] - row[2]), -row[2], row[0]))


def figures(report: Record) -> list[tuple[str, int, int]]:
    labels = {"nodes": "Nodes", "convs": "Convs", "parameters": "Parameters", "multiply_adds": "Multiply-adds"}
    if report.after.file_bytes is not None:
        labels["file_bytes"] = "File size (bytes)"
    return [(label, getattr(report.before, key), getattr(report.after, key)) for key, label in labels.items()]


def remarks(report: Record) -> list[Line]:
    lines = [f"Target: {report.target}.", *report.conversions]
    if shapes := spelled_shapes(report.assumed_shapes):
        shown = " ".join(shapes[:3]) + (" ..." if len(shapes) > 3 else "")
        lines.append(f"Multiply-adds are for {shown}; symbolic sizes stay symbolic.")
    for label, names in (("operators", report.new_operators), ("kernel sizes", report.new_kernels)):
        lines += [f"New {label}: {', '.join(names)}."] if names else []
    return [*map(Line, lines), *(_tuning(report.tuning) if report.tuning else ())]


def spelled_shapes(shapes: dict[str, list[int]]) -> list[str]:
    """As `--input-shape` takes them."""
    return [f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()]


def _tuning(tuning: Tuning) -> list[Line]:
    threads = many(tuning.threads, "thread") if tuning.threads else "the default threads"
    outcome = "no alternative was kept, so this is the default output"
    if choices := ", ".join(f"{choice.name} ({choice.speedup:.2f}x)" for choice in tuning.choices):
        outcome = f"{tuning.speedup:.2f}x as fast as the default output, by {choices}"
    lines = [Line(f"Tuned for {tuning.provider.upper()} with {threads}: {outcome}.", "good" if choices else "note")]
    return lines + [Line(f"While tuning, {note}.", "warning") for note in tuning.notes]


def branches(change: Change) -> list[tuple[str, ...]]:
    return [branch.steps for branch in change.anatomy.branches] if change.anatomy and change.anatomy.join else []


def steps_before(change: Change) -> tuple[str, ...]:
    """Of a change that has no branches."""
    steps = (change.anatomy and change.anatomy.branches[0].steps) or change.before
    return steps if len(steps) <= MOST_STEPS else (*steps[: MOST_STEPS - 1], "...")


def alike(changes: Iterable[Change]) -> list[list[Change]]:
    """Changes that differ only in their names, channels and weights."""
    return _grouped(changes, lambda change: (change.after, *(branches(change) or [steps_before(change)])))


def title(change: Change) -> str:
    before = f"{len(branches(change))} branches" if branches(change) else ", ".join(steps_before(change))
    return f"{before} -> {', '.join(change.after[:MOST_STEPS])}"


def means(group: Sequence[Change], report: Record) -> str:
    """How a group of changes is made, and what it saves."""
    first, saved = group[0], sum(change.multiply_adds_saved for change in group)
    deeds = [f"{report.deeds[numeral]} (transform {numeral})" for numeral in first.transforms]
    how = ", ".join(deeds or [report.deeds[name] for name in first.passes])
    return how + (f"; {abs(saved):,} {'fewer' if saved > 0 else 'more'} multiply-adds" if saved else "")


def by_reason(misses: Iterable[NearMiss]) -> list[list[NearMiss]]:
    return _grouped(misses, lambda miss: (miss.reason, miss.remedy))


def left(group: Sequence[NearMiss]) -> str:
    first = group[0]
    whose = "" if all(miss.detail == first.detail for miss in group) else "for the first, "
    detail, remedy = first.detail and f" ({whose}{first.detail})", first.remedy and f"; {first.remedy}"
    nodes = f"{first.op} {some([miss.node for miss in group])}".lstrip()
    return f"Left {nodes}: {first.reason}{detail}{remedy}."


def turned_down(report: Record) -> list[Line]:
    groups = _grouped(report.turned_down, lambda each: (each.passes, each.reason))
    return [
        Line(f"Turned down {group[0].passes} at {some([each.node for each in group])}: {group[0].reason}.")
        for group in groups
    ]


def checks(verification: Verification | None) -> list[Line]:
    if verification is None:
        return []
    lines = []
    if passed := verification.regions_checked - len({fault.tensor for fault in verification.faults}):
        against = "its replacement" if passed == 1 else "their replacements"
        lines.append(Line(f"Verified {many(passed, 'region')} against {against}.", "good"))
    for names, reason in _reasons(verification.regions_not_checked):
        lines.append(Line(f"Did not check the region of {some(names)}: {reason}.", "warning"))
    for fault in verification.faults:
        lines.append(
            Line(f"A rewrite was wrong and was left out, which is a fault in {fault.culprit}: {fault}.", "bad")
        )
    return lines + [line for comparison in verification.comparisons for line in _comparison(comparison)]


def _comparison(comparison: Comparison) -> list[Line]:
    provider, lines = comparison.provider.upper(), [Line(f"{mismatch}.", "bad") for mismatch in comparison.mismatches]
    if comparison.compared and not lines:
        what = some(comparison.compared) if comparison.not_compared else "the whole model"
        what += " in part" if comparison.gaps else ""
        error = (
            f"largest error {comparison.error:.1e} of the output's range, at a tolerance of {comparison.tolerance:.1e}"
        )
        lines.append(Line(f"Verified {what} on {provider}: {'; '.join([error, *comparison.notes])}.", "good"))
    elif comparison.notes:
        lines.append(Line(f"On {provider}, {'; '.join(comparison.notes)}.", "warning"))
    for names, reason in _reasons(comparison.not_compared):
        what = some(names) if comparison.compared or comparison.mismatches else "the whole model"
        lines.append(Line(f"Did not compare {what} on {provider}: {reason}.", "warning"))
    return lines + [Line(f"The comparison on {provider} left out {gap}.", "warning") for gap in comparison.gaps]


def _reasons(by_name: dict[str, str]) -> list[tuple[list[str], str]]:
    return [(names, by_name[names[0]]) for names in _grouped(by_name, by_name.get)]
