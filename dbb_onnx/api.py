"""The functions that programs call. The command calls them too."""

import logging
import os
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from onnx import ModelProto

from dbb_onnx.atomic import check_writable
from dbb_onnx.checks.feeds import Feed, Inputs, fixed_in_second, read_inputs
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.whole import Subject, compare_models
from dbb_onnx.errors import InputError, Refusal, VerificationError
from dbb_onnx.explain.census import count
from dbb_onnx.graph import protos
from dbb_onnx.graph.reading import ModelOrPath, open_model
from dbb_onnx.graph.scope import InputShapes, ModelScope
from dbb_onnx.graph.storage import Storage, is_external
from dbb_onnx.graph.view import Graph
from dbb_onnx.graph.writing import save, serialized_size
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.custom import UserRewrite, as_pass
from dbb_onnx.pipeline import Pipeline, select
from dbb_onnx.report.record import Comparison, Latency, Report, Verification
from dbb_onnx.runtime import RunError
from dbb_onnx.timing import Target, latencies, race
from dbb_onnx.tune.search import Candidate, Search

T = TypeVar("T")
log = logging.getLogger("dbb_onnx")
log.addHandler(logging.NullHandler())


class Result(NamedTuple):
    model: ModelProto
    report: Report


def apply_passes(
    model: ModelOrPath,
    *,
    preset: str = "all",
    only: Collection[str] = (),
    skip: Collection[str] = (),
    extra: Collection[str] = (),
    keep: Collection[str] = (),
    rewrites: Sequence[UserRewrite] = (),
    input_shapes: InputShapes | None = None,
) -> ModelProto:
    """Rewrite a model without verifying it. The argument is left as it is; the options are `optimize`'s."""
    pipeline = Pipeline(_passes(preset, only, skip, extra, rewrites))
    original, storage = _open(model, needs_weights=False)
    with storage.unchanged():
        result = pipeline.run(ModelScope(original, storage, _several(keep), input_shapes)).to_model()
        _load_weights(result, storage)
    return result


def optimize(
    model: ModelOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    preset: str = "all",
    only: Collection[str] = (),
    skip: Collection[str] = (),
    extra: Collection[str] = (),
    keep: Collection[str] = (),
    rewrites: Sequence[UserRewrite] = (),
    input_shapes: InputShapes | None = None,
    explain: bool = False,
    load_weights: bool = True,
    verify: bool = True,
    strict: bool = False,
    inputs: Inputs | None = None,
    providers: Sequence[str] = (),
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    rtol: float | None = None,
    atol: float | None = None,
    tune: bool = False,
    threads: int = 0,
    tune_seconds: float = 60.0,
) -> Result:
    """Rewrite a model, verify the result and, given `output`, write it.

    `preset`, `only`, `skip` and `extra` choose passes, `rewrites` adds your own, and `keep` protects tensors.
    `input_shapes` and `inputs` give sizes and data to work at. `explain` adds branch shares and dense blocks to
    the report. `load_weights=False` saves memory where the returned model is not needed. `tune` times
    alternatives on one provider with `threads`, for about `tune_seconds` at most, and keeps the fastest.

    Raises `InputError` for bad input. Raises `VerificationError` if the result differs or, with `strict`, if
    anything went unchecked; nothing is written then.
    """
    passes = _passes(preset, only, skip, extra, rewrites)
    if not verify and (strict or (providers and not tune) or custom_ops or rtol is not None or atol is not None):
        raise InputError("Options for verification were given with verification turned off; drop one or the other.")
    if tune and len(set(_several(providers))) > 1:
        raise InputError("Tuning is for one provider; give just one.")
    if not tune and (threads, tune_seconds) != (0, 60.0):
        raise InputError("Threads and a time budget are for tuning; add --tune or drop them.")
    settings = _settings(providers, custom_ops, rtol, atol) if verify else None
    original, storage = _open(model, needs_weights=verify or output is not None)
    if output is not None:
        check_writable(Path(output), storage.data_files)
    feed = read_inputs(inputs, original)
    new_scope = partial(ModelScope, original, storage, _several(keep), _shapes(input_shapes, feed))
    scope, verification = new_scope(), Verification()
    check = RegionCheck(settings, verification) if settings else None

    def rewritten(scope: ModelScope, check: RegionCheck | None, lean: float = 0.0) -> Candidate:
        pipeline = Pipeline(passes, check, explain, lean)
        return Candidate(pipeline.run(scope).to_model(), pipeline.report)

    def compared(candidate: Candidate) -> list[Comparison]:
        if not settings:
            return []
        log.info("Verifying the whole model")
        subjects = (
            Subject(original, storage, candidate.report.before),
            Subject(candidate.model, storage, candidate.report.after),
        )
        return compare_models(*subjects, settings, feed, scope.input_shapes)

    with storage.unchanged():
        result, report = default = rewritten(scope, check)
        verification.comparisons = compared(default)
        if settings and (failure := verification.failure(strict)):
            raise VerificationError(failure, verification)
        if tune:
            target = Target(_several(providers)[0] if providers else "cpu", threads, scope.input_shapes)
            search = Search(
                scope,
                target,
                (input_shapes or {}).keys(),
                tune_seconds,
                settings,
                lambda lean, check: rewritten(new_scope(), check, lean),
            )
            result, report = search.run(default, verification, compared)
        if load_weights and (output is None or not storage.data_files):
            _load_weights(result, storage)
    report.verification = verification if settings else None
    report.before.file_bytes = storage.size or serialized_size(original)
    if output is None:
        report.after.file_bytes = serialized_size(result)
    else:
        log.info("Writing")
        report.after.file_bytes = save(result, Path(output), storage)
    return Result(result, report)


def inspect(
    model: ModelOrPath,
    *,
    preset: str = "all",
    only: Collection[str] = (),
    skip: Collection[str] = (),
    extra: Collection[str] = (),
    keep: Collection[str] = (),
    rewrites: Sequence[UserRewrite] = (),
    input_shapes: InputShapes | None = None,
) -> Report:
    """What `optimize` would merge, and what it would leave and why. Nothing is verified or written."""
    pipeline = Pipeline(_passes(preset, only, skip, extra, rewrites), explain=True)
    original, storage = open_model(model)
    with storage.unchanged():
        pipeline.run(ModelScope(original, storage, _several(keep), input_shapes))
    pipeline.report.before.file_bytes = storage.size or serialized_size(original)
    pipeline.report.is_dry_run = True
    return pipeline.report


def verify(
    first: ModelOrPath,
    second: ModelOrPath,
    *,
    input_shapes: InputShapes | None = None,
    inputs: Inputs | None = None,
    providers: Sequence[str] = (),
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run two models on the same inputs. The result's `ok` says whether every output was compared and agreed."""
    settings = _settings(providers, custom_ops, rtol, atol)
    (first_model, first_storage), (second_model, second_storage) = open_model(first), open_model(second)
    feed = read_inputs(inputs, first_model)
    shapes = _shapes({**fixed_in_second(first_model, second_model), **(input_shapes or {})}, feed)
    with first_storage.unchanged(), second_storage.unchanged():
        subjects = _subject(first_model, first_storage, shapes), _subject(second_model, second_storage, {})
        return Verification(compare_models(*subjects, settings, feed, shapes))


def bench(
    *models: ModelOrPath,
    provider: str = "cpu",
    threads: int = 0,
    input_shapes: InputShapes | None = None,
    seconds: float = 3.0,
) -> list[Latency]:
    """Time models side by side, with onnxruntime's default optimizations. `threads=0` is its default too."""
    target = Target(provider, threads, input_shapes or {})
    names = [f"model {index}" if isinstance(model, ModelProto) else str(model) for index, model in enumerate(models, 1)]
    runners = []
    for name, model in zip(names, models, strict=True):
        try:
            runners.append(target.runner(*open_model(model, in_place=False)))
        except (RunError, Refusal) as error:
            raise InputError(f"'{name}' does not run: {error}; --input-shape may help.") from error
    log.info("Timing")
    return latencies(names, race(runners, seconds))


def _open(model: ModelOrPath, needs_weights: bool) -> tuple[ModelProto, Storage]:
    opened, storage = open_model(model)
    if not storage.is_complete:
        if needs_weights:
            raise InputError("The model's external weights are not loaded; pass its path instead of the model.")
        log.warning("Weights in external files are not loaded, so their nodes stay as they are; pass the model's path.")
    return opened, storage


def _load_weights(model: ModelProto, storage: Storage) -> None:
    if storage.model:
        for tensor in filter(is_external, protos.tensors(model)):
            storage.load(tensor)


def _passes(
    preset: str, only: Collection[str], skip: Collection[str], extra: Collection[str], rewrites: Sequence[UserRewrite]
) -> list[Pass]:
    return [*map(as_pass, rewrites), *select(_several(only), _several(skip), _several(extra), preset)]


def _subject(model: ModelProto, storage: Storage, shapes: InputShapes) -> Subject:
    graph = Graph(model.graph, ModelScope(model, storage, input_shapes=shapes))
    return Subject(model, storage, count(graph))


def _settings(
    providers: Sequence[str], custom_ops: Sequence[str | os.PathLike[str]], rtol: float | None, atol: float | None
) -> Settings:
    libraries = [str(Path(library).absolute()) for library in _several(custom_ops)]
    return Settings.checked(_several(providers), libraries, rtol, atol)


def _shapes(given: InputShapes | None, feed: Feed) -> InputShapes:
    return {**(given or {}), **{name: array.shape for name, array in feed.items()}}


def _several(values: Collection[T]) -> list[T]:
    """One name where several may be given means that name, not its letters."""
    return [values] if isinstance(values, str | os.PathLike) else list(values)  # type: ignore[list-item]
