"""Check each replaced region against its replacement, on signed random inputs, channel by channel.

A comparison of whole models misses errors behind pooling or ArgMax, and cannot run custom operators.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from dbb_onnx import limits, runtime
from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import Dim, Size, Symbol, guess, volume
from dbb_onnx.checks import portable
from dbb_onnx.checks.compare import Verdict, compare
from dbb_onnx.checks.settings import Settings
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import REALS, Fact
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.storage import Storage
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.report.record import Mismatch, Verification

log = logging.getLogger("dbb_onnx")
SESSION_ELEMENTS = 1 << 23  # regions share a session until they hold this many numbers
SIDE = 9  # about how long a symbolic axis is made
# Random inputs could overflow in half precision, where the model's real ones do not.
WIDENED = REALS - {TensorProto.FLOAT}


class RegionCheck:
    """A `pipeline.Check` that records what it finds."""

    def __init__(self, settings: Settings, verification: Verification) -> None:
        self.settings, self.verification = settings, verification

    def __call__(self, graph: Graph, rewrites: Sequence[Rewrite]) -> Sequence[Rewrite]:
        log.info("Verifying %d regions", len(rewrites))
        wrong: set[Rewrite] = set()
        for batch in _batches(rewrites):
            for provider in self.settings.providers:
                wrong.update(self._check(graph, batch, provider))
        unchecked = self.verification.regions_not_checked
        self.verification.regions_checked += sum(rewrite.tensor.name not in unchecked for rewrite in rewrites)
        return [rewrite for rewrite in rewrites if rewrite not in wrong]

    def _check(self, graph: Graph, batch: list[Rewrite], provider: str) -> Iterator[Rewrite]:
        """The rewrites that fail."""
        for rewrite, result in zip(batch, self._results(graph, batch, provider), strict=True):
            name = rewrite.tensor.name
            if isinstance(result, str):
                self.verification.regions_not_checked[name] = result
                continue
            if isinstance(result, runtime.RunError):
                verdict = Verdict(inf, f"no longer runs: {result}")
            else:
                tolerance = self.settings.tolerance([rewrite.tensor.fact.dtype, TensorProto.FLOAT])
                verdict = compare(*result, tolerance, rewrite.channel_axis)
            if verdict.problem:
                self.verification.faults.append(Mismatch(name, provider, verdict.error, verdict.detail, rewrite.author))
                yield rewrite
            elif not verdict.is_evidence:
                self.verification.regions_not_checked[name] = "it gives no finite value"

    def _results(
        self, graph: Graph, batch: list[Rewrite], provider: str
    ) -> list[tuple[Any, Any] | runtime.RunError | str]:
        """For each rewrite: the old and new values, or the replacement's error, or why there is nothing to compare."""
        reason, session = "", partial(runtime.Session, provider=provider, custom_ops=self.settings.custom_ops)
        for is_small in (True, False):  # some regions run only at the size that they were exported at
            try:
                regions = [_Region(graph, rewrite, index, is_small) for index, rewrite in enumerate(batch)]
                values = _run(regions, session, replacements=True)
                return [(values[region.before], values[region.after]) for region in regions]
            except (runtime.RunError, Refusal, MemoryError) as error:
                reason = str(error) or "there is not enough memory"
                if len(batch) == 1 and isinstance(error, runtime.RunError) and _runs(regions, session):
                    return [error]
        if len(batch) == 1:
            return [reason]
        return [result for rewrite in batch for result in self._results(graph, [rewrite], provider)]


def _batches(rewrites: Sequence[Rewrite]) -> Iterator[list[Rewrite]]:
    batch: list[Rewrite] = []
    elements = 0
    for rewrite in rewrites:
        batch.append(rewrite)
        elements += 4 * volume(rewrite.tensor.fact.shape or ()) + 4 * sum(
            array.size for array in rewrite.constants.values()
        )
        if elements > SESSION_ELEMENTS:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


class _Region:
    """The old and new nodes of a rewrite, under names of their own. Weights are fed, which spares copying them."""

    def __init__(self, graph: Graph, rewrite: Rewrite, index: int, is_small: bool) -> None:
        self.opsets, self.prefix = graph.scope.model.opset_import, f"{index}:"
        self.before, self.after = self.prefix + rewrite.tensor.name, f"{index}'"
        inside = {tensor.name: tensor for node in rewrite.replaced for tensor in node.outputs}
        made = {*inside, *rewrite.constants, *(name for node in rewrite.nodes for name in node.output), ""}
        read = [
            *(tensor.name for node in rewrite.replaced for tensor in node.operands),
            *(name for node in rewrite.nodes for name in node.input),
        ]
        outside = [graph.tensors[name] for name in dict.fromkeys(read) if name not in made]
        tensors = [*outside, *inside.values()]
        self.symbols = _small_sizes(rewrite.tensor, tensors) if is_small else {}
        if max(prod(map(self._resolve, tensor.fact.shape or ())) for tensor in tensors) > limits.VERIFIED_ELEMENTS:
            raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")

        random = np.random.default_rng(0)
        values = {tensor.name: self._value(tensor, random) for tensor in outside} | dict(rewrite.constants)
        self.feeds = {self.prefix + name: value for name, value in portable.feed_as_float32(values, WIDENED).items()}
        self.old = [self._renamed(self._runnable(node)) for node in rewrite.replaced]
        self.new = [self._renamed(self._runnable(_standalone(node, graph, rewrite))) for node in rewrite.nodes]
        self.new[-1].output[0] = self.after

    def _resolve(self, dim: Dim) -> int:
        return dim.at(self.symbols[dim.symbol]) if isinstance(dim, Size) and dim.symbol in self.symbols else guess(dim)

    def _value(self, tensor: Tensor, random: np.random.Generator) -> Array:
        if (sizes := tensor.fact.sizes) is not None:
            return np.array([self._resolve(dim) for dim in sizes.flat], tensor.fact.numpy_type).reshape(sizes.shape)
        if tensor.fact.constant:
            return tensor.value()
        if tensor.fact.dtype not in REALS:
            raise Refusal(f"its input '{tensor.name}' must have a meaning")
        return random.standard_normal([max(1, self._resolve(dim)) for dim in tensor.fact.dims], np.float32)

    def _runnable(self, node: Node) -> NodeProto:
        if portable.has_same_with_dilation(node.proto):
            return portable.explicitly_padded(node, [self._resolve(dim) for dim in node.inputs[0].fact.dims])
        return node.current_proto()

    def _renamed(self, node: NodeProto) -> NodeProto:
        inputs, outputs = ([name and self.prefix + name for name in side] for side in (node.input, node.output))
        return NodeProto(
            op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=node.attribute
        )


def _standalone(proto: NodeProto, graph: Graph, rewrite: Rewrite) -> Node:
    """A new node with the facts that its padding depends on, linked to nothing in the graph."""
    inputs = [Tensor(name) for name in proto.input]
    if portable.has_same_with_dilation(proto):
        old = next(
            node for node in rewrite.replaced if portable.has_same_with_dilation(node.proto) or node.op == "Conv"
        )
        inputs[0].fact = graph.tensors.get(proto.input[0], old.inputs[0]).fact
        inputs[1].fact = Fact.of(rewrite.constants[proto.input[1]])
    return Node(proto, inputs, [Tensor(name) for name in proto.output])


def _small_sizes(result: Tensor, tensors: list[Tensor]) -> dict[Symbol, int]:
    """Values for the symbols that make the result small, and unrelated sizes equal where they meet."""
    wanted = [
        dim if isinstance(dim, int) else SIDE + axis if axis else 2 for axis, dim in enumerate(result.fact.shape or ())
    ]
    symbols: dict[Symbol, int] = {}
    for tensor in reversed(tensors):
        for dim, size in zip(tensor.fact.shape or (), wanted, strict=False):
            if isinstance(dim, Size):
                symbols.setdefault(dim.symbol, dim.solve(size))
    return symbols


def _run(
    regions: list[_Region], session: Callable[[ModelProto], runtime.Session], replacements: bool
) -> dict[str, Any]:
    feeds = {name: value for region in regions for name, value in region.feeds.items()}
    graph = GraphProto(name="regions", input=[runtime.declare(name, value) for name, value in feeds.items()])
    for region in regions:
        graph.node.extend(region.old + region.new if replacements else region.old)
        graph.output.extend(map(helper.make_empty_tensor_value_info, [region.before, region.after][: 1 + replacements]))
    model = ModelProto(ir_version=8, graph=graph, opset_import=regions[0].opsets)
    return session(portable.as_float32(model, Storage(), WIDENED)).run(feeds)


def _runs(regions: list[_Region], session: Callable[[ModelProto], runtime.Session]) -> bool:
    try:
        _run(regions, session, replacements=False)
    except runtime.RunError:
        return False
    return True
