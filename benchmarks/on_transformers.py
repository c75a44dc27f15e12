"""How fast the outputs for transformers are, beside three peers. Run `python -m benchmarks.on_transformers --help`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from onnx import ModelProto, helper

import dbb_onnx
from benchmarks.processes import RIVALS, peer, usage
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.timing import Stopwatch, race
from dbb_onnx.files.reading import open_model
from dbb_onnx.runtime import RunError

FUSE = """import sys
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[2], sys.argv[1], opt_level=0).save_model_to_file(sys.argv[3])"""
IMAGE, MEL, SAMPLES = (3, 224, 224), (80, 3000), (48000,)
MEDIA = {"pixel_values": IMAGE, "input_features": MEL, "input_values": SAMPLES}
ENCODED = 128  # positions that a decoder attends to


class Step(NamedTuple):
    new: int = 128  # tokens
    past: int = 0
    batch: int = 1


def feed(model: ModelProto, step: Step) -> Feed:
    """By the names that Hugging Face's exports use."""
    random, (new, past, batch), arrays = np.random.default_rng(0), step, {}
    positions = np.arange(past, past + new)
    known = {
        "input_ids": random.integers(5, 3000, (batch, new)),
        "token_type_ids": np.zeros((batch, new)),
        "attention_mask": np.ones((batch, past + new)),
        "encoder_attention_mask": np.ones((batch, ENCODED)),
        "position_ids": np.tile(positions, (batch, 1)),
        "cache_position": positions,
        "use_cache_branch": np.array([past > 0]),
    }
    for value in required_inputs(model):
        name, kind = value.name, value.type.tensor_type
        length = ENCODED if "encoder" in name else past
        shape = MEDIA.get(name) or [dim.dim_value or length for dim in kind.shape.dim[1:]]
        array = known[name] if name in known else random.normal(size=(batch, *shape))
        arrays[name] = array.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return arrays


def peer_outputs(model: Path, kind: str, folder: Path, python: str) -> Iterator[Path]:
    """Of those that succeed. Files that exist are kept."""
    commands = {name: peer(name, python) for name in RIVALS} | {"fused": [sys.executable, "-c", FUSE, kind]}
    for name, command in commands.items():
        if (output := folder / f"{model.stem}.{name}.onnx").exists() or usage([*command, model, output], 120):
            yield output


def ratios(model: Path, ours: Path, others: list[Path], steps: list[Step], threads: int) -> Iterator[list[str]]:
    for step in steps:
        with Stopwatch("cpu", threads=threads) as stopwatch:
            feeds, runners = [feed(open_model(model)[0], step)], {}
            for path in (ours, model, *others):
                try:
                    runners[path] = stopwatch.runner(*open_model(path), feeds)
                except RunError:
                    if path not in others:
                        raise
            times = dict(zip(runners, race([*runners.values()], 10, fewest_turns=15).T, strict=True))
        over = {path: float(np.median(times[path] / times[ours])) for path in times}
        figures = [f"{over[path]:.2f}" if path in over else "" for path in (model, *others)]
        yield [*map(str, step), f"{1000 * np.median(times[model]):.3g}", *figures]


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("steps", nargs=-1)
@click.option("--kind", default="bert", help="The model type for onnxruntime's transformer optimizer.")
@click.option("--slice-output", multiple=True, help="For dbb-onnx alone, as no peer has it.")
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="runs/benchmarks")
@click.option("--threads", type=click.IntRange(0), default=1)
@click.option("--peers", default=sys.executable, help="The Python of an environment that has onnxsim and onnxslim.")
def main(
    model: Path,
    steps: tuple[str, ...],
    kind: str,
    slice_output: tuple[str, ...],
    folder: Path,
    threads: int,
    peers: str,
) -> None:
    """Print how many times as fast our output is as MODEL, and as each peer's output.

    Each of STEPS is NEW, NEW,PAST or NEW,PAST,BATCH, in tokens. The default is 128.
    """
    folder.mkdir(parents=True, exist_ok=True)
    dbb_onnx.optimize(model, ours := folder / f"{model.stem}.ours.onnx", slice_outputs=slice_output, strict=True)
    others = list(peer_outputs(model, kind, folder, peers))
    click.echo(f"Our file is {ours.stat().st_size / model.stat().st_size:.2f} of the input's size.")
    headings = ["New", "Past", "Batch", "Input, ms", "Input", *(path.suffixes[-2][1:] for path in others)]
    click.echo(f"| {' | '.join(headings)} |")
    for row in ratios(model, ours, others, [Step(*map(int, s.split(","))) for s in steps] or [Step()], threads):
        click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
