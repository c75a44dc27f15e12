"""Compare two whole models on the same inputs."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter

import numpy as np
from onnx import ModelProto, TensorProto, helper

from dbb_onnx import limits, runtime
from dbb_onnx.algebra import Array
from dbb_onnx.checks import cuts, portable
from dbb_onnx.checks.compare import Verdict, arrays_in, compare, worst
from dbb_onnx.checks.cuts import ARRIVING, Cut
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.harness import Harness, Outcome, Runner, Subject, Values
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.checks.trials import Sample, Trials
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph.functions import expanded_size
from dbb_onnx.report.record import Comparison, Mismatch

STAGE_SHARE = 1 / 4  # of the float32 tolerance: many stages must not each use all of it
Verdicts = dict[str, Verdict]


def compare_models(
    first: Subject, second: Subject, settings: Settings, feeds: Feeds, handed: Sequence[str] | None = None
) -> list[Comparison]:
    """With `handed`, the second model is a part of the first, which computes these inputs for it."""
    comparisons = [Comparison(provider) for provider in settings.providers]
    for comparison in comparisons:
        if handed is None:
            comparison.mismatches += _interface_mismatches(first.model, second.model, comparison.provider)
        if comparison.mismatches:
            continue
        try:
            check_size(first.model, second.model)
            if max(first.counts.largest_tensor, second.counts.largest_tensor) > limits.VERIFIED_ELEMENTS:
                raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")
            comparer = _Comparer(first, second, settings, comparison)
            with comparer.harness:
                comparer.compare(feeds, handed or ())
        except (Refusal, MemoryError) as error:
            reason = str(error) or "there is not enough memory"
            comparison.not_compared = {value.name: reason for value in second.model.graph.output}
    return comparisons


def check_size(*models: ModelProto) -> None:
    """Loading a model cannot be stopped half way, so one that would take too long is not started."""
    if max(map(expanded_size, models)) > limits.VERIFIED_CALL_NODES:
        raise Refusal(f"its function calls expand to more than {limits.VERIFIED_CALL_NODES:,} nodes")


def _interface_mismatches(first: ModelProto, second: ModelProto, provider: str) -> Iterator[Mismatch]:
    for kind, ours, theirs in (
        ("input", required_inputs(first), required_inputs(second)),
        ("output", first.graph.output, second.graph.output),
    ):
        for name in sorted({value.name for value in ours} ^ {value.name for value in theirs}):
            yield Mismatch(name, provider, inf, f"is an {kind} of only one of the models")


class _Comparer:
    """One comparison on one provider. Only one of the models is loaded at a time."""

    def __init__(self, first: Subject, second: Subject, settings: Settings, comparison: Comparison) -> None:
        self.first, self.second, self.settings, self.comparison = first, second, settings, comparison
        self._amplifies = False  # as some sample has shown, so the others start with the cuts that it needed
        types = first.counts.types | second.counts.types
        widened = types & portable.UNSUPPORTED_TYPES.keys()
        if not {"Conv", "ConvTranspose", "AveragePool"} & first.counts.operators:
            widened -= {TensorProto.DOUBLE}
        self.tolerance = settings.tolerance(types | ({TensorProto.FLOAT} if widened else set()))
        comparison.notes += [f"{portable.UNSUPPORTED_TYPES[dtype]} was run as float32" for dtype in sorted(widened)]
        shared = _written_names(first.model) & _written_names(second.model) if first.counts.random else set()
        self.harness = Harness(comparison.provider, settings.custom_ops, widened, shared, settings.seconds)
        self.harness.notes = comparison.notes

    def compare(self, feeds: Feeds, handed: Sequence[str]) -> None:
        self.comparison.notes += feeds.notes
        feeds.aim_at_differences(self.second.model, self.second.storage, self.first.storage)
        values_matter = not _has_same_arithmetic(self.first, self.second)
        with Runner(self.harness, self.first.model, self.first.storage) as original:
            try:
                samples = Trials(feeds, original, self.first.counts, values_matter).samples
            except runtime.RunError as error:
                raise Refusal(f"the original does not load: {error}; --custom-ops may help") from error
        for sample in samples:
            sample.feed.update({name: sample.expected.pop(name) for name in handed})
        found = self._run(self.second, [sample.feed for sample in samples])
        self.comparison.mismatches += original.moved_to_cpu()
        if isinstance(found[0], runtime.TimeLimit):
            raise Refusal(f"{found[0]}; smaller --inputs or more --verify-seconds may help")
        pairs = [pair for pair in zip(samples, found, strict=True) if not isinstance(pair[1], runtime.TimeLimit)]
        verdicts = [self._judge(sample.expected, outcome) for sample, outcome in pairs]
        doubted = [at for at, each in enumerate(verdicts) if _differs(each) and isinstance(pairs[at][1], dict)]
        for at in reversed(doubted):  # later samples are mostly smaller
            if self._amplifies and pairs[at][0].is_blown_up:  # it was bound to differ, and quieter noise stands in
                del verdicts[at]
            elif second_look := self._second_look(pairs[at][0]):
                verdicts[at] = second_look
            else:
                break
        for name in samples[0].expected:
            verdict = worst([each[name] for each in verdicts])
            has_agreed = verdict.is_evidence and not verdict.problem
            if feeds.facts and values_matter and has_agreed and self._is_stuck(name, samples):
                verdict = self._behind_saturation(name, samples)
            self._record(name, verdict)

    def _run(self, subject: Subject, feeds: Sequence[Feed], model: ModelProto | None = None) -> list[Outcome]:
        with Runner(self.harness, model or subject.model, subject.storage, subject.tf32) as runner:
            try:
                return runner(feeds, max(self.harness.seconds_left, self.settings.seconds / 8))
            except runtime.RunError as error:
                return [error] * len(feeds)

    def _judge(self, expected: Values, found: Outcome) -> Verdicts:
        if isinstance(found, runtime.RunError):
            return dict.fromkeys(expected, Verdict(inf, f"cannot be computed: {found}"))
        return {name: compare(value, found[name], self.tolerance) for name, value in expected.items()}

    def _record(self, name: str, verdict: Verdict) -> None:
        comparison = self.comparison
        comparison.error = max(comparison.error, verdict.error)
        if not verdict.is_evidence:
            why = verdict.problem or "it has no finite value on these inputs"
            comparison.not_compared[name] = f"{why}; give real ones with --inputs"
        elif verdict.problem:
            comparison.mismatches.append(Mismatch(name, comparison.provider, verdict.error, verdict.detail))
        else:
            comparison.compared.append(name)

    def _is_stuck(self, name: str, samples: list[Sample]) -> bool:
        """Whether an output that depends on the data was the same whatever the data."""
        if name in self.first.counts.fixed_outputs:
            return False
        values = [list(arrays_in(sample.expected[name])) for sample in samples]
        is_flat = len({value for each in values for array in each for value in array.flat[:1]}) < 2
        if is_flat and all((array == array.flat[0]).all() for each in values for array in each if array.size):
            return True
        return len(values) > 1 and all(
            len(each) == len(values[0]) and all(map(np.array_equal, each, values[0])) for each in values
        )

    def _behind_saturation(self, name: str, samples: list[Sample]) -> Verdict:
        """Such an output shows nothing, but what it is made from may."""
        stuck = Verdict(problem="it is constant on the generated inputs", is_evidence=False)
        if not (cut := cuts.behind_saturation(self.first.model, self.second.model, name)):
            return stuck
        feeds = [sample.feed for sample in samples]
        ours = self._run(self.first, feeds, cuts.exposing(self.first.model, [cut.first]))
        theirs = self._run(self.second, feeds, cuts.exposing(self.second.model, [cut.second]))
        pairs = [
            (a[cut.first], _widened(b[cut.second], a[cut.first]))
            for a, b in zip(ours, theirs, strict=True)
            if isinstance(a, dict) and isinstance(b, dict)
        ]
        if len({value for a, _ in pairs for value in (a.min(initial=0), a.max(initial=0), a.sum())} - {0}) < 2:
            return stuck
        self.harness.note(f"'{name}' is constant on the generated inputs, so '{cut.first}' was compared too")
        return worst([compare(a, b, self.tolerance) for a, b in pairs])

    def _second_look(self, sample: Sample) -> Verdicts | None:
        for at_every_change in (self._amplifies, not self._amplifies):
            if verdicts := self._in_stages(sample, at_every_change):
                cause = "the model amplifies its own rounding" if at_every_change else "rounding tipped a near tie"
                self.harness.note(f"{cause}, so the models were compared in stages")
                self._amplifies |= at_every_change
                return verdicts
        return None

    def _in_stages(self, sample: Sample, at_every_change: bool) -> Verdicts | None:
        """The verdicts on the outputs, if the models agree from cut to cut."""
        first, second, tolerance = self.first, self.second, self.tolerance
        if at_every_change and self.settings.rtol is not None:  # the user has said how far outputs may differ
            return None
        if at_every_change and tolerance == self.settings.tolerance([TensorProto.FLOAT]):
            tolerance = tolerance._replace(rtol=tolerance.rtol * STAGE_SHARE)
        find = cuts.after_changed_nodes if at_every_change else cuts.before_abrupt_nodes
        if not (found := find(first.model, second.model)):
            return None
        (values,) = self._run(first, [sample.feed], cuts.exposing(first.model, [cut.first for cut in found]))
        if not isinstance(values, dict):
            return None
        shared = cuts.fitting({cut: values[cut.first] for cut in found}, second.model, second.storage)

        def arrivals(subject: Subject, given: Feed) -> Outcome:
            types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in given.items()}
            return self._run(subject, [sample.feed | given], cuts.cut_open(subject.model, types))[0]

        # The first has gone on from these very values, unless onnxruntime kept them wider than the float16 it gave.
        ours: Outcome = values | {cut.first + ARRIVING: array for cut, array in shared.items()}
        if TensorProto.FLOAT16 in first.counts.types:
            ours = arrivals(first, {cut.first: array for cut, array in shared.items()})
        theirs = arrivals(second, {cut.second: array for cut, array in shared.items()})
        return self._judge_stages(ours, theirs, [*shared], tolerance)

    def _judge_stages(self, ours: Outcome, theirs: Outcome, found: list[Cut], tolerance: Tolerance) -> Verdicts | None:
        if isinstance(ours, runtime.RunError) or isinstance(theirs, runtime.RunError):
            return None
        stages = worst([compare(ours[a + ARRIVING], theirs[b + ARRIVING], tolerance) for a, b in found])
        verdicts = self._judge({value.name: ours[value.name] for value in self.second.model.graph.output}, theirs)
        if stages.problem or _differs(verdicts):
            return None
        return {name: verdict._replace(error=max(stages.error, verdict.error)) for name, verdict in verdicts.items()}


def _has_same_arithmetic(first: Subject, second: Subject) -> bool:
    """Then only the shapes that they declare can differ."""
    parts = attrgetter("opset_import", "graph.node", "functions", "graph.initializer", "graph.sparse_initializer")
    return first.storage is second.storage and not second.tf32 and parts(first.model) == parts(second.model)


def _widened(found: Array, expected: Array) -> Array:
    """Inside a model that was converted, a tensor may have become float16."""
    return found.astype(expected.dtype) if found.dtype == np.float16 else found


def _differs(verdicts: Verdicts) -> bool:
    return any(verdict.problem for verdict in verdicts.values())


def _written_names(model: ModelProto) -> set[str]:
    return {name for graph in protos.all_graphs(model) for node in graph.node for name in node.output}
