"""What a pass is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from dbb_onnx.algebra import Move
from dbb_onnx.graph import Graph, Node, Rewrite
from dbb_onnx.linear.op import Rule

# None if it does not concern this node; `Refusal` for a near miss. It never edits the graph.
Rewriter: TypeAlias = Callable[[Node, Graph], Rewrite | None]
ANY_NODE = "*"
INITIALIZER = "Initializer"  # the operator of a stand-in node whose output is a stored constant


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str  # for `dbb-onnx passes`
    deed: str = ""  # what a report says that it did; by default its name
    rules: Mapping[str, Rule] = field(default_factory=dict)  # for the algebra, by operator
    move: Move | None = None  # a step that it lets the algebra take
    rewriters: Mapping[str, Rewriter] = field(default_factory=dict)  # by operator
    tidies: bool = False  # it changes no arithmetic, so it runs after merging and is only counted in the report
    default: bool = True
    beyond_blocks: bool = False  # does what conversion by hand does not, so `--preset blocks` leaves it out
    transform: str = ""  # the numeral of the paper's transform that it is, if any
