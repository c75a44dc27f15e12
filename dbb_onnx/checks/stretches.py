"""Compare two models from cut to cut, where both go on from the first one's values."""

from contextlib import ExitStack

from onnx import TensorProto, helper

from dbb_onnx.checks import cuts
from dbb_onnx.checks.compare import compare
from dbb_onnx.checks.cuts import ARRIVING
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Outcome, Runner, Subject
from dbb_onnx.checks.settings import Tolerance
from dbb_onnx.checks.trials import Sample


class Stretches(ExitStack):
    """It keeps its sessions from sample to sample, until it is closed."""

    def __init__(self, harness: Harness, first: Subject, second: Subject, way: cuts.Way, tolerance: Tolerance) -> None:
        super().__init__()
        self.harness, self.first, self.second, self.tolerance = harness, first, second, tolerance
        self._cuts = way(first.model, second.model)
        exposed = cuts.exposing(first.model, [cut.first for cut in self._cuts])
        self._original = self.enter_context(Runner(harness, exposed, first.storage))
        self._opened: dict[object, Runner] = {}

    def agree(self, sample: Sample) -> bool:
        if not self._cuts or not isinstance(values := self._original.outcomes([sample.feed])[0], dict):
            return False
        shared = cuts.fitting({cut: values[cut.first] for cut in self._cuts}, self.second.model, self.second.storage)
        # The first has gone on from these very values, unless onnxruntime kept them wider than the float16 it gave.
        ours: Outcome = values | {cut.first + ARRIVING: array for cut, array in shared.items()}
        if TensorProto.FLOAT16 in self.first.counts.types:
            ours = self._arrivals(self.first, sample, {cut.first: array for cut, array in shared.items()})
        theirs = self._arrivals(self.second, sample, {cut.second: array for cut, array in shared.items()})
        if not (isinstance(ours, dict) and isinstance(theirs, dict)):
            return False
        pairs = [(a + ARRIVING, b + ARRIVING) for a, b in shared] + [(name, name) for name in sample.expected]
        return not any(compare(ours[a], theirs[b], self.tolerance).problem for a, b in pairs)

    def _arrivals(self, subject: Subject, sample: Sample, given: Feed) -> Outcome:
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in given.items()}
        if (key := (subject is self.first, *types.items())) not in self._opened:
            opened = cuts.cut_open(subject.model, types)
            self._opened[key] = self.enter_context(Runner(self.harness, opened, subject.storage, subject.tf32))
        return self._opened[key].outcomes([sample.feed | given])[0]
