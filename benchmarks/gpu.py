"""Everything that needs a GPU. Run `python -m benchmarks.gpu --help`."""

import subprocess
import sys
from pathlib import Path

import click

from dbb_onnx import runtime

ROOT = Path(__file__).parent.parent


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path), default="runs/cuda")
def main(names: tuple[str, ...], folder: Path) -> None:
    """Run the CUDA tests, then write the speed benchmark's files to the folder."""
    if problem := runtime.cuda_problem():  # or the tests would be skipped, and pass
        raise click.ClickException(f"CUDA does not work here: {problem}.")
    options = [*names, "--provider", "cuda", "--folder", str(folder)]
    _run("pytest", "-m", "cuda")
    _run("benchmarks.speed", *options)


def _run(module: str, *arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT).returncode:
        raise click.ClickException(f"{module} failed.")


if __name__ == "__main__":
    main()
