"""Compare two whole models on the same inputs."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto, helper

from dbb_onnx import limits, runtime
from dbb_onnx.checks import portable, ties
from dbb_onnx.checks.compare import Verdict, compare, worst
from dbb_onnx.checks.feeds import Feed, make_feeds, required_inputs
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.checks.stages import stages
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.files.loading import loadable
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.context import InputShapes
from dbb_onnx.report.record import Comparison, Counts, Mismatch

Values = dict[str, Any]
HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
MOST_SLACK = 4  # times the tolerance, however much a half-precision model amplifies its own rounding


class Subject(NamedTuple):
    model: ModelProto
    storage: Storage
    counts: Counts


def compare_models(
    first: Subject, second: Subject, settings: Settings, given: Feed, shapes: InputShapes
) -> list[Comparison]:
    comparisons = [Comparison(provider) for provider in settings.providers]
    outputs = [value.name for value in first.model.graph.output]
    for comparison in comparisons:
        comparison.mismatches += _interface_mismatches(first.model, second.model, comparison.provider)
        if comparison.mismatches:
            continue
        try:
            _check_comparable(first.counts, second.counts)
            _Run(first, second, settings, comparison).compare(make_feeds(first.model, given, shapes))
            reason = "it has no finite value on these inputs; give real ones with --inputs"
        except Refusal as refusal:
            reason = refusal.reason
        except MemoryError:
            reason = "there is not enough memory"
        seen = {*comparison.compared, *(mismatch.tensor for mismatch in comparison.mismatches)}
        comparison.not_compared = {name: reason for name in outputs if name not in seen}
    return comparisons


def _interface_mismatches(first: ModelProto, second: ModelProto, provider: str) -> Iterator[Mismatch]:
    for kind, ours, theirs in (
        ("input", required_inputs(first), required_inputs(second)),
        ("output", first.graph.output, second.graph.output),
    ):
        for name in sorted({value.name for value in ours} ^ {value.name for value in theirs}):
            yield Mismatch(name, provider, inf, f"is an {kind} of only one of the models")


def _check_comparable(*models: Counts) -> None:
    if random := sorted(models[0].random):
        raise Refusal(f"the model draws random numbers ({', '.join(random)})")
    if max(counts.largest_tensor for counts in models) > limits.VERIFIED_ELEMENTS:
        raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")


class _Run:
    """One comparison on one provider. Only one of the models is loaded at a time."""

    def __init__(self, first: Subject, second: Subject, settings: Settings, comparison: Comparison) -> None:
        self.first, self.second, self.settings, self.comparison = first, second, settings, comparison
        types = first.counts.types | second.counts.types
        self.widened = types & portable.UNSUPPORTED_TYPES.keys()
        if not {"Conv", "ConvTranspose", "AveragePool"} & first.counts.operators:
            self.widened -= {TensorProto.DOUBLE}
        self.tolerance: Tolerance = settings.tolerance(types | ({TensorProto.FLOAT} if self.widened else set()))
        comparison.notes += [
            f"{portable.UNSUPPORTED_TYPES[dtype]} was run as float32" for dtype in sorted(self.widened)
        ]

    def compare(self, attempts: Iterable[list[Feed]]) -> None:
        errors = []
        for feeds in attempts:
            expected = self._results(self.first, feeds)
            if runs := [(feed, got) for feed, got in zip(feeds, expected, strict=True) if isinstance(got, dict)]:
                break
            errors += expected
        else:
            raise Refusal(f"the original does not run: {errors[0]}; --input-shape, --inputs or --custom-ops may help")
        results = self._results(self.second, [feed for feed, _ in runs])
        verdicts = [self._judge(feed, wanted, found) for (feed, wanted), found in zip(runs, results, strict=True)]
        self._record({name: worst([each[name] for each in verdicts]) for name in verdicts[0]})

    def _judge(self, feed: Feed, wanted: Values, found: Values | runtime.RunError) -> dict[str, Verdict]:
        if isinstance(found, runtime.RunError):
            return dict.fromkeys(wanted, Verdict(inf, f"cannot be computed: {found}"))
        verdicts = {name: compare(value, found[name], self.tolerance) for name, value in wanted.items()}
        if any(verdict.problem for verdict in verdicts.values()):
            return self._past_ties(feed) or self._past_half_precision(feed, wanted, found) or verdicts
        return verdicts

    def _record(self, verdicts: dict[str, Verdict]) -> None:
        comparison = self.comparison
        for name, verdict in verdicts.items():
            comparison.error = max(comparison.error, verdict.error)
            if verdict.problem:
                comparison.mismatches.append(Mismatch(name, comparison.provider, verdict.error, verdict.detail))
            elif verdict.is_evidence:
                comparison.compared.append(name)

    def _past_ties(self, feed: Feed) -> dict[str, Verdict] | None:
        """The verdicts on the outputs, if near ties explain every difference."""
        first, second = self.first, self.second
        if not (cuts := ties.find_cuts(first.model, second.model)):
            return None
        (wanted,) = self._results(first._replace(model=ties.exposing(first.model, [cut.first for cut in cuts])), [feed])
        if isinstance(wanted, runtime.RunError):
            return None
        # Integers at a cut come from an earlier one, and so agree exactly or not at all.
        types = [helper.np_dtype_to_tensor_dtype(wanted[cut.first].dtype) for cut in cuts]
        fed = feed | {cut.fed: wanted[cut.first] for cut in cuts}
        (found,) = self._results(second._replace(model=ties.cut_open(second.model, cuts, types)), [fed])
        if isinstance(found, runtime.RunError):
            return None
        verdicts = {
            value.name: compare(wanted[value.name], found[value.name], self.tolerance)
            for value in first.model.graph.output
        }
        arrivals = [compare(wanted[cut.first], found[cut.second], self.tolerance) for cut in cuts]
        if any(verdict.problem for verdict in (*verdicts.values(), *arrivals)):
            return None
        self._note("rounding tipped a near tie, so the models were compared before and after it")
        error = max(verdict.error for verdict in arrivals)
        return {name: verdict._replace(error=max(error, verdict.error)) for name, verdict in verdicts.items()}

    def _past_half_precision(self, feed: Feed, wanted: Values, found: Values) -> dict[str, Verdict] | None:
        """The verdicts on the outputs, if the original's own rounding is about as large as the difference."""
        if self.settings.rtol is not None or not (halves := self.first.counts.types & HALVES):
            return None
        shaken = portable.as_float32(self.first.model, self.first.storage, halves, shaken=True)
        (other,) = self._results(self.first._replace(model=shaken), [portable.feed_as_float32(feed, halves)])
        if isinstance(other, runtime.RunError):
            return None
        verdicts = {}
        for name, value in wanted.items():
            own = (
                compare(value, other[name].astype(value.dtype), self.tolerance).error
                if hasattr(value, "dtype")
                else 0.0
            )
            rtol = min(max(self.tolerance.rtol, 2 * own), MOST_SLACK * self.tolerance.rtol)
            verdicts[name] = compare(value, found[name], self.tolerance._replace(rtol=rtol))
        if any(verdict.problem for verdict in verdicts.values()):
            return None
        self._note("that is within twice what rounding its weights does to the original")
        return verdicts

    def _note(self, note: str) -> None:
        if note not in self.comparison.notes:
            self.comparison.notes.append(note)

    def _results(self, subject: Subject, feeds: Sequence[Feed]) -> list[Values | runtime.RunError]:
        model, storage, _ = subject
        if self.widened:
            model = portable.as_float32(model, storage, self.widened)
            feeds = [portable.feed_as_float32(feed, self.widened) for feed in feeds]
        if not any(portable.has_same_with_dilation(node) for graph in protos.all_graphs(model) for node in graph.node):
            return self._run(model, storage, feeds)
        self._note("SAME padding with dilation was run as explicit padding")
        padded = (
            portable.with_explicit_pads(model, storage, {name: a.shape for name, a in feed.items() if a.size})
            for feed in feeds
        )
        return [result for copy, feed in zip(padded, feeds, strict=True) for result in self._run(copy, storage, [feed])]

    def _run(self, model: ModelProto, storage: Storage, feeds: Sequence[Feed]) -> list[Values | runtime.RunError]:
        results: list[Values | runtime.RunError] = list(feeds)
        for stage in stages(model, storage):
            with loadable(stage, storage) as (ready, folder):
                results = self._run_stage(ready, folder, results)
        names = [value.name for value in model.graph.output]
        return [{name: values[name] for name in names} if isinstance(values, dict) else values for values in results]

    def _run_stage(
        self, model: ModelProto, folder: Path | None, given: list[Values | runtime.RunError]
    ) -> list[Values | runtime.RunError]:
        try:
            session = runtime.Session(
                model, self.comparison.provider, data_folder=folder, custom_ops=self.settings.custom_ops
            )
        except runtime.RunError as error:
            return [error] * len(given)
        names, results = {value.name for value in model.graph.input}, list(given)
        for index, values in enumerate(given):
            try:
                if isinstance(values, dict):
                    results[index] = values | session.run({name: values[name] for name in names & values.keys()})
            except runtime.RunError as error:
                results[index] = error
        return results
