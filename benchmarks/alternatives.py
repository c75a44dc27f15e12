"""What each of tuning's alternatives gains by itself. Run `python -m benchmarks.alternatives --help`."""

from pathlib import Path
from unittest.mock import patch

import click

import dbb_onnx
from benchmarks import networks
from dbb_onnx.tune import search


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--seconds", type=float, default=20.0, help="The budget for each alternative.")
@click.option("--only", default="", help="Try the alternatives whose names start with this.")
def main(models: tuple[str, ...], folder: Path, seconds: float, only: str) -> None:
    """MODELS are as for benchmarks.speed. Prints the gains over the default output, with one thread."""
    for name in models:
        model = networks.found(name, folder)[0]
        options = {"verify": False, "threads": 1, "tune_seconds": seconds, "inputs": networks.data_for(model)}
        for alternative in (each for each in search.ALTERNATIVES if each.name.startswith(only)):
            with patch.object(search, "ALTERNATIVES", [alternative]):
                tuning = dbb_onnx.optimize(model, tune=True, **options).report.tuning
            if tuning.choices:
                click.echo(f"| {alternative.name} | {Path(name).name.removesuffix('.onnx')} | {tuning.speedup:.2f} |")


if __name__ == "__main__":
    main()
