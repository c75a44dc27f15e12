"""The functions that programs call. The command calls them too."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack, cast

from onnx import ModelProto

from dbb_onnx.checks.baseline import check_size
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Inputs, fixed_in_second, listed, named, narrowed_sizes, read_inputs
from dbb_onnx.checks.harness import Subject
from dbb_onnx.checks.settings import SECONDS, Libraries, Settings, checked_libraries, several
from dbb_onnx.checks.timing import Stopwatch, generated, latencies, race
from dbb_onnx.checks.whole import compare_models
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.explain.census import count
from dbb_onnx.files.reading import ModelOrPath, open_model
from dbb_onnx.files.writing import check_output
from dbb_onnx.graph import Graph, InputShapes
from dbb_onnx.pipeline.job import Job, Result
from dbb_onnx.pipeline.options import AllKeywords, Keywords, Options
from dbb_onnx.report.record import Comparison, Latency, Verification
from dbb_onnx.report.report import Report
from dbb_onnx.runtime import RunError
from dbb_onnx.targets import DEFAULT
from dbb_onnx.tune.options import TuneOptions

log = logging.getLogger("dbb_onnx")
log.addHandler(logging.NullHandler())


def apply_passes(model: ModelOrPath, **options: Unpack[AllKeywords]) -> ModelProto:
    """Rewrite a model without verifying it. The argument is left as it is; the options are `optimize`'s."""
    job = Job(model, Options(options))
    job.check_weights(are_needed=job.options.conversions.dtype is not None)
    with job.storage.unchanged():
        return job.finish(_converted(job), loads_weights=True)


def _converted(job: Job) -> Result:
    if job.options.conversions.dtype != "float16":
        return job.rewritten()
    from dbb_onnx.pipeline.halving import in_float16

    return in_float16(job, job.rewritten())


def optimize(
    model: ModelOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    explain: bool = False,
    load_weights: bool = True,
    verify: bool = True,
    strict: bool = False,
    inputs: Inputs | None = None,
    providers: Sequence[str] = (),
    custom_ops: Libraries = (),
    rtol: float | None = None,
    atol: float | None = None,
    verify_seconds: float = SECONDS,
    tune: bool = False,
    threads: int = 0,
    tune_seconds: float = 60.0,
    **options: Unpack[AllKeywords],
) -> Result:
    """Rewrite a model, verify the result and, given `output`, write it.

    `target` names the runtime that the result is for: "onnxruntime", "openvino" or "portable".
    `preset`, `only`, `skip` and `extra` choose passes, `rewrites` adds your own, and `keep` protects tensors.
    `input_shapes` and `inputs` give sizes and data to work at; `inputs` may be a list of samples. `explain` adds
    branch shares and dense blocks to the report.
    `load_weights=False` saves memory where the returned model is not needed. `tune` times
    alternatives on one provider with `threads`, for about `tune_seconds` at most, and keeps the fastest.

    `fix_shapes`, `fix_values`, `from_tensors`, `to_tensors`, `slice_outputs`, `freeze_weights` and `rename` change the
    inputs and outputs. `opset`, `strip` and `dtype`, with `keep_float32` and `float16_io`, change how it is stored.

    Raises `InputError` for bad input. Raises `VerificationError` if the result differs or, with `strict`, if
    anything went unchecked; nothing is written then.
    """
    chosen = Options(options)
    tuning = TuneOptions.checked(tune, several(providers), threads, tune_seconds, custom_ops)
    if tune and chosen.target.name != DEFAULT:
        raise InputError(
            f"Tuning times alternatives on onnxruntime, so it is not for the target '{chosen.target.name}'."
        )
    if not verify and (strict or ((providers or custom_ops) and not tune) or rtol is not None or atol is not None):
        raise InputError("Options for verification were given with verification turned off; drop one or the other.")
    settings = Settings.checked(providers, custom_ops, rtol, atol, strict, verify_seconds) if verify else None

    job = Job(model, chosen, settings, explain, inputs)
    job.check_weights(are_needed=verify or output is not None or chosen.conversions.dtype is not None)
    if output is not None:
        other_inputs = [
            Path(each) for each in (*listed(inputs), *several(custom_ops)) if isinstance(each, str | os.PathLike)
        ]
        check_output(Path(output), job.storage, other_inputs)
    with nullcontext() if output is None else job.storage.parking():
        with job.storage.unchanged():
            result = _converted(job)
            if tuning:
                from dbb_onnx.tune.tuner import tuned

                result = tuned(job, result, tuning, settings)
            job.finish(result, load_weights and (output is None or not job.storage.data_files))
        job.write(result, output)
    return result


def inspect(model: ModelOrPath, **options: Unpack[Keywords]) -> Report:
    """What `optimize` would merge, and what it would leave and why. Nothing is verified or written."""
    job = Job(model, Options(cast(AllKeywords, options), Keywords.__optional_keys__), explain=True)
    with job.storage.unchanged():
        report = job.rewritten().report
    report.is_dry_run = True
    return report


def verify(
    first: ModelOrPath,
    second: ModelOrPath,
    *,
    input_shapes: InputShapes | None = None,
    inputs: Inputs | None = None,
    providers: Sequence[str] = (),
    custom_ops: Libraries = (),
    rtol: float | None = None,
    atol: float | None = None,
    verify_seconds: float = SECONDS,
) -> Verification:
    """Run two models on the same inputs. The result's `ok` says whether every output was compared and agreed."""
    settings = Settings.checked(providers, custom_ops, rtol, atol, False, verify_seconds)
    (first_model, first_storage), (second_model, second_storage) = open_model(first), open_model(second)
    given, fixed = read_inputs(inputs, first_model), fixed_in_second(first_model, second_model)
    shapes = {**fixed, **named(input_shapes or {}, first_model)}
    shapes |= {name: array.shape for name, array in given[0].items()}
    try:
        check_size(first_model)
        check_size(second_model)
    except Refusal as refusal:
        unchecked = {value.name: refusal.reason for value in first_model.graph.output}
        return Verification([Comparison(provider, not_compared=unchecked) for provider in settings.providers])
    with first_storage.unchanged(), second_storage.unchanged():
        graph = Graph.of(first_model, first_storage, shapes)
        other = Graph.of(second_model, second_storage)
        subjects = (
            Subject(first_model, first_storage, count(graph)),
            Subject(second_model, second_storage, count(other)),
        )
        feeds = Feeds(graph, given)
        feeds.notes += narrowed_sizes(first_model, second_model)
        return Verification(compare_models(*subjects, settings, feeds))


def bench(
    *models: ModelOrPath,
    provider: str = "cpu",
    threads: int = 0,
    input_shapes: InputShapes | None = None,
    seconds: float = 3.0,
    custom_ops: Libraries = (),
) -> list[Latency]:
    """Time models side by side, with onnxruntime's default optimizations. `threads=0` is its default too."""
    names = [f"model {index}" if isinstance(model, ModelProto) else str(model) for index, model in enumerate(models, 1)]
    runners = []
    with Stopwatch(provider, checked_libraries(custom_ops), threads) as stopwatch:
        for name, model in zip(names, models, strict=True):
            try:
                proto, storage = open_model(model, in_place=False)
                graph = Graph.of(proto, storage, named(input_shapes or {}, proto))
                runners.append(stopwatch.runner(proto, storage, generated(graph, {})))
            except (RunError, Refusal) as error:
                raise InputError(f"'{name}' does not run: {error}; --input-shape may help.") from error
    log.info("Timing")
    return latencies(names, race(runners, seconds))
