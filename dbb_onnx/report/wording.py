"""The sentences of a report, which the terminal and the page share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from dbb_onnx.report.record import Change, Comparison, NearMiss, Report, Tuning, Verification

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


def headline(report: Report) -> str:
    if not report.changes:
        return "Nothing is left to merge." if report.is_dry_run else "Found nothing to merge."
    merge, make = ("Would merge", "make") if report.is_dry_run else ("Merged", "made")
    folds = len(report.changes) - report.blocks
    if not report.blocks:
        return f"{'Would make' if report.is_dry_run else 'Made'} {many(folds, 'fold')}; there is no block to merge."
    return f"{merge} {many(report.blocks, 'block')}" + (f" and {make} {many(folds, 'other fold')}." if folds else ".")


def figures(report: Report) -> list[tuple[str, int, int]]:
    labels = {"nodes": "Nodes", "convs": "Convs", "parameters": "Parameters", "multiply_adds": "Multiply-adds"}
    if report.after.file_bytes is not None:
        labels["file_bytes"] = "File size (bytes)"
    return [(label, getattr(report.before, key), getattr(report.after, key)) for key, label in labels.items()]


def remarks(report: Report) -> list[Line]:
    lines = []
    if report.assumed_shapes:
        lines.append(f"Multiply-adds are for {_shapes(report.assumed_shapes)}; symbolic sizes stay symbolic.")
    for label, names in (("operators", report.new_operators), ("kernel sizes", report.new_kernels)):
        lines += [f"New {label}: {', '.join(names)}."] if names else []
    return [*map(Line, lines), *(_tuning(report.tuning) if report.tuning else ())]


def spelled_shapes(shapes: dict[str, list[int]]) -> list[str]:
    """As `--input-shape` takes them."""
    return [f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()]


def _shapes(shapes: dict[str, list[int]]) -> str:
    words = spelled_shapes(shapes)
    return " ".join(words[:3]) + " ..." * (len(words) > 3)


def _tuning(tuning: Tuning) -> list[Line]:
    target = (
        f"{tuning.provider.upper()} with {many(tuning.threads, 'thread') if tuning.threads else 'the default threads'}"
    )
    lines = [Line(f"Tuned for {target}: no alternative was kept, so this is the default output.")]
    if tuning.choices:
        choices = ", ".join(f"{choice.name} ({choice.speedup:.2f}x)" for choice in tuning.choices)
        lines = [
            Line(f"Tuned for {target}: {tuning.speedup:.2f}x as fast as the default output, by {choices}.", "good")
        ]
    if tuning.fixed_shapes:
        lines.append(Line(f"The tuned model runs only at {_shapes(tuning.fixed_shapes)}.", "warning"))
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


def means(group: Sequence[Change]) -> str:
    """How a group of changes is made, and what it saves."""
    first, saved = group[0], sum(change.multiply_adds_saved for change in group)
    how = (
        f"transform{'s' * (len(first.transforms) > 1)} {', '.join(first.transforms)}"
        if first.transforms
        else ", ".join(first.passes)
    )
    return how + (f"; {abs(saved):,} {'fewer' if saved > 0 else 'more'} multiply-adds" if saved else "")


def by_reason(misses: Iterable[NearMiss]) -> list[list[NearMiss]]:
    return _grouped(misses, lambda miss: (miss.reason, miss.remedy))


def left(group: Sequence[NearMiss]) -> str:
    first = group[0]
    detail, remedy = first.detail and f" ({first.detail})", first.remedy and f"; {first.remedy}"
    return f"Left {some([miss.node for miss in group])}: {first.reason}{detail}{remedy}."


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
        error = f"largest error {comparison.error:.1e} of the output's range"
        lines.append(Line(f"Verified {what} on {provider}: {'; '.join([error, *comparison.notes])}.", "good"))
    for names, reason in _reasons(comparison.not_compared):
        what = some(names) if comparison.compared or comparison.mismatches else "the whole model"
        lines.append(Line(f"Did not compare {what} on {provider}: {reason}.", "warning"))
    return lines


def _reasons(by_name: dict[str, str]) -> list[tuple[list[str], str]]:
    return [(names, by_name[names[0]]) for names in _grouped(by_name, by_name.get)]
