"""Check each replaced region against its replacement, on signed random inputs, channel by channel.

A comparison of whole models misses errors behind pooling or ArgMax, and cannot run custom operators.
"""

import logging
from collections.abc import Hashable, Sequence
from functools import cache
from math import inf, prod
from typing import Any

import numpy as np
from onnx import OperatorSetIdProto, TensorProto

from dbb_onnx import limits, runtime
from dbb_onnx.algebra import Array, Dim, Size, guess, volume
from dbb_onnx.checks import portable
from dbb_onnx.checks.compare import Verdict, compare, worst
from dbb_onnx.checks.harness import Harness, Runner
from dbb_onnx.checks.settings import Settings
from dbb_onnx.errors import Refusal
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS, Fact, Graph, Node, Rewrite, concrete
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.report.record import Mismatch, Verification

log = logging.getLogger("dbb_onnx")
SESSION_ELEMENTS = 1 << 23  # regions share a session until they hold this many numbers
SESSION_REGIONS = 64  # or are this many, since one that does not run has to be searched for
POOL = 262_139  # values of noise, which repeat after that; a prime, so that no two channels or rows are equal
SIDE = 9  # about how long a symbolic axis is made
# Random inputs could overflow in half precision, where the model's real ones do not.
WIDENED = REALS - {TensorProto.FLOAT}


class _Region:
    """A rewrite's old and new nodes, taken before it is applied. Weights are fed, which spares copying them."""

    def __init__(self, graph: Graph, rewrite: Rewrite) -> None:
        self.place, self.name, self.channel_axis = graph.place, rewrite.tensor.name, rewrite.channel_axis
        self.author, self.tidies = rewrite.author, rewrite.tidies
        self.unsettled = [pair for node in rewrite.replaced if self.tidies for pair in _unsettled_sizes(graph, node)]
        # Its inputs may be such as the model never gives it, so a failure proves nothing.
        self.is_doubtful = bool(self.unsettled)
        nodes = rewrite.replaced if rewrite.tidies else _with_their_positions(rewrite.replaced)
        self.old = Excerpt.of(nodes, rewrite.results)
        self.folded = {old.name: new.fact for old, new in rewrite.results.items() if not new.name}
        self.pairs = {old.name: new.name for old, new in rewrite.results.items()}
        new = (tensor for tensor in rewrite.results.values() if tensor.name)
        self.both = Excerpt.of([*nodes, *rewrite.nodes], [*rewrite.results, *new])
        self.result = rewrite.tensor.fact
        # onnxruntime keeps arithmetic on sizes on the CPU by choice.
        made = (tensor for node in rewrite.nodes for tensor in node.outputs)
        self.for_gpu = [tensor.name for tensor in made if tensor.is_data or tensor.fact.dtype in REALS]
        self.demands = [pair for node in rewrite.replaced for pair in concrete.demands(node)]
        read = (tensor for node in rewrite.replaced for tensor in node.inputs if not tensor.fact.is_known)
        self.fills = {tensor.name: fill for tensor in read if (fill := tensor.uniform) is not None}
        self.rows = {
            node.inputs[1].name: guess(node.inputs[0].fact.dims[0])
            for node in nodes
            if node.op == "Gather" and node.inputs[0].fact.constant and node.attributes.get("axis", 0) == 0
        }
        self.facts = [
            *self.both.inputs.values(),
            *(tensor.fact for node in rewrite.replaced for tensor in node.outputs),
        ]
        self.elements = 4 * volume(self.result.shape or ()) + sum(
            volume(f.shape or ()) for f in self.both.inputs.values()
        )

    @property
    def signature(self) -> Hashable:
        """Equal for regions that differ only in their names."""
        nodes = ((node.op_type, *(each.SerializeToString() for each in node.attribute)) for node in self.both.nodes)
        return (*nodes, *self.both.inputs.values())

    def is_told_by(self, verdict: Verdict) -> bool:
        """A clean-up may well be of an empty tensor."""
        if verdict.problem:
            return verdict.is_evidence and not self.is_doubtful
        return verdict.is_evidence or self.tidies

    def feeds(self, is_small: bool) -> dict[str, Array]:
        symbols, random = self._small_sizes() if is_small else {}, np.random.default_rng(0)

        @cache
        def resolve(dim: Dim) -> int:
            return concrete.evaluate(dim, symbols)

        def value(name: str, fact: Fact) -> Array:
            if fact.sizes is not None:
                return np.array([resolve(dim) for dim in fact.sizes.flat], fact.numpy_type).reshape(fact.sizes.shape)
            if fact.constant:
                return fact.value()
            if fact.shape is None or not fact.dtype:  # a rewrite has to hold whatever they are
                self.is_doubtful = True
                dims = fact.shape if fact.shape is not None else (2, 3) if is_small else (2, 3, 4, 5)
                fact = Fact(fact.dtype or TensorProto.FLOAT, dims)
            shape = [max(0, resolve(dim)) for dim in fact.dims]
            if name in self.fills:
                return np.full(shape, self.fills[name], fact.numpy_type)
            if name in self.rows:
                return random.integers(0, self.rows[name], shape).astype(fact.numpy_type)
            if fact.dtype in REALS:
                return _noise(shape, start=int(random.integers(POOL)))
            if fact.dtype == TensorProto.STRING:
                raise Refusal(f"its input '{name}' cannot be made up")
            if fact.dtype == TensorProto.BOOL:
                return np.asarray(random.random(shape) < 0.5)
            if self.tidies and fact.dtype == self.result.dtype and is_small:  # it is moved about: any values will do
                return np.asarray(random.integers(1, 100, shape), fact.numpy_type)
            self.is_doubtful = True
            return np.asarray(random.integers(0, 2, shape) if is_small else np.zeros(shape), fact.numpy_type)

        if max(volume(map(resolve, fact.shape or ())) for fact in self.facts) > limits.VERIFIED_ELEMENTS:
            raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")
        return portable.feed_as_float32({name: value(name, fact) for name, fact in self.both.inputs.items()}, WIDENED)

    def _small_sizes(self) -> concrete.Values:
        """Values for the symbols that make the result small, and unrelated sizes equal where they meet."""
        dims = self.result.shape or ()
        wanted = [dim if isinstance(dim, int) else SIDE + axis if axis else 2 for axis, dim in enumerate(dims)]
        pairs = (pair for fact in reversed(self.facts) for pair in zip(fact.shape or (), wanted, strict=False))
        wishes = [(dim, size) for dim, size in dict.fromkeys(pairs) if isinstance(dim, Size)]
        fixed = [pair for pair in (*self.demands, *self.unsettled) if isinstance(pair[1], int)]
        wishes.sort(key=lambda wish: len(concrete.free_symbols(wish[0])))
        return concrete.fitted([*fixed, *wishes, *self.unsettled])


@cache
def _pool() -> Array:
    return np.tile(np.random.default_rng(0).standard_normal(POOL, np.float32), 2)


def _noise(shape: Sequence[int], start: int) -> Array:
    """Copying noise is ten times as quick as drawing it."""
    return np.resize(_pool()[start : start + min(POOL, prod(shape))], shape)


def _only_shares(rewrite: Rewrite) -> bool:
    if rewrite.nodes or len(rewrite.replaced) != 2:
        return False
    first, second = rewrite.replaced
    is_repeat = (first.op, first.inputs, first.proto.attribute) == (second.op, second.inputs, second.proto.attribute)
    return is_repeat and rewrite.results.items() <= set(zip(second.outputs, first.outputs, strict=False))


def _with_their_positions(nodes: Sequence[Node]) -> list[Node]:
    """Random numbers would not do for the positions of a ScatterND, so the nodes that compute them come too."""
    found = dict.fromkeys(nodes)
    pending = [node.inputs[1] for node in nodes if node.op == "ScatterND"]
    for tensor in pending:
        if not tensor.fact.is_known and (maker := tensor.producer) and maker not in found:
            found[maker] = None
            pending += maker.inputs
    return list(found)


def _unsettled_sizes(graph: Graph, node: Node) -> list[concrete.Demand]:
    """Sizes round a node that have turned out equal, and still go by two symbols."""
    if all(tensor.fact.sizes is None for tensor in (*node.inputs, *node.outputs)):
        return []
    now, known = graph.context.inference.outputs(node)[0], node.outputs[0].fact
    pairs = [*zip(now.shape or (), known.shape or (), strict=False)]
    if now.sizes is not None and known.sizes is not None:
        pairs += zip(now.sizes.flat, known.sizes.flat, strict=False)
    return [(a, b) for a, b in pairs if a != b]


class RegionCheck:
    """Records what it finds in `verification`."""

    def __init__(self, settings: Settings, verification: Verification) -> None:
        self.settings, self.verification = settings, verification
        self._batch: list[_Region] = []
        self._elements = 0
        self._seen: set[Hashable] = set()
        self._opsets: Sequence[OperatorSetIdProto] = ()
        self._checked, self._unchecked = 0, dict[str, str]()
        self._passed = 0  # in the runs of the driver that have ended
        self._wrong: list[tuple[str, str]] = []

    def add(self, graph: Graph, rewrites: Sequence[Rewrite]) -> None:
        self._opsets = graph.context.model.opset_import
        for rewrite in rewrites:
            if not rewrite.results or not (maker := rewrite.tensor.producer):
                continue
            if rewrite.tidies and (maker.op == "Constant" or _only_shares(rewrite)):
                continue  # the same bytes stored in another way, or the same node on the same operands
            region = _Region(graph, rewrite)
            if region.tidies:
                if (signature := region.signature) in self._seen:
                    continue
                self._seen.add(signature)
            self._batch.append(region)
            self._elements += region.elements
            if self._elements > SESSION_ELEMENTS or len(self._batch) == SESSION_REGIONS:
                self._flush()

    def finish(self) -> list[tuple[str, str]]:
        """The graph and tensor of each rewrite that has failed since the last call."""
        self._flush()
        wrong, verification = self._wrong, self.verification
        if not wrong:
            self._passed += self._checked
            verification.regions_checked = self._passed + len({fault.tensor for fault in verification.faults})
            verification.regions_not_checked |= self._unchecked
        self._checked, self._unchecked, self._wrong, self._seen = 0, {}, [], set()
        return wrong

    def _flush(self) -> None:
        batch, self._batch, self._elements = self._batch, [], 0
        if not batch:
            return
        log.info("Verifying %d regions", len(batch))
        verdicts = {provider: self._verdicts(batch, provider) for provider in self.settings.providers}
        for region in batch:
            self._record(region, {provider: each[region] for provider, each in verdicts.items()})

    def _record(self, region: _Region, verdicts: dict[str, Verdict]) -> None:
        """One provider that runs a region is enough to check it, and one on which it fails to leave it."""
        evidence = {provider: verdict for provider, verdict in verdicts.items() if region.is_told_by(verdict)}
        if failed := next((provider for provider, verdict in evidence.items() if verdict.problem), None):
            fault = Mismatch(region.name, failed, verdicts[failed].error, verdicts[failed].detail, region.author)
            self.verification.faults.append(fault)
            self._wrong.append((region.place, region.name))
        if not evidence:
            self._unchecked[region.name] = next(iter(verdicts.values())).problem or "it gives no finite value"
        self._checked += bool(evidence) and not region.tidies

    def _verdicts(self, batch: list[_Region], provider: str, is_small: bool = True) -> dict[_Region, Verdict]:
        verdicts, feeds = {}, {}
        for region in batch:
            try:
                feeds[region] = region.feeds(is_small)
            except (Refusal, MemoryError) as error:
                verdicts[region] = Verdict(problem=str(error) or "there is not enough memory", is_evidence=False)
        return verdicts | self._run_together(feeds, provider, is_small) if feeds else verdicts

    def _run_together(
        self, feeds: dict[_Region, dict[str, Array]], provider: str, is_small: bool
    ) -> dict[_Region, Verdict]:
        """If one region does not run, the batch is halved until that one is alone."""
        regions = list(feeds)
        try:
            values, on_cpu = self._run([(region.both, feed) for region, feed in feeds.items()], provider)
            return {region: self._judge(region, values, on_cpu, index) for index, region in enumerate(regions)}
        except (runtime.RunError, Refusal) as error:
            problem = str(error)
        if len(regions) > 1:
            halves = ({region: feeds[region] for region in half} for half in (regions[::2], regions[1::2]))
            return {
                r: verdict for half in halves for r, verdict in self._run_together(half, provider, is_small).items()
            }
        (region,) = regions
        try:
            self._run([(region.old, feeds[region])], provider)
        except (runtime.RunError, Refusal):
            if is_small:  # some regions run only at the size that they were exported at
                return self._verdicts(regions, provider, is_small=False)
            return {region: Verdict(problem=problem, is_evidence=False)}
        return {region: Verdict(inf, f"no longer runs: {problem}")}

    def _run(
        self, parts: list[tuple[Excerpt, dict[str, Array]]], provider: str
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The outputs, and the operators left on the CPU, by the first tensor that each writes."""
        feeds = {f"{index}:{name}": feed[name] for index, (part, feed) in enumerate(parts) for name in part.inputs}
        whole = Excerpt.side_by_side(part for part, _ in parts)
        for node in whole.nodes:
            node.name = next(filter(None, node.output))
        inputs = {name: Fact(Fact.of(array).dtype, array.shape) for name, array in feeds.items()}
        with Harness(provider, self.settings.custom_ops, WIDENED) as harness:
            with Runner(harness, whole._replace(inputs=inputs).model(self._opsets), Storage()) as runner:
                (outcome,) = runner([feeds], self.settings.seconds / 4)
            if isinstance(outcome, runtime.RunError):
                raise outcome
            return outcome, runner.on_cpu

    def _judge(self, region: _Region, values: dict[str, Any], on_cpu: dict[str, str], index: int) -> Verdict:
        before, after = (
            {on_cpu.get(f"{index}:{name}", "") for name in names} - {""}
            for names in ([name for node in region.old.nodes for name in node.output], region.for_gpu)
        )
        if moved := after - before:
            return Verdict(inf, f"moves to the CPU, in {' and '.join(sorted(moved))}")
        tolerance = self.settings.tolerance([TensorProto.FLOAT, *(fact.dtype for fact in region.facts)])
        folded = portable.feed_as_float32({name: fact.value() for name, fact in region.folded.items()}, WIDENED)
        pairs = (
            (values[f"{index}:{old}"], values[f"{index}:{new}"] if new else folded[old])
            for old, new in region.pairs.items()
        )
        return worst([compare(*pair, tolerance, region.channel_axis) for pair in pairs])
