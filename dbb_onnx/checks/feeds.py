"""Seeded inputs for a model. Which sizes and values to try is read off its graph."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from dbb_onnx import limits
from dbb_onnx.algebra import Array
from dbb_onnx.algebra.size import newest_unknown
from dbb_onnx.checks.given import Feed, required_inputs
from dbb_onnx.checks.input_sizes import InputSizes, Sizes
from dbb_onnx.checks.input_uses import uses_of
from dbb_onnx.errors import Refusal
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import INDICES, REALS, Graph
from dbb_onnx.report.wording import spelled_shapes

KNOB_ELEMENTS = 4  # an input this small, beside a larger one, is a setting such as a speed or a sample rate
MOST_SETTINGS = 8
THOUSANDS = 2000, 5000


class Range(Enum):
    UNIT = "unit noise"
    QUIET = "noise of spread 0.1"
    PIXELS = "values of 0 to 255"
    IMPLIED = "the values that its first shift and scale imply"


class Trial(NamedTuple):
    sizes: Sizes
    values: Range = Range.UNIT
    setting: int = 0  # which combination of flags and compared values
    draw: int = 0
    given: int = 0  # which of the user's samples
    large: str = ""  # an input that gets values in the thousands


class Feeds:
    """It keeps nothing of the graph that a rewrite could change."""

    def __init__(self, graph: Graph, given: Sequence[Feed] = ({},)) -> None:
        self.given, context = given, graph.context
        required = [v for v in required_inputs(context.model) if not v.type.HasField("optional_type")]
        self.facts = {value.name: graph.tensors[value.name].fact for value in required if value.name not in given[0]}
        self.uses = {name: uses_of(graph, name) for name in self.facts}
        self.tables = {name: {key: t.fact for key, t in uses.tables.items()} for name, uses in self.uses.items()}
        self.first_rows: dict[str, Array] = {}  # of its tables, that an input is to pick before any other
        self.left_out: Collection[Range] = ()  # unit noise takes their place
        self.caches: dict[str, Array] = {}  # as the model itself fills them, to take the place of noise
        self.halved: Collection[str] = ()  # inputs that the other model takes as float16
        self.sizes = InputSizes(graph, self.facts.keys() - context.input_shapes.keys())
        self._shapes = {name: context.input_shapes[name] for name in self.facts if name in context.input_shapes}
        self.notes: list[str] = []
        demands = InputSizes(graph, self._shapes)
        for name, shape in self._shapes.items():
            fitting = tuple(map(demands.fitting, self.facts[name].shape or shape, shape))
            if fitting != shape:
                self._shapes[name], (wrong, right) = (
                    fitting,
                    spelled_shapes({name: [*shape]}) + spelled_shapes({name: [*fitting]}),
                )
                self.notes.append(f"the original does not run at {wrong}, so it was compared at {right}, where it does")
        self.settings = _combinations({name: values for name in self.facts if (values := self._choices(name))})
        self.counters = [name for name in self.facts if self._may_count(name)]
        if self.counters and _has_sizes_from_values(graph):  # a large value could ask for any amount of memory
            self.counters = []

    def _may_count(self, name: str) -> bool:
        """Whether it could be a position, a length or a time step."""
        dtype = self.facts[name].dtype
        return (dtype in INDICES and not self.uses[name].rows) or (dtype in REALS and self._is_knob(name))

    def _is_knob(self, name: str) -> bool:
        return self._is_small(name) and not all(map(self._is_small, self.facts))

    def _choices(self, name: str) -> list[float]:
        """For a flag, or a number that the graph compares with others."""
        fact, compared = self.facts[name], self.uses[name].compared
        if not self._is_small(name):
            return []
        if fact.dtype == TensorProto.BOOL:
            return [1, 0]
        near = [other for value in compared for other in (value // 2 if value > 2 else value - 1, value + 1)]
        return list(dict.fromkeys([*compared, *near]))

    def _is_small(self, name: str) -> bool:
        shape = self.facts[name].shape
        return shape is not None and (len(shape) < 2 or set(shape) == {1}) and self._elements(name) <= KNOB_ELEMENTS

    def _elements(self, name: str) -> int:
        return prod(self._shape(name, next(self.sizes.search())))

    def _shape(self, name: str, sizes: Sizes) -> list[int]:
        return list(self._shapes.get(name) or (self.sizes.resolve(dim, sizes) for dim in self.facts[name].shape or ()))

    def aim_at_differences(self, other: ModelProto, storage: Storage, own_storage: Storage) -> None:
        """A few tokens cannot cover a large table, so they pick the rows in which another model's differs."""
        theirs = {tensor.name: tensor for tensor in other.graph.initializer if storage is not own_storage}
        for name, tables in self.tables.items():
            for key in (key for key in tables if key in theirs and tuple(theirs[key].dims) == tables[key].shape):
                differs = tables[key].value() != storage.read(theirs[key])
                rows = np.flatnonzero(differs.reshape(len(differs), -1).any(1))
                self.first_rows[name] = np.union1d(self.first_rows.get(name, rows), rows)

    def narrow_as(self, other: "Feeds") -> None:
        """To the inputs that a conversion to float16 was made for."""
        self.left_out, self.caches, self.halved = other.left_out, other.caches, other.halved

    def make(self, trial: Trial) -> Feed:
        random = np.random.default_rng([list(Range).index(trial.values), trial.setting, trial.draw])
        trial = trial._replace(values=Range.UNIT) if trial.values in self.left_out else trial
        feed = self.given[trial.given] | {name: self._generate(name, trial, random) for name in self.facts}
        return feed | {
            name: feed[name].astype(np.float16).astype(feed[name].dtype) for name in self.halved if name in feed
        }

    def _generate(self, name: str, trial: Trial, random: "np.random.Generator") -> Array:
        fact, uses, shape = self.facts[name], self.uses[name], self._shape(name, trial.sizes)
        if fact.shape is None or fact.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise Refusal(f"input '{name}' cannot be made up; give it with --inputs or --input-shape")
        if prod(shape) > limits.VERIFIED_ELEMENTS:
            raise Refusal(f"a tensor has more than {limits.VERIFIED_ELEMENTS:,} elements")
        if name == trial.large:
            values: Array = random.uniform(*THOUSANDS, shape)
        elif name in self.settings[trial.setting]:
            values = np.full(shape, self.settings[trial.setting][name])
        elif name in self.caches:
            known = self.caches[name]
            values = known[np.ix_(*(np.arange(size) % own for size, own in zip(shape, known.shape, strict=True)))]
        elif uses.rows:
            values = self._rows(name, prod(shape), random).reshape(shape)
        elif fact.dtype in REALS and self._is_knob(name):  # near one, since it may divide or set a length
            values = random.uniform(0.8, 1.25, shape) * (-1 if trial.values is Range.IMPLIED else 1)
        elif fact.dtype in REALS:
            values = _reals(trial.values, shape, uses.mean, uses.spread, random)
        elif fact.dtype in (TensorProto.UINT8, TensorProto.INT8):
            values = random.integers(0, 256, shape, np.uint8)
        elif trial.values in (Range.UNIT, Range.QUIET):  # masks and lengths, for which one is the safest value
            values = np.ones(shape, np.int8)
        elif len(shape) < 2 and fact.dtype != TensorProto.BOOL and self.sizes.lengths:
            values = np.full(shape, trial.sizes[self.sizes.lengths[0]] if trial.values is Range.PIXELS else 2)
        else:
            values = random.integers(
                0, 2 if trial.values is Range.PIXELS or fact.dtype == TensorProto.BOOL else 9, shape
            )
        if uses.divides and fact.dtype not in REALS:  # a zero would end the process
            values = np.where(values, values, 1)
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(fact.numpy_type, copy=False)

    def _rows(self, name: str, count: int, random: "np.random.Generator") -> Array:
        """As many different ones as there is room for, the last and the first among them."""
        rows, first = self.uses[name].rows, self.first_rows.get(name, np.zeros(0, int))
        wanted = [*random.permutation(first[first < rows]), rows - 1, 0, *random.choice(rows, min(rows, count), False)]
        different = np.array(list(dict.fromkeys(wanted)))
        return random.permutation(np.resize(different if len(first) or count > 2 else different[::-1], count))


def _has_sizes_from_values(graph: Graph) -> bool:
    tensors = (tensor for each in graph.with_subgraphs() for tensor in each.tensors.values())
    return any(newest_unknown(tensor.fact.shape or ()) for tensor in tensors)


def _reals(
    kind: Range, shape: list[int], mean: Array | float, spread: Array | float, random: "np.random.Generator"
) -> Array:
    if kind is Range.PIXELS:
        return random.integers(0, 256, shape, np.uint8)
    noise = random.standard_normal(shape, np.float32)
    if kind is not Range.IMPLIED:
        return noise / 10 if kind is Range.QUIET else noise
    is_implied = np.any(mean) or np.any(spread != 1)
    return noise * spread + mean if is_implied else noise * 8  # wide enough to meet a Clip on either side


def _combinations(choices: Mapping[str, list[float]]) -> list[dict[str, float]]:
    """All of them if they are few. Otherwise enough that any two inputs differ in one."""
    rows = list(islice(product(*choices.values()), MOST_SETTINGS + 1))
    if len(rows) > MOST_SETTINGS:
        options = list(enumerate(choices.values()))
        rows = [
            tuple(each[turn % len(each)] for _, each in options)
            for turn in range(min(MOST_SETTINGS, max(map(len, choices.values()))))
        ]
        bits = range((len(options) - 1).bit_length())
        rows += [tuple(each[(index >> bit & 1) ^ flip] for index, each in options) for bit in bits for flip in (0, 1)]
    return [dict(zip(choices, row, strict=True)) for row in rows]
