"""How fast `--target openvino`'s outputs run in OpenVINO. Run `python -m benchmarks.on_openvino --help`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np

import dbb_onnx
from benchmarks import networks
from benchmarks.processes import RIVALS, peer, usage
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.timing import Stopwatch, race

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its makers
import openvino  # noqa: E402

SETTINGS = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def runner(path: Path, feed: Feed) -> Callable[[], object] | None:
    """None if OpenVINO does not run the file."""
    try:
        request = openvino.Core().compile_model(path, "CPU", SETTINGS).create_infer_request()
        request.infer(feed)
    except RuntimeError:
        return None
    return partial(request.infer, feed, share_inputs=True, share_outputs=True)


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--peers", default=sys.executable, help="The Python of an environment that has the peers.")
@click.option("--seconds", type=float, default=4.0, help="For each race.")
def main(models: tuple[str, ...], folder: Path, peers: str, seconds: float) -> None:
    """MODELS are as for benchmarks.speed. Each ratio says how many times as fast our output is."""
    folder.mkdir(parents=True, exist_ok=True)
    click.echo("| Network | Input, ms | Over the input | Over the better peer |\n| --- | ---: | ---: | ---: |")
    for name in models or networks.WITH_BLOCKS:
        model, label = networks.found(name, folder)[0], Path(name).name.removesuffix(".onnx")
        files = {tool: folder / f"{model.stem}.{tool}.onnx" for tool in ("openvino", *RIVALS)}
        dbb_onnx.optimize(model, files["openvino"], target="openvino", verify=False, load_weights=False)
        rivals = [
            tool for tool in RIVALS if files[tool].exists() or usage([*peer(tool, peers), model, files[tool]], 30)
        ]
        with Stopwatch("cpu") as stopwatch:
            networks.first_runner(stopwatch, model)
        runners = {
            tool: runner(path, stopwatch.feed) for tool, path in {"input": model, **files}.items() if path.exists()
        }
        if not runners["input"]:
            click.echo(f"| {label} | does not run | | |")
            continue
        runners = {tool: each for tool, each in runners.items() if each or tool == "openvino"}
        times = dict(zip(runners, race([*runners.values()], seconds).T, strict=True))
        over = {tool: float(np.median(times[tool] / times["openvino"])) for tool in times}
        best = min((f"{over[tool]:.2f}" for tool in rivals if tool in over), key=float, default="")
        click.echo(f"| {label} | {1000 * np.median(times['input']):.3g} | {over['input']:.2f} | {best} |")


if __name__ == "__main__":
    main()
