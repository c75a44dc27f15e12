"""The `dbb-onnx` command: parses, calls the API and prints."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import click

import dbb_onnx
from dbb_onnx.errors import InputError, VerificationError
from dbb_onnx.files.atomic import write_text
from dbb_onnx.files.reports import check_reports, write_reports
from dbb_onnx.report.progress import progress
from dbb_onnx.report.terminal import print_inspection, print_latencies, print_summary, print_verification, say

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
        say(message, fg="red", err=True)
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


def _pairs(values: tuple[str, ...], read: Callable[[str], Any], form: str, separators: str = "=") -> dict[str, Any]:
    """Of the form NAME=VALUE. `read` raises `ValueError` for a value that it cannot take."""
    pairs: dict[str, Any] = {}
    for value in values:
        at = max(map(value.rfind, separators))
        try:
            name, found = value[: max(at, 0)], read(value[at + 1 :])
            if not name and ":" not in separators:  # only a shape may go without
                raise ValueError
        except ValueError:
            raise click.BadParameter(f"{value!r} is not of the form {form}.") from None
        if pairs.setdefault(name, found) != found:
            raise click.BadParameter(f"{name or 'the input'!r} is given two values; give it one.")
    return pairs


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.strip().lstrip("[(").rstrip("])").removesuffix(",").split(",")]


def _sizes(text: str) -> list[int | str]:
    words = _words(re.sub(r"(?<=\d)\s*[xX]\s*(?=\d)", ",", text))
    return [word if word == "?" or word.isidentifier() else int(word) for word in words]


def _fixed_sizes(text: str) -> list[int | str]:
    if not all(isinstance(size, int) and size > 0 for size in _sizes(text)):
        raise ValueError
    return _sizes(text)


def _values(text: str) -> list[float]:
    words = [{"true": "1", "false": "0"}.get(word.lower(), word) for word in _words(text)]
    return [int(word) if re.fullmatch(r"[-+]?\d+", word) else float(word) for word in words]


def _pair_option(
    *names: str, metavar: str, read: Callable[[str], Any], separators: str = "=", help: str
) -> Callable[[Command], Command]:
    def callback(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
        return _pairs(values, read, metavar.replace("NAME", "x"), separators)

    return click.option(*names, metavar=metavar, multiple=True, callback=callback, help=f"{help} Repeatable.")


_shape_option = partial(_pair_option, metavar="NAME=1,3,224,224", separators="=:")
_input_shape_option = _shape_option(
    "--input-shape", "input_shapes", read=_fixed_sizes, help="A size to work at; symbolic sizes stay symbolic."
)
_custom_ops_option = click.option(
    "--custom-ops", metavar="LIB", type=click.Path(), multiple=True, help="An operator library to load. Repeatable."
)
_threads_option = click.option(
    "--threads", type=click.IntRange(0, 1024), default=0, help="Threads to time with. Default: onnxruntime's."
)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _pass_names(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    from dbb_onnx.pipeline import PASSES

    return [each.name for each in PASSES if each.name.startswith(start)]


_pass_option = partial(click.option, metavar="NAME", multiple=True, shell_complete=_pass_names)
_report_option = partial(click.option, metavar="FILE", type=click.Path(path_type=Path))
_quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only errors.")
_rewrite_options = _together(
    click.option(
        "--target",
        metavar="[onnxruntime|openvino|portable]",
        default="onnxruntime",
        help="Where the result will run; portable is for other compilers. Default: onnxruntime.",
    ),
    click.option(
        "--preset",
        type=click.Choice(["all", "blocks"]),
        default="all",
        help="blocks: only what conversion by hand does. Default: all.",
    ),
    _pass_option("--skip", help="Leave out a pass. Repeatable."),
    _pass_option("--only", help="Run only this pass. Repeatable."),
    _pass_option("--with", "extra", help="Add an optional pass. Repeatable."),
    click.option("--keep", metavar="TENSOR", multiple=True, help="Keep a tensor's name and value. Repeatable."),
    _input_shape_option,
    _shape_option(
        "--fix-shape",
        "fix_shapes",
        read=_sizes,
        help="Set an input's shape, or a named size as in batch=1. A name leaves a size open, and -1 as it is.",
    ),
    _pair_option("--fix-value", "fix_values", metavar="NAME=16000", read=_values, help="Make an input a constant."),
    _pair_option("--rename", metavar="OLD=NEW", read=str, help="Rename an input or output."),
    click.option("--from", "from_tensors", metavar="TENSOR", multiple=True, help="Cut: a new input. Repeatable."),
    click.option("--to", "to_tensors", metavar="TENSOR", multiple=True, help="Cut: a new output. Repeatable."),
    click.option(
        "--slice-output",
        "slice_outputs",
        metavar="NAME[:,-1:]",
        multiple=True,
        help="Keep this part of an output. Repeatable.",
    ),
    click.option("--freeze-weights", is_flag=True, help="Treat initializers that are also inputs as constants."),
    click.option("--opset", metavar="N", type=int, help="Convert to this opset, newer or older."),
    _report_option("--json", "json_file", help="Write the report as JSON."),
    _report_option("--html", "html_file", help="Write the report as a page."),
    _quiet_option,
)
_verification_options = _together(
    click.option(
        "--inputs",
        metavar="FILE",
        type=click.Path(),
        multiple=True,
        help="Real data: an .npz by input name, or an .npy. Repeatable.",
    ),
    click.option(
        "--provider",
        "providers",
        metavar="[cpu|cuda]",
        multiple=True,
        help="Where to compare. Repeatable. Default: CPU, and CUDA if it works.",
    ),
    _custom_ops_option,
    click.option("--rtol", type=float, help="Error allowed, as a share of a tensor's range. Default: by element type."),
    click.option("--atol", type=float, help="Absolute error allowed on top of that. Default: 0."),
    click.option("--verify-seconds", type=float, default=40.0, help="The time limit for each check. Default: 40."),
)


@main.command()
@click.argument("model", type=click.Path(readable=False))
@click.argument("output", type=click.Path(readable=False))
@_rewrite_options
@click.option("--dtype", metavar="[float16|float32]", help="Convert to float16 where that is safe, or back to float32.")
@click.option("--keep-float32", metavar="NAME", multiple=True, help="A node or operator not to convert. Repeatable.")
@click.option("--float16-io", is_flag=True, help="Convert the inputs and outputs to float16 too.")
@click.option("--strip", is_flag=True, help="Drop doc strings and node metadata.")
@click.option("--verify/--no-verify", default=True, help="Compare with the original before writing. Default: on.")
@click.option("--strict", is_flag=True, help="Also fail if a region was wrong or anything could not be compared.")
@_verification_options
@click.option("--tune", is_flag=True, help="Time exact alternatives on this machine, and keep the fastest.")
@_threads_option
@click.option(
    "--tune-seconds", type=click.FloatRange(0, min_open=True), default=60.0, help="The time budget. Default: 60."
)
def optimize(
    model: str, output: str, json_file: Path | None, html_file: Path | None, quiet: bool, **options: Any
) -> None:
    """Merge the blocks of MODEL, verify the result and write it to OUTPUT.

    \b
    Example:
      dbb-onnx optimize trained.onnx deployed.onnx --input-shape x=1,3,224,224
    """
    check_reports([json_file, html_file], [model, output], [*options["inputs"], *options["custom_ops"]])
    with progress(quiet):
        report = dbb_onnx.optimize(
            model, output, explain=bool(json_file or html_file), load_weights=False, **options
        ).report
        write_reports(report, json_file, html_file)
    if not quiet:
        print_summary(report)
        say(f"Wrote {output}")


@main.command()
@click.argument("model", type=click.Path(readable=False))
@_rewrite_options
@click.option("-v", "--verbose", is_flag=True, help="List every block and near miss, and each rewrite turned down.")
@click.option("--check", is_flag=True, help="Exit 1 if anything is left to merge.")
def inspect(
    model: str, json_file: Path | None, html_file: Path | None, quiet: bool, verbose: bool, check: bool, **options: Any
) -> None:
    """Show what would merge in MODEL, and what would not and why. Writes no model.

    \b
    Example:
      dbb-onnx inspect trained.onnx --html report.html
    """
    check_reports([json_file, html_file], [model])
    with progress(quiet):
        report = dbb_onnx.inspect(model, **options)
        write_reports(report, json_file, html_file)
    if not quiet:
        print_inspection(report, verbose)
    if check and report.changes:
        raise VerificationError("The model is not fully merged; run `dbb-onnx optimize` on it.")


@main.command()
@click.argument("first", type=click.Path(readable=False))
@click.argument("second", type=click.Path(readable=False))
@_input_shape_option
@_verification_options
@_quiet_option
def verify(first: str, second: str, quiet: bool, **options: Any) -> None:
    """Check that two models compute the same. Fails too if they cannot be compared.

    \b
    Example:
      dbb-onnx verify trained.onnx deployed.onnx --inputs batch.npz
    """
    with progress(quiet):
        verification = dbb_onnx.verify(first, second, **options)
    if not quiet:
        print_verification(verification)
    if not verification.ok:
        raise VerificationError(verification.failure() if quiet else "Verification failed.")


@main.command()
@click.argument("models", nargs=-1, type=click.Path(readable=False))
@click.option("--provider", metavar="[cpu|cuda]", default="cpu", show_default=True)
@_threads_option
@_input_shape_option
@_custom_ops_option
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
    if json_file and json_file != "-" and not json_file.endswith(".json") and os.path.lexists(json_file):
        models, json_file = (json_file, *models), "-"  # the flag came just before a model
    if not models:
        raise click.UsageError("Give at least one model.")
    report_file = Path(json_file) if json_file and json_file != "-" else None
    check_reports([report_file], models)
    with progress():
        results = dbb_onnx.bench(*models, **options)
    text = json.dumps({"format": 1, **options, "unit": "ms", "models": list(map(asdict, results))}, indent=2) + "\n"
    if report_file:
        write_text(report_file, text)
    if json_file == "-":
        click.echo(text, nl=False)
    else:
        print_latencies(results)


@main.command()
def passes() -> None:
    """List the passes, by the names that --skip, --only and --with take.

    \b
    Example:
      dbb-onnx passes
    """
    from dbb_onnx.pipeline import PASSES

    page = click.HelpFormatter(max_width=120)
    page.write_dl([(each.name, each.summary + ("" if each.default else " (optional: use --with)")) for each in PASSES])
    click.echo(page.getvalue(), nl=False)
