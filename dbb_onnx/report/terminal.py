"""A report as text. Everything that may come from a model goes through `plain`."""

from collections import defaultdict
from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dbb_onnx.report.record import Comparison, Latency, Report, Verification

MOST_LINES = 5


def plain(text: str, style: str = "") -> Text:
    """Text that is neither markup nor, with its control characters spelled out, an escape sequence."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def _many(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _names(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _by_reason(entries: Iterable[tuple[str, str]]) -> list[tuple[str, list[str]]]:
    grouped = defaultdict(list)
    for name, reason in entries:
        grouped[reason].append(name)
    return list(grouped.items())


def _list(console: Console, lines: list[str], style: str) -> None:
    for line in lines[:MOST_LINES]:
        say(console, line, style)
    if len(lines) > MOST_LINES:
        say(console, f"... and {len(lines) - MOST_LINES} more.", style)


def _table(label: str, *figures: str) -> Table:
    return Table(
        Column(label, overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
    )


def print_report(console: Console, report: Report) -> None:
    folds = len(report.changes) - report.blocks
    also = f" and made {_many(folds, 'other fold')}" if folds else ""
    say(console, f"Merged {_many(report.blocks, 'block')}{also}.", "bold")
    table = _table("", "before", "after")
    for label, field in (
        ("Nodes", "nodes"),
        ("Convs", "convs"),
        ("Parameters", "parameters"),
        ("Multiply-adds", "multiply_adds"),
    ):
        table.add_row(label, *(f"{getattr(counts, field):,}" for counts in (report.before, report.after)))
    console.print(table)
    if shapes := [f"{name}={','.join(map(str, shape))}" for name, shape in report.assumed_shapes.items()]:
        say(
            console,
            f"Multiply-adds are for {' '.join(shapes[:3])}{' ...' * (len(shapes) > 3)}; symbolic sizes stay symbolic.",
        )
    for label, names in (("operators", report.new_operators), ("kernel sizes", report.new_kernels)):
        if names:
            say(console, f"New {label}: {', '.join(names)}.")
    misses = _by_reason((miss.node, f"{miss.reason}; {miss.remedy}") for miss in report.near_misses if miss.remedy)
    _list(console, [f"Left {_names(nodes)}: {reason}." for reason, nodes in misses], "yellow")
    if report.verification:
        print_verification(console, report.verification)
    else:
        say(console, "Not verified.", "yellow")


def print_verification(console: Console, verification: Verification) -> None:
    if passed := verification.regions_checked - len({fault.tensor for fault in verification.faults}):
        say(
            console,
            f"Verified {_many(passed, 'region')} against {'its replacement' if passed == 1 else 'their replacements'}.",
            "green",
        )
    unchecked = _by_reason(verification.regions_not_checked.items())
    _list(console, [f"Did not check the region of {_names(names)}: {reason}." for reason, names in unchecked], "yellow")
    faults = [
        f"A rewrite was wrong and was left out, which is a fault in dbb-onnx: {fault}." for fault in verification.faults
    ]
    _list(console, faults, "red")
    for comparison in verification.comparisons:
        _print_comparison(console, comparison)


def _print_comparison(console: Console, comparison: Comparison) -> None:
    provider = comparison.provider.upper()
    if comparison.compared and not comparison.mismatches:
        what = _names(comparison.compared) if comparison.not_compared else "the whole model"
        notes = "".join(f"; {note}" for note in comparison.notes)
        say(
            console,
            f"Verified {what} on {provider}: largest error {comparison.error:.1e} of the output's range{notes}.",
            "green",
        )
    _list(console, [f"{mismatch}." for mismatch in comparison.mismatches], "red")
    for reason, names in _by_reason(comparison.not_compared.items()):
        what = _names(names) if comparison.compared or comparison.mismatches else "the whole model"
        say(console, f"Did not compare {what} on {provider}: {reason}.", "yellow")


def print_latencies(console: Console, latencies: list[Latency]) -> None:
    table = _table("model", "median ms", "middle half", "speed-up", "runs")
    for each in latencies:
        spread = f"{each.lower_quartile:.3f} - {each.upper_quartile:.3f}"
        table.add_row(plain(each.model), f"{each.median:.3f}", spread, f"{each.speedup:.2f}x", str(each.runs))
    console.print(table)
