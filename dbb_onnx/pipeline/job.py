"""One model on its way through the steps that the API's functions share: read, rewrite, verify, write."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Feed, Inputs, named, read_inputs
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.runner import Subject
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.whole import compare_models
from dbb_onnx.errors import InputError, VerificationError
from dbb_onnx.explain.recorder import Recorder
from dbb_onnx.files import protos
from dbb_onnx.files.reading import ModelOrPath, open_model
from dbb_onnx.files.storage import is_external
from dbb_onnx.files.writing import save, serialized_size
from dbb_onnx.graph.annotation import annotate
from dbb_onnx.graph.context import Context, InputShapes
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.declarations import ANNOTATE
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.report.record import Comparison, Report, Verification

OLDEST_OPSET = 7  # before it, operators broadcast by other rules
log = logging.getLogger("dbb_onnx")


class Result(NamedTuple):
    model: ModelProto
    report: Report


@dataclass(frozen=True)
class Rewriting:
    passes: Sequence[Pass]
    keep: Sequence[str]
    input_shapes: InputShapes


class Job:
    def __init__(self, model: ModelOrPath, rewriting: Rewriting, inputs: Inputs | None = None) -> None:
        self.rewriting = rewriting
        self.original, self.storage = open_model(model)
        self.feed: Feed = read_inputs(inputs, self.original)
        self.feeds: Feeds | None = None
        self.shapes = {
            **named(rewriting.input_shapes, self.original),
            **{name: array.shape for name, array in self.feed.items()},
        }
        if 0 < (opset := protos.opset(self.original)) < OLDEST_OPSET:
            raise InputError(
                f"The model uses opset {opset}, and the oldest supported is {OLDEST_OPSET}; "
                "convert it with onnx.version_converter."
            )

    def check_weights(self, are_needed: bool) -> None:
        if self.storage.is_complete:
            return
        if are_needed:
            raise InputError("The model's external weights are not loaded; pass its path instead of the model.")
        log.warning("Weights in external files are not loaded, so their nodes stay as they are; pass the model's path.")

    def view(self, model: ModelProto) -> Graph:
        return Graph(model.graph, Context(model, self.storage, self.rewriting.keep, self.shapes))

    def rewrite(self, recorder: Recorder | None = None, check: RegionCheck | None = None) -> Graph:
        def read() -> Graph:
            graph = self.view(self.original)
            self.feeds = Feeds(graph, self.feed) if check else None
            return graph

        graph = Driver(self.rewriting.passes, check, recorder).run(read)
        if recorder:
            recorder.report.before.file_bytes = self.storage.size or serialized_size(self.original)
        return graph

    def written_out(self, graph: Graph) -> ModelProto:
        model = graph.to_model()
        if ANNOTATE in self.rewriting.passes:
            annotate(
                graph,
                model.graph,
                lambda: (self.storage.size or serialized_size(self.original), serialized_size(model)),
            )
        return model

    def rewrite_and_verify(self, settings: Settings | None, explain: bool) -> Result:
        recorder, verification = Recorder(explain), Verification()
        graph = self.rewrite(recorder, RegionCheck(settings, verification) if settings else None)
        result = Result(self.written_out(graph), recorder.report)
        if settings:
            verification.comparisons, result.report.verification = self.compare(result, settings), verification
            if failure := verification.failure(settings.strict):
                raise VerificationError(failure, verification)
        return result

    def compare(self, result: Result, settings: Settings) -> list[Comparison]:
        log.info("Verifying the whole model")
        first = Subject(self.original, self.storage, result.report.before)
        second = Subject(result.model, self.storage, result.report.after)
        return compare_models(first, second, settings, self.feeds or Feeds(self.view(self.original), self.feed))

    def load_weights(self, model: ModelProto) -> ModelProto:
        for tensor in filter(is_external, protos.tensors(model) if self.storage.model else ()):
            self.storage.load(tensor)
        return model

    def write(self, result: Result, output: str | os.PathLike[str] | None) -> None:
        if output is None:
            result.report.after.file_bytes = serialized_size(result.model)
        else:
            log.info("Writing")
            result.report.after.file_bytes = save(result.model, Path(output), self.storage)
