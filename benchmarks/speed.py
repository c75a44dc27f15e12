"""How fast the outputs are, and the tool, beside the peers. Run `python -m benchmarks.speed --help`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure

import dbb_onnx
from benchmarks import networks
from benchmarks.processes import OPTIMIZE, PEERS, RIVALS, peer, usage
from dbb_onnx.checks.timing import Stopwatch, race
from dbb_onnx.files.reading import open_model
from dbb_onnx.runtime import RunError

VERIFIED, UNVERIFIED = "verified", "unverified"
REPEATED_UNDER = 3.0  # seconds; quicker tools count with the best of two runs


class Row(NamedTuple):
    """Each figure but the first says how many times as fast dbb-onnx or its output is."""

    milliseconds: float  # the input's
    default: float  # over the fastest of the input and the rivals' outputs
    tuned: float  # likewise
    tuned_over_hand: float | None
    verified: float  # the tool over the quicker rival
    unverified: float
    over_onnxoptimizer: float | None  # unverified
    chosen: str


HEADINGS = ("Input, ms", "Default", "Tuned", "Tuned over hand", "Tool", "Tool, unverified", "Over onnxoptimizer")


def tool_seconds(model: Path, outputs: dict[str, Path], timeout: float, peers: str) -> dict[str, float]:
    """Of each whole process. A tool that fails or takes too long is left out."""
    commands = {VERIFIED: OPTIMIZE, UNVERIFIED: [*OPTIMIZE, "--no-verify"]} | {
        name: peer(name, peers) for name in PEERS
    }
    seconds: dict[str, float] = {}
    for turn in range(2):
        for tool, command in commands.items():
            is_due = turn == 0 or seconds.get(tool, timeout) < REPEATED_UNDER
            if is_due and (used := usage([*command, model, outputs[tool]], timeout)):
                seconds[tool] = min(used.seconds, seconds.get(tool, timeout))
    return seconds


def measure(
    model: Path, hand: Path | None, folder: Path, stopwatch: Stopwatch, budget: float, timeout: float, peers: str
) -> Row:
    outputs = {tool: folder / f"{model.stem}.{tool}.onnx" for tool in (VERIFIED, UNVERIFIED, *PEERS, "tuned")}
    seconds = tool_seconds(model, outputs, timeout, peers)
    given = networks.data_for(model)
    options = {
        "providers": [stopwatch.provider],
        "threads": stopwatch.deployment.threads,
        "tune_seconds": budget,
        "inputs": given,
    }
    tuning = dbb_onnx.optimize(model, outputs["tuned"], tune=True, **options).report.tuning

    runners = {"input": networks.first_runner(stopwatch, model)}
    feed, files = stopwatch.feed, {tool: outputs[tool] for tool in (VERIFIED, "tuned", *seconds.keys() & RIVALS)}
    for label, path in (files | ({"hand": hand} if hand else {})).items():
        try:
            runners[label] = stopwatch.runner(*open_model(path), [feed])
        except RunError:
            if label not in RIVALS:
                raise
    times = dict(zip(runners, race([*runners.values()], 3).T, strict=True))

    def over(label: str, others: Sequence[str]) -> float:
        return min(float(np.median(times[other] / times[label])) for other in others if other in times)

    rival = min(seconds.get(tool, timeout) for tool in RIVALS)
    return Row(
        1000 * float(np.median(times["input"])),
        over(VERIFIED, ["input", *RIVALS]),
        over("tuned", ["input", *RIVALS]),
        over("tuned", ["hand"]) if hand else None,
        rival / seconds[VERIFIED],
        rival / seconds[UNVERIFIED],
        seconds["onnxoptimizer"] / seconds[UNVERIFIED] if "onnxoptimizer" in seconds else None,
        ", ".join(choice.name for choice in tuning.choices),
    )


def table(rows: dict[str, Row]) -> str:
    columns = [
        [value for value in column if value] for column in zip(*(row[1:-1] for row in rows.values()), strict=True)
    ]
    summaries = {"**Geometric mean**": geometric_mean, "**Worst**": min}
    cells = {name: [f"{row.milliseconds:.3g}", *row[1:]] for name, row in rows.items()}
    cells |= {
        name: ["", *(summary(each) if each else None for each in columns), ""] for name, summary in summaries.items()
    }
    lines = [["Network", *HEADINGS, "Tuning chose"], ["---", *["---:"] * len(HEADINGS), "---"]]
    lines += [
        [name, *(f"{each:.2f}" if isinstance(each, float) else each or "" for each in row)]
        for name, row in cells.items()
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(7, 0.9 + 0.42 * len(rows)), layout="constrained")
    axes, places = figure.add_subplot(), np.arange(len(rows))
    for shift, field, colour in ((-0.2, "default", "#2563a8"), (0.2, "tuned", "#d9822b")):
        bars = axes.barh(places + shift, [getattr(row, field) for row in rows.values()], 0.4, color=colour, label=field)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.set_yticks(places, list(rows))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed of dbb-onnx's output over the best other optimizer's")
    axes.legend(frameon=False, loc="lower right")
    return figure


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--provider", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--threads", type=click.IntRange(0), default=1)
@click.option("--batch", type=click.IntRange(1), default=1, help="Of the networks that are exported.")
@click.option("--tune-seconds", type=float, default=10.0)
@click.option("--timeout", type=float, default=60.0, help="Seconds that a tool may take.")
@click.option(
    "--peers", default=sys.executable, help="The Python of an environment that has the peers, and no PyTorch."
)
def main(
    models: tuple[str, ...],
    folder: Path,
    provider: str,
    threads: int,
    batch: int,
    tune_seconds: float,
    timeout: float,
    peers: str,
) -> None:
    """Write speed.md, speed.json and speed.svg to the folder.

    MODELS are ONNX files, each timed on the .npz file of its name if there is one, or networks to export: dbb_ and
    a name from models/, or one of timm's. Add .dynamo to a network's name for torch.export. The default is the networks
    with blocks.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rows = {}
    for name in models or networks.WITH_BLOCKS:
        model, hand = networks.found(name, folder, batch)
        label = Path(name).name.removesuffix(".onnx")
        with Stopwatch(provider, threads=threads) as stopwatch:
            rows[label] = measure(model, hand, folder, stopwatch, tune_seconds, timeout, peers)
        click.echo(table(rows).splitlines()[-3])
        (folder / "speed.md").write_text(table(rows))
        (folder / "speed.json").write_text(json.dumps(rows))
    chart(rows).savefig(folder / "speed.svg", metadata={"Date": None})
    click.echo("\n".join(table(rows).splitlines()[-2:]))


if __name__ == "__main__":
    main()
