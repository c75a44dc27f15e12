"""One model on its way through the steps that the API's functions share: read, rewrite, convert, verify, write."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from dbb_onnx.checks.baseline import Baseline
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Inputs, named, read_inputs
from dbb_onnx.checks.harness import Subject
from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import ON_THE_CPU, Settings
from dbb_onnx.checks.stages import WHOLE_BYTES
from dbb_onnx.checks.whole import compare_models
from dbb_onnx.convert.interface import rename
from dbb_onnx.convert.plan import Prepared
from dbb_onnx.convert.sizes.fixing import declare_outputs
from dbb_onnx.convert.strip import strip
from dbb_onnx.errors import InputError, VerificationError
from dbb_onnx.explain.census import count
from dbb_onnx.explain.recorder import Recorder, joined
from dbb_onnx.files import protos
from dbb_onnx.files.reading import ModelOrPath, open_model
from dbb_onnx.files.storage import is_external
from dbb_onnx.files.writing import save, serialized_size
from dbb_onnx.graph import Context, Graph
from dbb_onnx.graph.annotation import annotate
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.cleanup.declarations import ANNOTATE
from dbb_onnx.passes.cleanup.inline_if import PASS as INLINE_IF
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.pipeline.options import Options
from dbb_onnx.report.record import Comparison, Counts, Verification
from dbb_onnx.report.report import Report

log = logging.getLogger("dbb_onnx")


class Result(NamedTuple):
    model: ModelProto
    report: Report


class Job:
    """Without `settings` nothing is verified. `explain` is None where no report is wanted."""

    def __init__(
        self,
        model: ModelOrPath,
        options: Options,
        settings: Settings | None = None,
        explain: bool | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        self.options, self.settings, self._explain, self._verification = options, settings, explain, Verification()
        self._check = RegionCheck(settings, self._verification) if settings else None
        self._reports: list[Report] = []  # of each run of the driver
        self.shapes: dict[str, Sequence[int]] = {}
        self.asked_for = frozenset([TensorProto.FLOAT] if options.conversions.dtype == "float32" else [])
        self._feeds: Feeds | None = None
        self._has_zeros = False
        self.original, self.storage = open_model(model)
        with self.storage.unchanged():
            self.prepared = Prepared(
                self.original, self.storage, options.conversions, settings or ON_THE_CPU, self._merged
            )
        self.source, self._has_zeros = self.prepared.model, self.prepared.has_zeros
        samples = read_inputs(inputs, self.source)
        self.given = [{name: each[name] for name in each if name not in self.prepared.values} for each in samples]
        self.shapes |= named(options.input_shapes, self.source)
        self.shapes |= {name: array.shape for name, array in self.given[0].items()}

    def check_weights(self, are_needed: bool) -> None:
        if self.storage.is_complete:
            return
        if are_needed:
            raise InputError("The model's external weights are not loaded; pass its path instead of the model.")
        log.warning("Weights in external files are not loaded, so their nodes stay as they are; pass the model's path.")

    def view(self, model: ModelProto) -> Graph:
        options = self.options
        context = Context(model, self.storage, options.keep, self.shapes, options.target, self._has_zeros)
        return Graph(model.graph, context)

    @property
    def feeds(self) -> Feeds:
        self._feeds = self._feeds or Feeds(self.view(self.source), self.given)
        return self._feeds

    def rewritten(self) -> Result:
        """Verified, and not yet in float16, whose tolerance would hide a wrong rewrite."""
        graph, wanted = self.view(self.source), self.options.conversions
        with self._head_start(graph) as early:
            graph = self._run(graph, self.options.passes, is_main=True)
            if wanted.opset and wanted.opset < graph.context.opset:
                from dbb_onnx.convert.opsets.lowering import lowered

                model, replacements = lowered(graph.to_model(), self.storage, wanted.opset)
                self._reports += [Report(replacements=replacements)] if self._reports else []
                graph = self._run(self.view(model), self.options.passes)
            result = self._built(graph)
            self.verify(result, early)
        return result

    def _head_start(self, graph: Graph) -> AbstractContextManager[Baseline | None]:
        """The original runs while it is rewritten, unless both at once would take too much memory."""
        if not self.settings or self.source is not self.original:
            return nullcontext()
        self._feeds = Feeds(graph, self.given)
        if "cpu" not in self.settings.providers or self.storage.size > WHOLE_BYTES:
            return nullcontext()
        return Baseline(Subject(self.original, self.storage, graph.memo(count)), self._feeds, self.settings, "cpu")

    def _run(self, graph: Graph, passes: Sequence[Pass], is_main: bool = False) -> Graph:
        options, model, unused = self.options, graph.context.model, [graph]
        is_recorded = self._explain is not None or options.conversions.keep_float32  # which follows the replacements
        recorder = Recorder(options.all_passes, bool(self._explain)) if is_recorded else None
        lowerings = options.target.lowerings if passes is options.passes else ()
        driver = Driver(passes, self._check, recorder, lowerings=lowerings, users=options.users if is_main else ())
        graph = driver.run(lambda: unused.pop() if unused else self.view(model))
        self._reports += [recorder.report] if recorder else []
        return graph

    def _merged(self, model: ModelProto) -> ModelProto:
        return self._run(
            self.view(model), [each for each in self.options.passes if not each.beyond_blocks or each is INLINE_IF]
        ).to_model()

    def _built(self, graph: Graph) -> Result:
        model, wanted, report = graph.to_model(), self.options.conversions, joined(self._reports)
        if self._reports and self.source is not self.original:
            report.before = count(self._view_of_reference(self.original))
            report.before.multiply_adds = count(self._view_of_reference(self.prepared.whole)).multiply_adds
        report.before.file_bytes = self._input_bytes() if self._reports else None
        report.verification = self._verification if self.settings else None
        if wanted.fix_shapes or wanted.fix_values or wanted.from_tensors or wanted.to_tensors or wanted.slice_outputs:
            declare_outputs(model, graph)
        if ANNOTATE in self.options.passes:
            annotate(graph, model.graph, lambda: (self._input_bytes(), serialized_size(model)))
        report.conversions = self.prepared.sentences(model)
        if wanted.strip:  # only now, as the report names blocks by their metadata
            report.conversions.append(f"Stripped {strip(model):,} bytes of doc strings and node metadata.")
        return Result(model, report)

    def _input_bytes(self) -> int:
        return self.storage.size or serialized_size(self.original)

    def _view_of_reference(self, model: ModelProto) -> Graph:
        """It is looked at with the sizes of the model that is rewritten, unless its own fixed ones were changed."""
        values = {name: array.shape for name, array in self.prepared.values.items()}
        inputs = (
            {value.name for value in model.graph.input}
            if model is not self.original or self.prepared.whole is model
            else ()
        )
        shapes = {name: shape for name, shape in (self.shapes | values).items() if name in inputs}
        return Graph(model.graph, Context(model, self.storage, input_shapes=shapes, has_zeros=self._has_zeros))

    def verify(self, result: Result, early: Baseline | None = None) -> None:
        if self.settings:
            self._verification.comparisons = self.compare(result, self.settings, early=early)
            if failure := self._verification.failure(self.settings.strict):
                raise VerificationError(failure, self._verification)

    def compare(
        self, result: Result, settings: Settings, tf32: bool = False, early: Baseline | None = None
    ) -> list[Comparison]:
        """With the first reference that runs."""
        log.info("Verifying the whole model")
        settings, prepared = settings._replace(asked_for=self.asked_for), self.prepared
        second = Subject(result.model, self.storage, result.report.after, tf32)
        for model, handed, note, gap in prepared.references(list(self.shapes)):
            if model is self.original is self.source:
                counts, feeds = result.report.before, self.feeds
            else:
                graph = self._view_of_reference(model)
                counts, feeds = count(graph), Feeds(graph, [sample | prepared.values for sample in self.given])
                feeds.narrow_as(self._feeds or feeds)
            comparisons = compare_models(Subject(model, self.storage, counts), second, settings, feeds, handed, early)
            if any(each.compared or each.mismatches for each in comparisons):
                for each in comparisons:
                    each.notes += filter(None, [note, *prepared.notes])
                    each.gaps += filter(None, [gap, *prepared.gaps])
                return comparisons
        self._check_fixed_sizes(comparisons[0], result.report.before, settings)
        return comparisons

    def _check_fixed_sizes(self, failed: Comparison, counts: Counts, settings: Settings) -> None:
        """If the original runs, but not at the sizes to fix, the result would not run at all."""
        reason, wanted = next(iter(failed.not_compared.values()), ""), self.options.conversions
        if (wanted.fix_shapes or wanted.fix_values) and reason.startswith("the original does not"):
            original = Subject(self.original, self.storage, counts)
            feeds = Feeds(Graph.of(self.original, self.storage))
            if compare_models(original, original, settings, feeds)[0].compared:
                cause = reason.partition(": ")[2].rpartition("; ")[0].rstrip(".")
                raise InputError(f"The model does not run at the sizes or values to fix: {cause}; give others.")

    def finish(self, result: Result, loads_weights: bool) -> ModelProto:
        """Names change last, as every check goes by the old ones."""
        rename(result.model, self.options.conversions.rename)
        for tensor in filter(is_external, protos.tensors(result.model) if loads_weights and self.storage.model else ()):
            self.storage.load(tensor)
        return result.model

    def write(self, result: Result, output: str | os.PathLike[str] | None) -> None:
        if output is None:
            result.report.after.file_bytes = serialized_size(result.model)
        else:
            log.info("Writing")
            result.report.after.file_bytes = save(result.model, Path(output), self.storage)
