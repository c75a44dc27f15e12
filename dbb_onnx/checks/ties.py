"""A second look at models that differ, in case rounding only tipped a near tie.

Both are cut at each operator that can turn a tiny difference into a large one. What arrives there must agree
within the tolerance, and the second model then goes on from the first one's values.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, helper

from dbb_onnx.graph.facts import REALS

ABRUPT = frozenset(
    {
        *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "NonZero"),
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
        *("Ceil", "Floor", "Round", "Sign", "QuantizeLinear", "DynamicQuantizeLinear"),
        *("Sigmoid", "Softmax"),  # their range says nothing of the range that their input was rounded at
    }
)


class Cut(NamedTuple):
    """One operand of an abrupt node."""

    first: str  # its name in each model
    second: str
    node: int  # where it is read in the second
    operand: int

    @property
    def fed(self) -> str:
        return f"{self.second} as given to {self.node}:{self.operand}"


def find_cuts(first: ModelProto, second: ModelProto) -> list[Cut]:
    """Nodes are paired by the name of their output, or failing that by their order."""
    cuts = []
    ours, theirs = _abrupt(first), _abrupt(second)
    computed = [
        {name for node in m.graph.node if node.op_type != "Constant" for name in node.output} for m in (first, second)
    ]
    for op, nodes in theirs.items():
        by_name = {node.output[0]: node for _, node in ours[op]}
        for position, (index, node) in enumerate(nodes):
            twin = by_name.get(node.output[0]) or (ours[op][position][1] if len(ours[op]) == len(nodes) else None)
            for operand, (a, b) in enumerate(zip(twin.input if twin else (), node.input, strict=False)):
                if a in computed[0] and b in computed[1]:
                    cuts.append(Cut(a, b, index, operand))
    return cuts


def _abrupt(model: ModelProto) -> dict[str, list[tuple[int, NodeProto]]]:
    found = defaultdict(list)
    for index, node in enumerate(model.graph.node):
        if node.op_type in ABRUPT or (
            node.op_type == "Cast" and any(a.name == "to" and a.i not in REALS for a in node.attribute)
        ):
            found[node.op_type].append((index, node))
    return found


def exposing(model: ModelProto, names: list[str]) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    outputs = {value.name for value in model.graph.output}
    copy.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name not in outputs
    )
    return copy


def cut_open(second: ModelProto, cuts: list[Cut], types: Sequence[int]) -> ModelProto:
    model = exposing(second, [cut.second for cut in cuts])
    for cut, dtype in zip(cuts, types, strict=True):
        model.graph.node[cut.node].input[cut.operand] = cut.fed
        model.graph.input.append(helper.make_tensor_value_info(cut.fed, dtype, None))
    return model
