"""Compare two models from cut to cut, where both go on from the first one's values."""

from contextlib import ExitStack

from onnx import TensorProto, helper

from dbb_onnx.checks import cuts
from dbb_onnx.checks.compare import compare
from dbb_onnx.checks.control import SLACK, TELLING, Control
from dbb_onnx.checks.cuts import ARRIVING
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Outcome, Runner, Subject
from dbb_onnx.checks.settings import Tolerance
from dbb_onnx.checks.trials import Sample


class Stretches(ExitStack):
    """It keeps its sessions from sample to sample, until it is closed.

    Between the finest cuts, a stretch may differ by as much as a control explains, up to `TELLING`.
    """

    def __init__(
        self,
        harness: Harness,
        first: Subject,
        second: Subject,
        way: cuts.Way,
        tolerance: Tolerance,
        coarser: int | None,
    ) -> None:
        super().__init__()
        self.harness, self.first, self.second, self.tolerance = harness, first, second, tolerance
        self.coarser, self.widest, self._may_widen = coarser, tolerance.rtol, way is cuts.after_changed_nodes
        self._cuts = way(first.model, second.model)
        exposed = cuts.exposing(first.model, [cut.first for cut in self._cuts])
        self._original = self.enter_context(Runner(harness, exposed, first.storage))
        self._runners: dict[object, Runner] = {}

    def agree(self, sample: Sample) -> bool:
        if not (self._cuts or self._may_widen):
            return False
        (values,) = self._original.outcomes([sample.feed])
        if not isinstance(values, dict):
            return False
        shared = cuts.fitting({cut: values[cut.first] for cut in self._cuts}, self.second.model, self.second.storage)
        to_first = {cut.first: array for cut, array in shared.items()}
        to_second = {cut.second: array for cut, array in shared.items()}
        # The first has gone on from these very values, unless onnxruntime kept them wider than the float16 it gave.
        ours: Outcome = values | {name + ARRIVING: array for name, array in to_first.items()}
        if TensorProto.FLOAT16 in self.first.counts.types:
            ours = self._arrivals(self.first, sample, to_first)
        theirs = self._arrivals(self.second, sample, to_second)
        if not (isinstance(ours, dict) and isinstance(theirs, dict)):
            return False
        pairs = [(a + ARRIVING, b + ARRIVING) for a, b in shared] + [(name, name) for name in sample.expected]
        verdicts = {a: compare(ours[a], theirs[b], self.tolerance) for a, b in pairs}
        if not any(verdict.problem for verdict in verdicts.values()):
            return True
        if not self._may_widen or max(verdict.error for verdict in verdicts.values()) > TELLING:
            return False
        first, second = _opened(self.first, to_first), _opened(self.second, to_second)
        with Control(self.harness, first, second, self.coarser) as control:
            move = control.movement(sample.feed | to_first, ours, verdicts)
        self.widest = max(self.widest, min(SLACK * (move or 0), TELLING))
        return move is not None

    def _arrivals(self, subject: Subject, sample: Sample, given: Feed) -> Outcome:
        key = subject is self.first, *((name, array.dtype) for name, array in given.items())
        if key not in self._runners:
            runner = Runner(self.harness, _opened(subject, given).model, subject.storage, subject.tf32)
            self._runners[key] = self.enter_context(runner)
        return self._runners[key].outcomes([sample.feed | given])[0]


def _opened(subject: Subject, given: Feed) -> Subject:
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in given.items()}
    return subject._replace(model=cuts.cut_open(subject.model, types))
