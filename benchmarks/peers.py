"""dbb-onnx beside other optimizers: what each writes, and what each costs. Run `python -m benchmarks.peers --help`."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
import onnx
from matplotlib.figure import Figure

import dbb_onnx
from benchmarks import networks
from benchmarks.processes import OPTIMIZE, Usage, usage


def _script(module: str, call: str) -> list[str]:
    return [
        sys.executable,
        "-c",
        f"import sys, onnx, {module}; onnx.save({call.format('onnx.load(sys.argv[1])')}, sys.argv[2])",
    ]


OURS, UNVERIFIED = "dbb-onnx", "dbb-onnx --no-verify"
# Through their functions, which is their quickest way: onnxsim's command takes ten times as long on these files.
PEERS = {
    "onnxsim": _script("onnxsim", "onnxsim.simplify({})[0]"),
    "onnxslim": _script("onnxslim", "onnxslim.slim({})"),
    "onnxscript": _script("onnxscript.optimizer", "onnxscript.optimizer.optimize({})"),
    "onnxoptimizer": _script("onnxoptimizer", "onnxoptimizer.optimize({})"),
}
TOOLS = {OURS: OPTIMIZE, UNVERIFIED: [*OPTIMIZE, "--no-verify"], **PEERS}
REPEATED_UNDER = 8.0  # seconds; quicker tools count with the best of three runs


class Row(NamedTuple):
    convs: int
    latencies: list[float]  # at one thread, and at all
    error: float | None
    usage: Usage | None


def run_tools(trained: Path, outputs: dict[str, Path], timeout: float) -> dict[str, Usage]:
    usages: dict[str, Usage] = {}
    for turn in range(3):
        for tool, command in TOOLS.items():
            is_due = turn == 0 or (tool in usages and usages[tool].seconds < REPEATED_UNDER)
            if is_due and (used := usage([*command, trained, outputs[tool]], timeout)):
                usages[tool] = min(used, usages.get(tool, used))
    return usages


def measure(name: str, folder: Path, provider: str, batch: int, timeout: float, reuse: bool) -> dict[str, Row]:
    trained, hand = networks.exported(name, folder, batch=batch)
    files = {"input": trained} | ({"by hand": hand} if hand else {})
    outputs = {tool: trained.with_suffix(f".{tool.replace(' ', '')}.onnx") for tool in TOOLS}
    record = trained.with_suffix(".json")
    if not (reuse and record.exists()):
        record.write_text(json.dumps(run_tools(trained, outputs, timeout)))
    usages = {tool: Usage(*used) for tool, used in json.loads(record.read_text()).items()}
    checks = {tool: dbb_onnx.verify(trained, outputs[tool], providers=[provider]) for tool in usages}
    files |= {tool: outputs[tool] for tool in usages if checks[tool].error < float("inf")}

    races = [dbb_onnx.bench(*files.values(), provider=provider, threads=threads, seconds=4) for threads in (1, 0)]
    return {
        label: Row(
            sum(node.op_type == "Conv" for node in onnx.load(path).graph.node),
            [race[index].median for race in races],
            checks[label].error if label in checks else None,
            usages.get(label),
        )
        for index, (label, path) in enumerate(files.items())
    }


def lead(rows: dict[str, Row]) -> float:
    """How many times faster our output is than the best peer's, at one thread."""
    return min(rows[peer].latencies[0] for peer in PEERS if peer in rows) / rows[OURS].latencies[0]


def table(results: dict[str, dict[str, Row]]) -> str:
    lines = ["| Network | Tool | Convs | 1 thread, ms | All threads, ms | Error | The tool's time and memory |"]
    lines.append("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for name, rows in results.items():
        for label in dict.fromkeys([*rows, *TOOLS]):
            cells = ["", "", "", "", "failed or timed out"]
            if row := rows.get(label):
                error = "" if row.error is None else f"{row.error:.0e}"
                cells = [str(row.convs), *(f"{time:.1f}" for time in row.latencies), error, str(row.usage or "")]
            lines.append(f"| {' | '.join([f'**{name}**' if label == 'input' else '', label, *cells])} |")
    if leads := [lead(rows) for name, rows in results.items() if name in networks.DBB]:
        mean = geometric_mean(leads)
        lines.append(f"\nOn the DBB networks the output is {mean:.2f}x faster than the best peer's (geometric mean).")
    return "\n".join(lines) + "\n"


def chart(results: dict[str, dict[str, Row]]) -> Figure:
    figure = Figure(figsize=(7, 0.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.add_subplot()
    axes.bar_label(
        axes.barh(list(results), [lead(rows) for rows in results.values()], color="#2563a8"), fmt="%.2fx", padding=3
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed of dbb-onnx's output over the best other optimizer's")
    return figure


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(networks.NAMES))
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--provider", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--batch", type=click.IntRange(1), default=1)
@click.option("--timeout", type=float, default=60.0, help="Seconds that a tool may take.")
@click.option(
    "--reuse", is_flag=True, help="Keep the tools' outputs and costs from the last run, and time only the models."
)
def main(names: tuple[str, ...], folder: Path, provider: str, batch: int, timeout: float, reuse: bool) -> None:
    """Export the networks, run each optimizer on each, and write peers.md and peers.svg to the folder."""
    results = {}
    for name in names or networks.NAMES:
        results[name] = measure(name, folder, provider, batch, timeout, reuse)
        click.echo(f"{name}: {lead(results[name]):.2f}x")
        (folder / "peers.md").write_text(table(results))
    chart(results).savefig(folder / "peers.svg", metadata={"Date": None})
    click.echo(table(results))


if __name__ == "__main__":
    main()
