"""Compare two whole models on the same inputs. `docs/verification.md` states the rule."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter

import numpy as np
from onnx import ModelProto, TensorProto, helper

from dbb_onnx import limits, runtime
from dbb_onnx.algebra import Array
from dbb_onnx.checks import cuts, portable
from dbb_onnx.checks.compare import Verdict, arrays_in, compare, worst
from dbb_onnx.checks.control import STEPS, Control
from dbb_onnx.checks.cuts import ARRIVING
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.harness import Harness, Outcome, Runner, Subject, Values
from dbb_onnx.checks.settings import Settings, Tolerance
from dbb_onnx.checks.trials import Sample, Trials
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph.functions import expanded_size
from dbb_onnx.report.record import Comparison, Mismatch

SLACK = 4  # times as far as the control moves, that the other model may
TELLING = 0.1  # of an output's range; a wider tolerance says nothing
STAGE_SHARE = 1 / 4  # of the float32 tolerance: many stages must not each use all of it
Verdicts = dict[str, Verdict]


def compare_models(
    first: Subject, second: Subject, settings: Settings, feeds: Feeds, handed: Sequence[str] | None = None
) -> list[Comparison]:
    """With `handed`, the second model is a part of the first, which computes these inputs for it."""
    comparisons = [Comparison(provider, notes=[*feeds.notes]) for provider in settings.providers]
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
        widened = (first.counts.types | second.counts.types) & portable.UNSUPPORTED_TYPES.keys()
        if not {"Conv", "ConvTranspose", "AveragePool"} & first.counts.operators:
            widened -= {TensorProto.DOUBLE}
        shared = _written_names(first.model) & _written_names(second.model) if first.counts.random else set()
        self.harness = Harness(comparison.provider, settings.custom_ops, widened, shared, settings.seconds)
        self.harness.notes, self.harness.gaps = comparison.notes, comparison.gaps
        comparison.notes += [f"{portable.UNSUPPORTED_TYPES[dtype]} was run as float32" for dtype in sorted(widened)]
        # The model under test has no say in these.
        as_run = {TensorProto.FLOAT} if widened else set()
        self.tolerances = {name: settings.tolerance(own | as_run) for name, own in first.counts.output_types.items()}
        self._ways = [cuts.before_abrupt_nodes, *([cuts.after_changed_nodes] if settings.rtol is None else ())]

    def compare(self, feeds: Feeds, handed: Sequence[str]) -> None:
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
        if late := [each for each in found if isinstance(each, runtime.TimeLimit)]:
            if len(late) == len(found):
                raise Refusal(f"{late[0]}; smaller --inputs or more --verify-seconds may help")
            self.harness.miss(f"{len(late)} of {len(found)} samples, on which the second model passed the time limit")
        pairs = [pair for pair in zip(samples, found, strict=True) if pair[1] not in late]
        verdicts = [self._judge(sample.expected, outcome) for sample, outcome in pairs]
        if doubted := [at for at, each in enumerate(verdicts) if _differs(each) and isinstance(pairs[at][1], dict)]:
            with Control(self.harness, self.first, self.second, self._coarser_type()) as control:
                for at in reversed(doubted):  # later samples are mostly smaller
                    verdicts[at] = self._excused(pairs[at][0], verdicts[at], control)
                    if _differs(verdicts[at]):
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
                return runner(feeds, self.harness.allowance)
            except runtime.RunError as error:
                return [error] * len(feeds)

    def _judge(self, expected: Values, found: Outcome, tolerance: Tolerance | None = None) -> Verdicts:
        if isinstance(found, runtime.RunError):
            return dict.fromkeys(expected, Verdict(inf, f"cannot be computed: {found}"))
        return {
            name: compare(value, found[name], tolerance or self.tolerances[name]) for name, value in expected.items()
        }

    def _record(self, name: str, verdict: Verdict) -> None:
        comparison = self.comparison
        comparison.error = max(comparison.error, verdict.error)
        comparison.tolerance = max(comparison.tolerance, self.tolerances[name].rtol)
        if not verdict.is_evidence:
            why = verdict.problem or "it has no finite value on these inputs"
            comparison.not_compared[name] = f"{why}; give real ones with --inputs"
        elif verdict.problem:
            comparison.mismatches.append(Mismatch(name, comparison.provider, verdict.error, verdict.detail))
        else:
            comparison.compared.append(name)

    def _coarser_type(self) -> int | None:
        """In which the second model computes some output, and the first does not. TF32 rounds as float16 does."""
        ours, theirs = self.first.counts.output_types, self.second.counts.output_types
        new = {dtype for name in theirs for dtype in theirs[name] - ours[name]}
        return max(new | ({TensorProto.FLOAT16} if self.second.tf32 else set()), key=STEPS.__getitem__, default=None)

    def _excused(self, sample: Sample, verdicts: Verdicts, control: Control) -> Verdicts:
        """The same verdicts, unless the control moves about as far in every output that differs."""
        doubts = {name: verdict for name, verdict in verdicts.items() if verdict.problem}
        moves = dict.fromkeys(doubts, Verdict())
        for outcome in control.draws(sample.feed):
            draw = self._judge({name: sample.expected[name] for name in doubts}, outcome, Tolerance(0, 0))
            moves = {name: worst([moves[name], draw[name]]) for name in doubts}
            if all(doubt.is_within(SLACK, moves[name]) for name, doubt in doubts.items()):
                break
        else:
            return verdicts
        allowed = SLACK * max(move.error for move in moves.values())
        if allowed <= TELLING and self.settings.rtol is None:
            self.comparison.tolerance = max(self.comparison.tolerance, allowed)
            self.harness.note(f"the tolerance is {SLACK} times as far as rounding moves the original")
        elif not any(self._agrees_in_stages(sample, way) for way in [*self._ways]):
            return verdicts
        return verdicts | {
            name: Verdict(doubt.error if doubt.error < inf else doubt.mean) for name, doubt in doubts.items()
        }

    def _agrees_in_stages(self, sample: Sample, way: cuts.Way) -> bool:
        """Whether the models agree from cut to cut, where both go on from the first one's values."""
        first, second = self.first, self.second
        tolerance = max(self.tolerances.values())
        if (coarser := self._coarser_type()) is not None:
            tolerance = max(tolerance, self.settings.tolerance([coarser]))
        elif way is cuts.after_changed_nodes and tolerance == self.settings.tolerance([TensorProto.FLOAT]):
            tolerance = tolerance._replace(rtol=tolerance.rtol * STAGE_SHARE)
        if not (found := way(first.model, second.model)):
            return False
        (values,) = self._run(first, [sample.feed], cuts.exposing(first.model, [cut.first for cut in found]))
        if not isinstance(values, dict):
            return False
        shared = cuts.fitting({cut: values[cut.first] for cut in found}, second.model, second.storage)

        def arrivals(subject: Subject, given: Feed) -> Outcome:
            types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in given.items()}
            return self._run(subject, [sample.feed | given], cuts.cut_open(subject.model, types))[0]

        # The first has gone on from these very values, unless onnxruntime kept them wider than the float16 it gave.
        ours: Outcome = values | {cut.first + ARRIVING: array for cut, array in shared.items()}
        if TensorProto.FLOAT16 in first.counts.types:
            ours = arrivals(first, {cut.first: array for cut, array in shared.items()})
        theirs = arrivals(second, {cut.second: array for cut, array in shared.items()})
        if isinstance(ours, runtime.RunError) or isinstance(theirs, runtime.RunError):
            return False
        pairs = [(a + ARRIVING, b + ARRIVING) for a, b in shared] + [(name, name) for name in sample.expected]
        if any(compare(ours[a], theirs[b], tolerance).problem for a, b in pairs):
            return False
        self._ways.sort(key=lambda each: each is not way)  # the next sample is likely to need the same
        self.harness.note(
            "rounding moves the original about as far, so its outputs say nothing, and "
            f"the models were compared in stages, cut {cuts.WORDS[way]}, to {tolerance.rtol:.1e}"
        )
        return True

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
        return worst([compare(a, b, self.tolerances[name]) for a, b in pairs])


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
