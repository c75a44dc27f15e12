"""What the rewrites need to know of the runtime that a model is meant for. `dbb_onnx.targets` has the instances."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dbb_onnx.algebra.term import Costs
from dbb_onnx.graph.matching import NOTHING, Pattern

if TYPE_CHECKING:
    from dbb_onnx.passes.base import Pass


class Fusions(NamedTuple):
    """The patterns that a runtime replaces by one kernel, by what would hide them from it."""

    # Folding any of its constants into a layer. Each is listed under the operator from which it is sought.
    whole: Mapping[str, Pattern] = {}
    scaled: Pattern = NOTHING  # moving the scale of an operand away
    unturned: Pattern = NOTHING  # a Transpose before its last node


class Target(NamedTuple):
    name: str = ""
    costs: Costs = Costs()
    fusions: Fusions = Fusions()
    lowerings: "Sequence[Pass]" = ()  # in order
