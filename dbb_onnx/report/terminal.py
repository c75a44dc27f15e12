"""A report as text. Everything that may come from a model goes through `plain`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dbb_onnx.report import wording
from dbb_onnx.report.record import Change, Latency, Report, Verification
from dbb_onnx.report.wording import Line

MOST_LINES = 12
STYLES = {"note": "", "good": "green", "warning": "yellow", "bad": "red"}


def plain(text: str, style: str = "") -> Text:
    """Text that is neither markup nor, with its control characters spelled out, an escape sequence."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def _say_all(console: Console, lines: Sequence[Line], most: int | None = MOST_LINES) -> None:
    for line in lines[:most]:
        say(console, line.text, STYLES[line.tone])
    if most and len(lines) > most:
        say(console, f"... and {len(lines) - most} more.")


def _table(label: str, *figures: str) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    return Table(Column(label, overflow="fold"), *columns, box=None, pad_edge=False)


def _print_figures(console: Console, report: Report, verbose: bool = False) -> None:
    table = _table("", "before", "after")
    for label, before, after in wording.figures(report):
        table.add_row(label, f"{before:,}", f"{after:,}")
    rows = [(op, before, after) for op, before, after in wording.operators(report) if verbose or before != after]
    shown = rows if verbose else rows[:MOST_LINES]
    if rest := rows[len(shown) :]:
        shown.append((wording.many(len(rest), "other"), sum(row[1] for row in rest), sum(row[2] for row in rest)))
    if shown:
        table.add_row("Operators" if verbose else "Operators that changed")
    for op, before, after in shown:
        table.add_row(plain(f"  {op}"), f"{before:,}", f"{after:,}")
    console.print(table)
    _say_all(console, wording.remarks(report), most=None)


def print_summary(console: Console, report: Report) -> None:
    say(console, wording.headline(report), "bold")
    _say_all(console, wording.work(report))
    _print_figures(console, report)
    mendable = wording.by_reason(miss for miss in report.near_misses if miss.remedy)
    _say_all(console, [Line(wording.left(group), "warning") for group in mendable])
    _say_all(console, wording.checks(report.verification) or [Line("Not verified.", "warning")])


def print_inspection(console: Console, report: Report, verbose: bool) -> None:
    say(console, wording.headline(report), "bold")
    _say_all(console, wording.work(report))
    for changes in [[change] for change in report.changes] if verbose else wording.alike(report.changes):
        _print_changes(console, changes)
    groups = [[miss] for miss in report.near_misses] if verbose else wording.by_reason(report.near_misses)
    _say_all(console, [Line(wording.left(group), "warning") for group in groups], most=None)
    _print_figures(console, report, verbose)


def _print_changes(console: Console, changes: Sequence[Change]) -> None:
    say(console, f"{wording.some([change.name for change in changes])}: {wording.title(changes[0])}", "cyan")
    paths = [" > ".join(steps) or "identity" for steps in wording.branches(changes[0])]
    for path in dict.fromkeys(paths):
        say(console, f"    {path}" + (f" ({paths.count(path)} times)" if paths.count(path) > 1 else ""))
    say(console, f"    {wording.means(changes)}", "dim")


def print_verification(console: Console, verification: Verification) -> None:
    _say_all(console, wording.checks(verification))


def print_latencies(console: Console, latencies: list[Latency]) -> None:
    table = _table("model", "median ms", "middle half", "speed-up", "runs")
    for each in latencies:
        spread = f"{each.lower_quartile:.3f} - {each.upper_quartile:.3f}"
        table.add_row(plain(each.model), f"{each.median:.3f}", spread, f"{each.speedup:.2f}x", str(each.runs))
    console.print(table)
