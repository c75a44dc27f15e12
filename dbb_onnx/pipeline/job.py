"""One model on its way through the steps that the API's functions share: read, rewrite, verify, write."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from dbb_onnx.checks.baseline import Baseline
from dbb_onnx.checks.feeds import Feeds, Range
from dbb_onnx.checks.given import Inputs, fixed_in_second, named, read_inputs
from dbb_onnx.checks.harness import Subject
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import SECONDS, Settings
from dbb_onnx.checks.stages import WHOLE_BYTES
from dbb_onnx.checks.whole import compare_models
from dbb_onnx.convert.plan import Prepared
from dbb_onnx.convert.shapes import declare_outputs
from dbb_onnx.convert.strip import strip
from dbb_onnx.errors import InputError, VerificationError
from dbb_onnx.explain.census import count
from dbb_onnx.explain.recorder import Recorder
from dbb_onnx.files import protos
from dbb_onnx.files.reading import ModelOrPath, open_model
from dbb_onnx.files.storage import is_external
from dbb_onnx.files.writing import save, serialized_size
from dbb_onnx.graph import Context, Graph
from dbb_onnx.graph.annotation import annotate
from dbb_onnx.passes.cleanup.declarations import ANNOTATE
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.pipeline.options import Options
from dbb_onnx.report.record import Comparison, Counts, Verification
from dbb_onnx.report.report import Report

log = logging.getLogger("dbb_onnx")


class Result(NamedTuple):
    model: ModelProto
    report: Report


class Job:
    def __init__(self, model: ModelOrPath, options: Options, inputs: Inputs | None = None) -> None:
        self.options = options
        self.original, self.storage = open_model(model)
        with self.storage.unchanged():
            self.prepared = Prepared(self.original, self.storage, options.conversions)
        self.source = self.prepared.model
        self.given = read_inputs(inputs, self.source)
        self.feeds: Feeds | None = None
        self._too_wide: set[Range] = set()
        self._is_in_float16 = False
        self.shapes = {
            **named(options.input_shapes, self.source),
            **{name: array.shape for name, array in self.given[0].items()},
        }

    def check_weights(self, are_needed: bool) -> None:
        if self.storage.is_complete:
            return
        if are_needed:
            raise InputError("The model's external weights are not loaded; pass its path instead of the model.")
        log.warning("Weights in external files are not loaded, so their nodes stay as they are; pass the model's path.")

    def view(self, model: ModelProto) -> Graph:
        return Graph(model.graph, Context(model, self.storage, self.options.keep, self.shapes, self.options.target))

    def rewrite(
        self, recorder: Recorder | None = None, check: RegionCheck | None = None, first: Graph | None = None
    ) -> Graph:
        """`first` is a view of the source, if there is one already."""
        unused = [first] if first else []

        def read() -> Graph:
            return unused.pop() if unused else self.view(self.source)

        options = self.options
        graph = Driver(options.passes, check, recorder, lowerings=options.target.lowerings, users=options.users).run(
            read
        )
        if recorder:
            if self.source is not self.original:
                recorder.report.before = count(Graph(self.original.graph, self._context_of(self.original)))
            recorder.report.before.file_bytes = self._input_bytes()
        return graph

    def _input_bytes(self) -> int:
        return self.storage.size or serialized_size(self.original)

    def _context_of(self, model: ModelProto) -> Context:
        """For the original or a reference, which is looked at with the sizes of the model that is rewritten."""
        inputs = {value.name for value in model.graph.input}
        shapes = {**fixed_in_second(model, self.prepared.whole), **self.shapes}
        return Context(model, self.storage, input_shapes={name: shapes[name] for name in shapes if name in inputs})

    def build(self, graph: Graph, report: Report) -> Result:
        model, wanted = graph.to_model(), self.options.conversions
        if wanted.fix_shapes or wanted.from_tensors or wanted.to_tensors:
            declare_outputs(model, graph)
        if ANNOTATE in self.options.passes:
            annotate(graph, model.graph, lambda: (self._input_bytes(), serialized_size(model)))
        report.conversions = self.prepared.sentences(model)
        if wanted.strip:  # only now, as the report names blocks by their metadata
            report.conversions.append(f"Stripped {strip(model):,} bytes of doc strings and node metadata.")
        return Result(model, report)

    def rewrite_and_verify(self, settings: Settings | None, explain: bool) -> Result:
        recorder, verification = Recorder(self.options.all_passes, explain), Verification()
        graph = self.view(self.source)
        with self._head_start(graph, settings) if settings else nullcontext() as early:
            graph = self.rewrite(recorder, RegionCheck(settings, verification) if settings else None, graph)
            result = self.build(graph, recorder.report)
            result.report.verification = verification if settings else None
            self._verify(result, settings, early)  # before float16, whose tolerance would hide a wrong rewrite
        if self.options.conversions.dtype:
            result = self.in_float16(result, settings)
            self._verify(result, settings)
        return result

    def _head_start(self, graph: Graph, settings: Settings) -> AbstractContextManager[Baseline | None]:
        """The original runs while it is rewritten, unless both at once would take too much memory."""
        self.feeds = Feeds(graph, self.given)
        if self.source is not self.original or "cpu" not in settings.providers or self.storage.size > WHOLE_BYTES:
            return nullcontext()
        return Baseline(Subject(self.original, self.storage, graph.memo(count)), self.feeds, settings, "cpu")

    def in_float16(self, result: Result, settings: Settings | None) -> Result:
        from dbb_onnx.convert.precision import to_float16

        settings = settings or Settings(["cpu"], (), None, None, False, SECONDS)
        model, sentences, self._too_wide = to_float16(self.view(result.model), self._source_feeds(), settings)
        self._is_in_float16 = True
        result.report.conversions += sentences
        result.report.after = count(self.view(model))
        return Result(model, result.report)

    def _source_feeds(self) -> Feeds:
        return self.feeds or Feeds(self.view(self.source), self.given)

    def _verify(self, result: Result, settings: Settings | None, early: Baseline | None = None) -> None:
        if settings and (verification := result.report.verification):
            verification.comparisons = self.compare(result, settings, early=early)
            if failure := verification.failure(settings.strict):
                raise VerificationError(failure, verification)

    def compare(
        self, result: Result, settings: Settings, tf32: bool = False, early: Baseline | None = None
    ) -> list[Comparison]:
        """With the first reference that runs."""
        log.info("Verifying the whole model")
        if self._is_in_float16:
            settings = settings._replace(asked_for=frozenset([TensorProto.FLOAT16]))
        second = Subject(result.model, self.storage, result.report.after, tf32)
        for model, handed, note, gap in self.prepared.references(list(self.shapes)):
            if model is self.original is self.source:
                counts, feeds = result.report.before, self._source_feeds()
            else:
                graph = Graph(model.graph, self._context_of(model))
                counts, feeds = count(graph), Feeds(graph, self.given)
            feeds.left_out = self._too_wide
            comparisons = compare_models(Subject(model, self.storage, counts), second, settings, feeds, handed, early)
            if any(each.compared or each.mismatches for each in comparisons):
                for each in comparisons:
                    each.notes += filter(None, [note])
                    each.gaps += filter(None, [gap])
                return comparisons
        self._check_fixed_sizes(comparisons[0], result.report.before, settings)
        return comparisons

    def _check_fixed_sizes(self, failed: Comparison, counts: Counts, settings: Settings) -> None:
        """If the original runs, but not at the sizes to fix, the result would not run at all."""
        reason = next(iter(failed.not_compared.values()), "")
        if self.options.conversions.fix_shapes and reason.startswith("the original does not"):
            original = Subject(self.original, self.storage, counts)
            feeds = Feeds(Graph.of(self.original, self.storage))
            if compare_models(original, original, settings, feeds)[0].compared:
                cause = reason.partition(": ")[2].rpartition("; ")[0].rstrip(".")
                raise InputError(f"The model does not run at the sizes to fix: {cause}; give --fix-shape others.")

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
