"""Latency side by side. Machines drift, so models take turns and only figures from one race are compared."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
from onnx import ModelProto

from dbb_onnx import runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.checks.feeds import Feeds, Trial
from dbb_onnx.checks.given import Feed, named
from dbb_onnx.checks.settings import SECONDS, checked_provider
from dbb_onnx.files.loading import loadable
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.context import Context, InputShapes
from dbb_onnx.graph.view import Graph
from dbb_onnx.report.record import Latency

WARM_UP = 2  # runs; the first sizes the memory pool and the second plans its use
FEWEST_TURNS, MOST_TURNS = 7, 2000


class Target:
    """Where, and on what inputs, a model is to run."""

    def __init__(self, provider: str, threads: int, input_shapes: InputShapes, given: Feed | None = None) -> None:
        self.provider, self.threads = checked_provider(provider), threads
        self.input_shapes, self.given = input_shapes, given or {}

    def runner(self, model: ModelProto, storage: Storage, feed: Feed | None = None) -> Callable[[], None]:
        """Without a `feed`, on the first generated one that the model runs on."""
        with loadable(model, storage) as (ready, folder):
            session = runtime.Session(ready, self.provider, data_folder=folder, threads=self.threads, as_deployed=True)
            if feed is None:
                context = Context(model, storage, input_shapes=named(self.input_shapes, model))
                feed = _working_feed(session, Feeds(Graph(model.graph, context), self.given))
            return session.repeater(feed)


def _working_feed(session: runtime.Session, feeds: Feeds) -> Feed:
    errors = []
    for sizes in feeds.sizes.search():
        try:
            session.run(feed := feeds.make(Trial(sizes)), SECONDS)
            return feed
        except runtime.RunError as error:
            errors.append(error)
            if isinstance(error, runtime.TimeLimit):
                break
    raise errors[0]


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
