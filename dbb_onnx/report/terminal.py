"""A report as text. Everything that may come from a model goes through `plain`."""

import os
from collections.abc import Sequence
from typing import Any

import click

from dbb_onnx.report import wording
from dbb_onnx.report.record import Change, Latency, Record, Verification
from dbb_onnx.report.wording import Line

MOST_LINES = 12
COLOURS = {"note": None, "good": "green", "warning": "yellow", "bad": "red"}


def plain(text: str) -> str:
    """With its control characters spelled out, so that it holds no escape sequence."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str, **options: Any) -> None:
    """The options are `click.secho`'s."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    click.secho(plain(text), color=False if is_plain else None, **options)


def _say_all(lines: Sequence[Line], most: int | None = MOST_LINES) -> None:
    for line in lines[:most]:
        say(line.text, fg=COLOURS[line.tone])
    if most and len(lines) > most:
        say(f"... and {len(lines) - most} more.")


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Each row is a label and its figures, and the first holds the headings."""
    widths = [max(len(plain(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for number, (label, *figures) in enumerate(rows):
        cells = [plain(label).ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        say("  ".join(cells).rstrip(), bold=number == 0)


def _print_figures(report: Record, verbose: bool = False) -> None:
    table = [("", "before", "after")]
    table += [(label, f"{before:,}", f"{after:,}") for label, before, after in wording.figures(report)]
    rows = [(op, before, after) for op, before, after in wording.operators(report) if verbose or before != after]
    shown = rows if verbose else rows[:MOST_LINES]
    if rest := rows[len(shown) :]:
        shown.append((wording.many(len(rest), "other"), sum(row[1] for row in rest), sum(row[2] for row in rest)))
    if shown:
        table.append(("Operators" if verbose else "Operators that changed", "", ""))
    _print_table(table + [(f"  {op}", f"{before:,}", f"{after:,}") for op, before, after in shown])
    _say_all(wording.remarks(report), most=None)


def print_summary(report: Record) -> None:
    say(wording.headline(report), bold=True)
    _say_all(wording.work(report))
    _print_figures(report)
    mendable = wording.by_reason(miss for miss in report.near_misses if miss.remedy)
    _say_all([Line(wording.left(group), "warning") for group in mendable])
    _say_all(wording.checks(report.verification) or [Line("Not verified.", "warning")])


def print_inspection(report: Record, verbose: bool) -> None:
    say(wording.headline(report), bold=True)
    _say_all(wording.work(report))
    for changes in [[change] for change in report.changes] if verbose else wording.alike(report.changes):
        _print_changes(changes, report)
    groups = [[miss] for miss in report.near_misses] if verbose else wording.by_reason(report.near_misses)
    _say_all([Line(wording.left(group), "warning") for group in groups], most=None)
    _say_all(wording.turned_down(report) if verbose else [], most=None)
    _print_figures(report, verbose)


def _print_changes(changes: Sequence[Change], report: Record) -> None:
    say(f"{wording.some([change.name for change in changes])}: {wording.title(changes[0])}", fg="cyan")
    paths = [" > ".join(steps) or "identity" for steps in wording.branches(changes[0])]
    for path in dict.fromkeys(paths):
        say(f"    {path}" + (f" ({paths.count(path)} times)" if paths.count(path) > 1 else ""))
    say(f"    {wording.means(changes, report)}", dim=True)


def print_verification(verification: Verification) -> None:
    _say_all(wording.checks(verification))


def print_latencies(latencies: list[Latency]) -> None:
    table = [("model", "median ms", "middle half", "speed-up", "runs")]
    for each in latencies:
        spread = f"{each.lower_quartile:.3f} - {each.upper_quartile:.3f}"
        table.append((each.model, f"{each.median:.3f}", spread, f"{each.speedup:.2f}x", str(each.runs)))
    _print_table(table)
