"""Latency side by side. Machines drift, so models take turns and only figures from one race are compared."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

import numpy as np
from onnx import ModelProto

from dbb_onnx import runtime
from dbb_onnx.algebra import Array
from dbb_onnx.checks.feeds import Feeds, Trial
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Runner
from dbb_onnx.checks.settings import SECONDS, checked_provider
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Graph
from dbb_onnx.report.record import Latency

FEWEST_TURNS, MOST_TURNS = 7, 2000
NOISE = 0.06  # of a single turn


class Stopwatch(Harness):
    """Runs models as they would be deployed."""

    def __init__(
        self, provider: str, custom_ops: Sequence[str] = (), threads: int = 0, plans_memory: bool = True
    ) -> None:
        super().__init__(checked_provider(provider), custom_ops, deployment=runtime.Deployment(threads, plans_memory))
        self.feed: Feed = {}  # of the latest runner
        self.first_run_seconds = 0.0  # likewise

    def runner(self, model: ModelProto, storage: Storage, feeds: Iterable[Feed]) -> Callable[[], None]:
        """On the first of the feeds that the model runs on."""
        errors = []
        with Runner(self, model, storage) as runner:
            for feed in feeds:
                (outcome,) = runner([feed], SECONDS)
                if isinstance(outcome, dict) and runner.kept:
                    self.feed, self.first_run_seconds = feed, runner.last_seconds
                    return runner.kept.repeater(feed)
                errors += [outcome] if isinstance(outcome, runtime.RunError) else []
                if isinstance(outcome, runtime.TimeLimit):
                    break
        raise errors[0]


def generated(graph: Graph, given: Feed) -> Iterable[Feed]:
    """Inputs at the likeliest sizes first."""
    feeds = Feeds(graph, [given])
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
