"""Run a model on some feeds, in whatever shape the provider can take it, within a time limit."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from copy import deepcopy
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

from onnx import ModelProto, NodeProto, helper

from dbb_onnx import runtime
from dbb_onnx.checks import portable
from dbb_onnx.checks.cuts import ARRIVING
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.rounding import UNROUNDED
from dbb_onnx.checks.stages import stages
from dbb_onnx.files import protos
from dbb_onnx.files.loading import Loader
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS
from dbb_onnx.graph.constants import RANDOM
from dbb_onnx.report.record import Counts

Values = dict[str, Any]
Outcome = Values | runtime.RunError


class Subject(NamedTuple):
    model: ModelProto
    storage: Storage
    counts: Counts
    tf32: bool = False  # it runs at the precision that CUDA has by default


class Harness(Loader):
    """Where models run and how, and what their runs share. Checks of regions and of models, and timing, all use it.

    `widened` types run as float32. Random nodes that write one of `shared_names` draw alike in every model.
    """

    room = 1  # how many times the usual size a model may have before it runs in stages
    retypes = False  # the models may differ in the real types of their inputs and outputs, which come out as float32

    def __init__(
        self,
        provider: str,
        custom_ops: Sequence[str] = (),
        widened: Collection[int] = (),
        shared_names: Collection[str] = (),
        seconds: float = inf,
        deployment: runtime.Deployment | None = None,
    ) -> None:
        super().__init__()
        self.provider, self.custom_ops, self.deployment = provider, custom_ops, deployment
        self.widened, self.shared_names, self.seconds_left = widened, shared_names, seconds
        self._least_allowance = seconds / 8
        self.notes: list[str] = []
        self.gaps: list[str] = []
        self.on_cpu: set[str] = set()  # operators that any run left there
        self.is_stopped = False  # from another thread

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def miss(self, what: str) -> None:
        """Something that should have been compared, and was not."""
        if what not in self.gaps:
            self.gaps.append(what)

    @property
    def allowance(self) -> float:
        """Seconds for a run without which the runs so far would be wasted."""
        return max(self.seconds_left, self._least_allowance)


class Runner(ExitStack):
    """It keeps its session between calls where it can, until it is closed."""

    def __init__(self, harness: Harness, model: ModelProto, storage: Storage, tf32: bool = False) -> None:
        super().__init__()
        self.harness, self.storage, self._tf32 = harness, storage, tf32
        self.model = portable.as_float32(model, storage, harness.widened) if harness.widened else model
        self.on_cpu: dict[str, str] = {}  # the operators that it left there, by node name
        nodes = [] if harness.deployment else [node for graph in protos.all_graphs(model) for node in graph.node]
        self._is_random, self._needs_pads = any(map(_draws, nodes)), any(map(portable.has_same_with_dilation, nodes))
        if self._is_random:
            self.model = _seeded(self.model, harness.shared_names)
            harness.note("both models were given the same random draws")
        self._stages = (
            None if self._needs_pads else [model] if harness.deployment else stages(self.model, storage, harness.room)
        )
        self.kept: runtime.Session | None = None
        self.last_seconds = 0.0  # that a feed took

    def __call__(self, feeds: Sequence[Feed], seconds: float) -> list[Outcome]:
        """Each feed may take `seconds`. Raises `RunError` if the model does not load."""
        if self.harness.is_stopped:
            raise CancelledError
        feeds = [portable.feed_as_float32(feed, self.harness.widened) for feed in feeds]
        feeds = [portable.feed_as_declared(feed, self.model) if self.harness.retypes else feed for feed in feeds]
        if self._stages and not self._is_random:
            return self._run(self._stages, feeds, seconds)
        # A session's draws go on from run to run, and explicit pads hold at one size, so each feed gets its own.
        return [self._run(self._stages or self._padded(feed), [feed], seconds)[0] for feed in feeds]

    def outcomes(self, feeds: Sequence[Feed]) -> list[Outcome]:
        """In the time that the harness allows. A model that does not load fails on every feed."""
        try:
            return self(feeds, self.harness.allowance)
        except runtime.RunError as error:
            return [error] * len(feeds)

    def _padded(self, feed: Feed) -> list[ModelProto]:
        self.harness.note("SAME padding with dilation was run as explicit padding")
        shapes = {name: array.shape for name, array in feed.items() if array.size}
        return stages(portable.with_explicit_pads(self.model, self.storage, shapes), self.storage)

    def _run(self, parts: list[ModelProto], feeds: Sequence[Feed], seconds: float) -> list[Outcome]:
        outcomes: list[Outcome] = list(feeds)
        spent = [0.0] * len(feeds)
        for part, session in self._sessions(parts):
            names = {value.name for value in part.graph.input}
            for index, values in enumerate(outcomes):
                if isinstance(values, dict):
                    start = perf_counter()
                    try:
                        feed = {name: values[name] for name in names & values.keys()}
                        outcomes[index] = values | session.run(feed, seconds - spent[index])
                    except runtime.RunError as error:
                        outcomes[index] = error
                    spent[index] += perf_counter() - start
        self.harness.seconds_left -= sum(spent)
        self.last_seconds = max(spent, default=0.0)
        outputs = [value.name for value in self.model.graph.output]
        if self.harness.retypes:
            outcomes = [portable.feed_as_float32(each, REALS) if isinstance(each, dict) else each for each in outcomes]
        return [{name: each[name] for name in outputs} if isinstance(each, dict) else each for each in outcomes]

    def _sessions(self, parts: list[ModelProto]) -> Iterator[tuple[ModelProto, runtime.Session]]:
        if len(parts) == 1 and not (self._is_random or self._needs_pads):
            self.kept = self.kept or self._load(parts[0], self, self.harness)
            yield parts[0], self.kept
            return
        for part in parts:
            with ExitStack() as stack:
                loader = stack.enter_context(Loader()) if len(parts) > 1 else self.harness  # to bound the disk
                yield part, self._load(part, stack, loader)

    def _load(self, model: ModelProto, stack: ExitStack, loader: Loader) -> runtime.Session:
        ready, folder = stack.enter_context(loader.loadable(model, self.storage))
        harness = self.harness
        session = runtime.Session(ready, harness.provider, folder, harness.custom_ops, harness.deployment, self._tf32)
        stack.callback(session.close)  # before its files go
        self.on_cpu.update(session.left_on_cpu())
        harness.on_cpu.update(self.on_cpu.values())
        return session


def _draws(node: NodeProto) -> bool:
    is_random = node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)
    return is_random and node.domain in protos.STANDARD_DOMAINS


def random_names(model: ModelProto) -> set[str]:
    return {node.output[0] for graph in protos.all_graphs(model) for node in graph.node if _draws(node)}


def _seeded(model: ModelProto, shared_names: Collection[str]) -> ModelProto:
    """Nodes that write the same tensor in both models draw the same numbers."""
    copy = deepcopy(model)
    for node in (node for graph in protos.all_graphs(copy) for node in graph.node if _draws(node)):
        name = node.output[0].removesuffix(ARRIVING).removesuffix(UNROUNDED)
        seed = zlib.crc32(name.encode() if name in shared_names else b"") % 2**20 + 1
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return copy
