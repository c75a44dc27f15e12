"""`--tune` against conversion by hand. Run `python -m benchmarks.tuning --help`."""

from pathlib import Path

import click

import dbb_onnx
from benchmarks import networks

NAMES = ("dbb_resnet18", "resnet34", "vgg16", "ghostnetv3_100", "fastvit_t8", "densenet121", "dbb_mobilenet")


@click.command()
@click.argument("names", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--threads", type=click.IntRange(1), multiple=True, default=(1, 2))
@click.option("--provider", type=click.Choice(["cpu", "cuda"]), default="cpu")
def main(names: tuple[str, ...], folder: Path, threads: tuple[int, ...], provider: str) -> None:
    """Tune each network at 224 x 224, and time it beside its hand file or, if it has no blocks, its export."""
    click.echo("| Network | Threads | Speed-up | Error | Chosen |\n| --- | ---: | ---: | ---: | --- |")
    for name in names or NAMES:
        trained, hand = networks.exported(name, folder, side=networks.TIMM.get(name, 224))
        for count in threads:
            tuned = trained.with_suffix(".tuned.onnx")
            report = dbb_onnx.optimize(
                trained, tuned, tune=True, providers=[provider], threads=count, strict=True
            ).report
            speedup = dbb_onnx.bench(hand or trained, tuned, provider=provider, threads=count, seconds=5)[1].speedup
            chosen = ", ".join(choice.name for choice in report.tuning.choices) or "the default"
            click.echo(f"| {name} | {count} | {speedup:.2f} | {report.verification.error:.0e} | {chosen} |")


if __name__ == "__main__":
    main()
