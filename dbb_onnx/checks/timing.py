"""Latency side by side. Machines drift, so models take turns and only figures from one race are compared."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

import numpy as np
from onnx import ModelProto

from dbb_onnx import runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.checks.feeds import Feeds, Trial
from dbb_onnx.checks.given import Feed, named
from dbb_onnx.checks.settings import SECONDS, checked_provider
from dbb_onnx.files.loading import Loader
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Graph
from dbb_onnx.graph.context import Context, InputShapes
from dbb_onnx.report.record import Latency

FEWEST_TURNS, MOST_TURNS = 7, 2000
NOISE = 0.06  # of a single turn


class Target(Loader):
    """Where, and on what inputs, a model is to run."""

    def __init__(
        self,
        provider: str,
        threads: int,
        input_shapes: InputShapes,
        given: Feed | None = None,
        plans_memory: bool = True,
    ) -> None:
        super().__init__()
        self.provider, self.threads = checked_provider(provider), threads
        self.input_shapes, self.given, self.plans_memory = input_shapes, given or {}, plans_memory
        self.feed: Feed = {}  # of the latest runner
        self.first_run_seconds = 0.0  # likewise

    def runner(self, model: ModelProto, storage: Storage, feeds: Iterable[Feed] | None = None) -> Callable[[], None]:
        """On the first of the `feeds` that the model runs on. By default they are generated."""
        with self.loadable(model, storage) as (ready, folder):
            session = runtime.Session(
                ready,
                self.provider,
                data_folder=folder,
                threads=self.threads,
                as_deployed=True,
                plans_memory=self.plans_memory,
            )
            if feeds is None:
                context = Context(model, storage, input_shapes=named(self.input_shapes, model))
                feeds = generated(Feeds(Graph(model.graph, context), self.given))
            self._find_feed(session, feeds)
            return session.repeater(self.feed)

    def _find_feed(self, session: runtime.Session, feeds: Iterable[Feed]) -> None:
        errors = []
        for feed in feeds:
            try:
                start = perf_counter()
                session.run(feed, SECONDS)
                self.feed, self.first_run_seconds = feed, perf_counter() - start
                return
            except runtime.RunError as error:
                errors.append(error)
                if isinstance(error, runtime.TimeLimit):
                    break
        raise errors[0]


def generated(feeds: Feeds) -> Iterable[Feed]:
    return (feeds.make(Trial(sizes)) for sizes in feeds.sizes.search())


def race(runners: Sequence[Callable[[], None]], seconds: float, fewest_turns: int = FEWEST_TURNS) -> Array:
    """Seconds taken, by turn and runner. The order changes each turn, as each run warms the cache for the next."""
    random, turns, deadline = np.random.default_rng(0), list[Array](), perf_counter() + seconds
    while len(turns) <= fewest_turns or (perf_counter() + turns[-1].sum() < deadline and len(turns) < MOST_TURNS):
        turns.append(np.empty(len(runners)))
        for index in random.permutation(len(runners)):
            start = perf_counter()
            runners[index]()
            turns[-1][index] = perf_counter() - start
    return np.array(turns[1:] or turns)  # the first turn warms up, unless it is the only one


def speedups(runners: Sequence[Callable[[], None]], seconds: float) -> list[float]:
    """Of each over the first, turn by turn, which cancels drift. With few turns, some is put down to luck."""
    times = race(runners, seconds, fewest_turns=0)
    ratios: list[float] = (np.median(times[:, :1] / times[:, 1:], axis=0) - NOISE / len(times) ** 2).tolist()
    return ratios


def latencies(names: Sequence[str], times: Array) -> list[Latency]:
    lower, median, upper = (1000 * np.percentile(times, [25, 50, 75], axis=0)).tolist()
    return [
        Latency(name, median[i], lower[i], upper[i], median[0] / median[i], len(times)) for i, name in enumerate(names)
    ]
