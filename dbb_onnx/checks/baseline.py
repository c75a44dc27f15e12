"""The original's side of a comparison. It needs nothing of the other model, so it can run while that is being made."""

from concurrent.futures import ThreadPoolExecutor

from onnx import ModelProto, TensorProto

from dbb_onnx import limits, runtime
from dbb_onnx.checks.feeds import Feeds
from dbb_onnx.checks.harness import Harness, Runner, Subject, random_names
from dbb_onnx.checks.portable import UNSUPPORTED_TYPES
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.trials import Sample, Trials
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.functions import expanded_size


class Baseline(Harness):
    """It starts to draw samples at once, in a thread. Without `second`, that is taken to be like the first."""

    def __init__(
        self, first: Subject, feeds: Feeds, settings: Settings, provider: str, second: Subject | None = None
    ) -> None:
        super().__init__(provider, settings.custom_ops, *_conditions(first, second or first), settings.seconds)
        self.first, self.feeds, self.retypes = first, feeds, bool(settings.asked_for)
        self.notes += feeds.notes + [f"{UNSUPPORTED_TYPES[dtype]} was run as float32" for dtype in sorted(self.widened)]
        self.own_on_cpu: set[str] = set()
        self._samples = self.enter_context(ThreadPoolExecutor(1)).submit(self._draw)
        self.callback(setattr, self, "is_stopped", True)

    def fits(self, second: Subject, provider: str) -> bool:
        return (provider, *_conditions(self.first, second)) == (self.provider, self.widened, self.shared_names)

    def samples(self) -> list[Sample]:
        """Waits for them. Raises `Refusal` if the original does not run."""
        return self._samples.result()

    def _draw(self) -> list[Sample]:
        check_size(self.first.model, self.first.counts.largest_tensor)
        with Runner(self, self.first.model, self.first.storage) as original:
            try:
                samples = Trials(self.feeds, original, self.first.counts).samples
            except runtime.RunError as error:
                raise Refusal(f"the original does not load: {error}; --custom-ops may help") from error
        self.own_on_cpu = set(self.on_cpu)
        return samples


def check_size(model: ModelProto, largest_tensor: int = 0) -> None:
    """Loading a model cannot be stopped half way, so one that would take too long is not started."""
    if expanded_size(model) > limits.VERIFIED_CALL_NODES:
        raise Refusal(f"its function calls expand to more than {limits.VERIFIED_CALL_NODES:,} nodes")
    if largest_tensor > limits.VERIFIED_ELEMENTS:
        raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")


def _conditions(first: Subject, second: Subject) -> tuple[set[int], set[str]]:
    """The types to run as float32, and the random tensors that both models have."""
    widened = (first.counts.types | second.counts.types) & UNSUPPORTED_TYPES.keys()
    if not {"Conv", "ConvTranspose", "AveragePool"} & first.counts.operators:
        widened -= {TensorProto.DOUBLE}
    return widened, random_names(first.model) & random_names(second.model) if first.counts.random else set()
