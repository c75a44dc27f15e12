"""Check a model whose sizes were freed against the original, which takes one batch of the old size at a time."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import islice

import numpy as np
from onnx import ModelProto

from dbb_onnx.algebra import Array
from dbb_onnx.checks.compare import compare
from dbb_onnx.checks.feeds import Feeds, Range, Trial
from dbb_onnx.checks.given import Feed
from dbb_onnx.checks.harness import Harness, Runner, Values, random_names
from dbb_onnx.checks.settings import Settings
from dbb_onnx.checks.trials import MOST_RETRIES
from dbb_onnx.convert.sizes.fixing import misfit
from dbb_onnx.errors import InputError, Refusal
from dbb_onnx.explain.census import count
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import RESHAPES, Graph, concrete
from dbb_onnx.graph.axes import MIXED, is_tabled, roles
from dbb_onnx.runtime import RunError

RANGES = (Range.UNIT, Range.QUIET, Range.UNIT)  # of the rows


def check_rows(
    original: ModelProto, free: ModelProto, storage: Storage, batch_axes: Mapping[str, int], settings: Settings
) -> None:
    """Raises `InputError` if they differ, and `Refusal` if they cannot be compared."""
    graph, drawn = Graph.of(original, storage), random_names(original)
    if drawn and batch_axes:
        raise Refusal("its random operators draw other numbers for a batch")
    with Harness("cpu", settings.custom_ops, (), drawn, settings.seconds) as harness:
        try:
            with Runner(harness, original, storage) as runner:
                feeds, rows = _rows(Feeds(graph), runner, batch_axes)
        except RunError as error:
            raise Refusal(f"the original does not run: {error}") from error
        stacked = {name: np.concatenate([feed[name] for feed in feeds], axis) for name, axis in batch_axes.items()}
        with Runner(harness, _with_names(free), storage) as runner:
            (found,) = runner.outcomes([feeds[0] | stacked])
    if isinstance(found, RunError):
        if failed := re.search(r"running (\w+) node. Name:'(.*?)' Status", str(found)):
            raise misfit(failed[1], failed[2], "it does not take another batch")
        raise _failure(free, storage, batch_axes, str(found))
    for name, types in count(graph).output_types.items():
        if problem := _problem([row[name] for row in rows], found[name], settings, types):
            raise _failure(free, storage, batch_axes, f"row by row, '{name}' {problem}")


def _with_names(model: ModelProto) -> ModelProto:
    """So that an error can name its node."""
    model = deepcopy(model)
    taken = {node.name for node in model.graph.node}
    for node in (node for node in model.graph.node if not node.name and node.output[0] not in taken):
        node.name = node.output[0]
    return model


def _rows(feeds: Feeds, original: Runner, batch_axes: Mapping[str, int]) -> tuple[list[Feed], list[Values]]:
    """They differ only in the inputs that have the batch."""
    errors = []
    for sizes in islice(feeds.sizes.search(), MOST_RETRIES):
        drawn = [
            feeds.make(Trial(sizes, kind, draw=at)) for at, kind in enumerate(RANGES if batch_axes else RANGES[:1])
        ]
        rows = [drawn[0] | {name: each[name] for name in batch_axes} for each in drawn]
        outcomes = original(rows, original.harness.allowance)
        if not (failed := [each for each in outcomes if isinstance(each, RunError)]):
            return rows, [each for each in outcomes if isinstance(each, dict)]
        errors += failed
    raise errors[0]


def _problem(rows: Sequence[Array], found: Array, settings: Settings, types: set[int]) -> str:
    """The batch lies along the axis that has grown. An output that has not grown must not depend on it."""
    grown = [axis for axis, (a, b) in enumerate(zip(np.shape(rows[0]), np.shape(found), strict=False)) if a != b]
    if grown and np.shape(found)[grown[0]] == len(rows) * np.shape(rows[0])[grown[0]]:
        pairs = list(zip(rows, np.split(found, len(rows), grown[0]), strict=True))
    else:
        pairs = [(row, found) for row in rows]
    return next(filter(None, (compare(*pair, settings.tolerance(types)).problem for pair in pairs)), "")


def _failure(free: ModelProto, storage: Storage, batch_axes: Mapping[str, int], problem: str) -> InputError:
    graph = Graph.of(free, storage)
    batches = concrete.free_symbols(*(graph.tensors[name].fact.dims[axis] for name, axis in batch_axes.items()))
    for node in (node for node in graph.nodes if is_tabled(node) and node.op not in RESHAPES):
        for tensor, own in zip(node.operands, roles(node), strict=True):
            mixed = (dim for dim, role in zip(tensor.fact.shape or (), own, strict=False) if role == MIXED)
            if tensor.is_data and not set(batches).isdisjoint(concrete.free_symbols(*mixed)):
                return misfit(node.kind, node.label, "it works across the rows of the batch")
    return InputError(f"The sizes cannot be followed through this model: {problem}; export it at the new sizes.")
