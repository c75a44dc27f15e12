"""Cut two models open at tensors that they share, so that each stretch between the cuts is compared by itself.

Rounding then has no way to grow: both models go on from the same values after every cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, helper

from dbb_onnx.algebra import Array, Size
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import REALS, RESHAPES, Graph
from dbb_onnx.graph.operators import COMPARISONS

# They can turn a tiny difference into a large one, or hide a large one.
ABRUPT = frozenset(
    {
        *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "NonZero", *COMPARISONS),
        *("Ceil", "Floor", "Round", "Sign", "QuantizeLinear", "DynamicQuantizeLinear", "Sigmoid", "Softmax"),
    }
)
ARRIVING = " as it arrives"  # ends the name of what a model computes for a tensor that it is then given


class Cut(NamedTuple):
    """One tensor, by its name in each model."""

    first: str
    second: str


def before_abrupt_nodes(first: ModelProto, second: ModelProto, by_order: bool = True) -> list[Cut]:
    """Nodes are paired by the name of their output, or failing that by their order."""
    ours, theirs, cuts = _abrupt(first), _abrupt(second), list[Cut]()
    for op, nodes in theirs.items():
        by_name = {node.output[0]: node for node in ours[op]}
        for position, node in enumerate(nodes):
            twin = by_name.get(node.output[0]) or (
                ours[op][position] if by_order and len(ours[op]) == len(nodes) else None
            )
            cuts += map(Cut, twin.input if twin else (), node.input)
    return _usable(cuts, first, second)


def after_changed_nodes(first: ModelProto, second: ModelProto) -> list[Cut]:
    """The tensors that both models have and compute in different ways, and those before abrupt nodes."""
    ours, theirs = _makers(first), _makers(second)
    changed = [
        Cut(name, name) for name, node in ours.items() if name in theirs and recipe(node) != recipe(theirs[name])
    ]
    return _usable([*changed, *before_abrupt_nodes(first, second, by_order=False)], first, second)


Way: TypeAlias = Callable[[ModelProto, ModelProto], list[Cut]]
WORDS: dict[Way, str] = {before_abrupt_nodes: "before each abrupt node", after_changed_nodes: "after each changed node"}


def behind_saturation(first: ModelProto, second: ModelProto, output: str) -> Cut | None:
    """The tensor from which both models get an output by the same few abrupt steps."""
    ours, theirs, cut, found = _makers(first), _makers(second), Cut(output, output), None
    while (a := ours.get(cut.first)) and (b := theirs.get(cut.second)) and recipe(a)[:2] == recipe(b)[:2]:
        if not (_is_abrupt(a) or a.op_type in (*RESHAPES, "Transpose", "Identity", "Cast", "Tanh")):
            break
        cut = Cut(a.input[0], b.input[0])
        found = cut if _is_abrupt(a) or a.op_type == "Tanh" else found
    return found


def _makers(model: ModelProto) -> dict[str, NodeProto]:
    return {name: node for node in model.graph.node if node.op_type != "Constant" for name in node.output if name}


def recipe(node: NodeProto) -> tuple[object, ...]:
    return node.op_type, tuple(attribute.SerializeToString() for attribute in node.attribute), tuple(node.input)


def _is_abrupt(node: NodeProto) -> bool:
    rounds = node.op_type == "Cast" and any(each.name == "to" and each.i not in REALS for each in node.attribute)
    return rounds or node.op_type in ABRUPT


def is_decision(node: NodeProto) -> bool:
    """Whether its result jumps."""
    return _is_abrupt(node) and node.op_type not in ("Sigmoid", "Softmax") and "Quantize" not in node.op_type


def _abrupt(model: ModelProto) -> dict[str, list[NodeProto]]:
    found = defaultdict(list)
    for node in filter(_is_abrupt, model.graph.node):
        found[node.op_type].append(node)
    return found


def _usable(cuts: Iterable[Cut], first: ModelProto, second: ModelProto) -> list[Cut]:
    """Each tensor once, if it is computed."""
    ours, theirs = set(_makers(first)), set(_makers(second))
    usable = []
    for cut in cuts:
        if cut.first in ours and cut.second in theirs:
            ours.remove(cut.first)
            theirs.remove(cut.second)
            usable.append(cut)
    return usable


def fitting(values: Mapping[Cut, object], second: ModelProto, storage: Storage) -> dict[Cut, Array]:
    """The first model's values that the second can take. A node that was moved past a Transpose reads another shape."""
    arrays = {cut: value for cut, value in values.items() if isinstance(value, np.ndarray)}
    if renamed := [cut for cut in arrays if cut.first != cut.second]:
        tensors = Graph.of(second, storage).tensors
        for cut in renamed:
            shape, dims = arrays[cut].shape, tensors[cut.second].fact.shape
            pairs = zip_longest(shape, shape if dims is None else dims)
            if not all(size == dim or (isinstance(dim, Size) and size is not None) for size, dim in pairs):
                del arrays[cut]
    return arrays


def exposing(model: ModelProto, names: Iterable[str]) -> ModelProto:
    copy = deepcopy(model)
    outputs = {value.name for value in model.graph.output}
    copy.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name not in outputs
    )
    return copy


def cut_open(model: ModelProto, types: Mapping[str, int]) -> ModelProto:
    """These tensors become inputs, and what the model computes for them becomes outputs."""
    copy = exposing(model, [name + ARRIVING for name in types])
    for node in copy.graph.node:
        node.output[:] = [name + ARRIVING if name in types else name for name in node.output]
    del copy.graph.value_info[:]
    copy.graph.input.extend(helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items())
    return copy
