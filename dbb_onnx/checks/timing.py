"""Latency side by side. Machines drift, so models take turns and only figures from one race are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from onnx import ModelProto

from dbb_onnx import limits, runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import volume
from dbb_onnx.checks.feeds import make_feeds, required_inputs
from dbb_onnx.checks.settings import check_provider
from dbb_onnx.errors import Refusal
from dbb_onnx.files.loading import loadable
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.context import InputShapes, check_input_shapes
from dbb_onnx.graph.facts import input_fact
from dbb_onnx.report.record import Latency

WARM_UP = 2  # runs; the first sizes the memory pool and the second plans its use
FEWEST_TURNS, MOST_TURNS = 7, 2000


@dataclass(frozen=True)
class Target:
    """Where, and at what size, a model is to run."""

    provider: str
    threads: int
    input_shapes: InputShapes

    def __post_init__(self) -> None:
        check_provider(self.provider)

    def runner(self, model: ModelProto, storage: Storage) -> Callable[[], None]:
        check_input_shapes(model.graph, self.input_shapes)
        shapes = (
            self.input_shapes.get(value.name) or input_fact(value.type).shape or () for value in required_inputs(model)
        )
        if max(map(volume, shapes), default=0) > limits.VERIFIED_ELEMENTS:
            raise Refusal(f"an input has more than {limits.VERIFIED_ELEMENTS:,} elements")
        feed = next(make_feeds(model, {}, self.input_shapes))[0]
        with loadable(model, storage) as (ready, folder):
            session = runtime.Session(ready, self.provider, data_folder=folder, threads=self.threads, as_deployed=True)
            return session.repeater(feed)


def race(runners: Sequence[Callable[[], None]], seconds: float, fewest_turns: int = FEWEST_TURNS) -> Array:
    """Seconds taken, by turn and runner. The order changes each turn, as each run warms the cache for the next."""
    for run in [*runners] * (WARM_UP - 1):  # making a runner ran it once
        run()
    random, turns, deadline = np.random.default_rng(0), list[Array](), perf_counter() + seconds
    while len(turns) < fewest_turns or (perf_counter() < deadline and len(turns) < MOST_TURNS):
        turns.append(np.empty(len(runners)))
        for index in random.permutation(len(runners)):
            start = perf_counter()
            runners[index]()
            turns[-1][index] = perf_counter() - start
    return np.array(turns)


def latencies(names: Sequence[str], times: Array) -> list[Latency]:
    lower, median, upper = (1000 * np.percentile(times, [25, 50, 75], axis=0)).tolist()
    return [
        Latency(name, median[i], lower[i], upper[i], median[0] / median[i], len(times)) for i, name in enumerate(names)
    ]
