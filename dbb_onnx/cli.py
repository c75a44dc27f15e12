"""The `dbb-onnx` command: parses, calls the API and prints."""

import gc
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.table import Table

import dbb_onnx
from dbb_onnx.errors import InputError, VerificationError
from dbb_onnx.report.terminal import print_latencies, print_report, print_verification, say

Command = TypeVar("Command", bound=Callable[..., Any])
FAILED_CHECK, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except VerificationError as error:
            status, message = FAILED_CHECK, str(error)
        except InputError as error:
            status, message = BAD_INPUT, f"Error: {error}"
        except MemoryError:
            status, message = BAD_INPUT, "Error: There is not enough memory for this model."
        except KeyboardInterrupt:
            status, message = INTERRUPTED, "Interrupted."
        say(Console(stderr=True), message, "red")
        context.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(dbb_onnx.__version__, prog_name="dbb-onnx")
def main() -> None:
    """Merge the parallel linear branches of an ONNX model into single Convs.

    Exit status: 0 done, 1 a check failed, 2 bad input or usage.

    \b
    Example:
      dbb-onnx optimize trained.onnx deployed.onnx
    """
    gc.set_threshold(100_000)  # a graph is many long-lived objects, which the default scans again and again


def _shapes(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        if not name or not all(size.strip().isdecimal() and int(size) > 0 for size in sizes.split(",")):
            raise click.BadParameter(f"{value!r} is not of the form x=1,3,224,224.")
        shapes[name] = [int(size) for size in sizes.split(",")]
    return shapes


_input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    metavar="NAME=1,3,224,224",
    multiple=True,
    callback=_shapes,
    help="A size to work at; symbolic sizes stay symbolic. Repeatable.",
)
_threads_option = click.option(
    "--threads", type=click.IntRange(0, 1024), default=0, help="Threads to time with. Default: onnxruntime's."
)


def _verification_options(command: Command) -> Command:
    options = [
        _input_shape_option,
        click.option("--inputs", metavar="FILE.npz", type=click.Path(), help="Real data to compare on, by input name."),
        click.option(
            "--provider",
            "providers",
            type=click.Choice(["cpu", "cuda"]),
            multiple=True,
            help="Where to compare. Repeatable. Default: CPU, and CUDA if it works.",
        ),
        click.option(
            "--custom-ops",
            metavar="LIB",
            type=click.Path(),
            multiple=True,
            help="An operator library to load. Repeatable.",
        ),
        click.option(
            "--rtol", type=float, help="Error allowed, as a share of a tensor's range. Default: by element type."
        ),
        click.option("--atol", type=float, help="Absolute error allowed on top of that. Default: 0."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command()
@click.argument("model", type=click.Path(readable=False))
@click.argument("output", type=click.Path(readable=False))
@click.option(
    "--preset",
    type=click.Choice(["all", "blocks"]),
    default="all",
    help="blocks: only what conversion by hand does. Default: all.",
)
@click.option("--skip", metavar="NAME", multiple=True, help="Leave out a pass. Repeatable.")
@click.option("--only", metavar="NAME", multiple=True, help="Run only this pass. Repeatable.")
@click.option("--with", "extra", metavar="NAME", multiple=True, help="Add an optional pass. Repeatable.")
@click.option("--keep", metavar="TENSOR", multiple=True, help="Keep a tensor's name and value. Repeatable.")
@click.option("--verify/--no-verify", default=True, help="Compare with the original before writing. Default: on.")
@click.option("--strict", is_flag=True, help="Also fail if a region was wrong or anything could not be compared.")
@_verification_options
def optimize(model: str, output: str, **options: Any) -> None:
    """Merge the blocks of MODEL, verify the result and write it to OUTPUT.

    \b
    Example:
      dbb-onnx optimize trained.onnx deployed.onnx --input-shape x=1,3,224,224
    """
    report = dbb_onnx.optimize(model, output, **options).report
    console = Console()
    print_report(console, report)
    say(console, f"Wrote {output}")


@main.command()
@click.argument("first", type=click.Path(readable=False))
@click.argument("second", type=click.Path(readable=False))
@_verification_options
def verify(first: str, second: str, **options: Any) -> None:
    """Check that two models compute the same. Fails too if they cannot be compared.

    \b
    Example:
      dbb-onnx verify trained.onnx deployed.onnx --inputs batch.npz
    """
    verification = dbb_onnx.verify(first, second, **options)
    print_verification(Console(), verification)
    if not verification.ok:
        raise VerificationError("Verification failed.")


@main.command()
@click.argument("models", nargs=-1, type=click.Path(readable=False))
@click.option("--provider", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@_threads_option
@_input_shape_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, show_default=True, help="How long to time for.")
@click.option(
    "--json", "json_file", metavar="[FILE.json]", is_flag=False, flag_value="-", help="Print JSON, or write it."
)
def bench(models: tuple[str, ...], json_file: str | None, **options: Any) -> None:
    """Time MODELS side by side on onnxruntime, in turns, after a warm-up.

    \b
    Example:
      dbb-onnx bench trained.onnx deployed.onnx --threads 1
    """
    if json_file not in (None, "-") and not json_file.endswith(".json"):  # the flag came just before a model
        models, json_file = (json_file, *models), "-"
    if not models:
        raise click.UsageError("Give at least one model.")
    results = dbb_onnx.bench(*models, **options)
    text = json.dumps({"format": 1, **options, "unit": "ms", "models": list(map(asdict, results))}, indent=2) + "\n"
    if json_file == "-":
        click.echo(text, nl=False)
        return
    print_latencies(Console(), results)
    if json_file:
        from dbb_onnx.graph.writing import write_text

        write_text(Path(json_file), text)


@main.command()
def passes() -> None:
    """List the passes, by the names that --skip, --only and --with take.

    \b
    Example:
      dbb-onnx passes
    """
    from dbb_onnx.pipeline import PASSES

    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for each in PASSES:
        table.add_row(each.name, each.summary + ("" if each.default else " (optional: use --with)"))
    Console().print(table)
