"""What a pass is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.kernel import epsilon
from dbb_onnx.algebra.term import Layout, Source
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite


@dataclass(frozen=True)
class Link:
    """How a tensor is linear in other tensors.

    `apply` maps the form of the input to the form of the output, or raises `Refusal`. With several
    inputs it takes two forms, and is folded over them from the left.
    """

    inputs: Sequence[Tensor]
    apply: Callable[..., Form]
    layout: Layout | None = None  # the layout that the operator demands, if any
    perm: Sequence[int] | None = None  # how it reorders the axes, if it does
    sweeps: int | None = 1  # its cost, in passes over the output; None if it costs what its convolution does
    nodes: Sequence[Node] = ()  # the nodes that it stands for, if more than one
    afterwards: Sequence[Affine] = ()  # applied once all the inputs are in


# Given a node and one of its outputs. None if the rule does not concern them; `Refusal` for a near miss.
Rule: TypeAlias = Callable[[Node, Tensor], Link | None]


@dataclass(frozen=True)
class Pass:
    """A named rewrite. One with no hook names a step that the algebra takes by itself."""

    name: str
    summary: str
    rules: Mapping[str, Rule] = field(default_factory=dict)  # by operator; the planner decides what merges
    propose: Callable[[Graph], Iterable[Rewrite]] | None = None  # replacements, which are verified
    tidy: Callable[[Graph], int] | None = None  # edits that keep every value; returns how many
    default: bool = True
    beyond_blocks: bool = False  # does what conversion by hand does not, so `--preset blocks` leaves it out


def source_form(tensor: Tensor, layout: Layout, lean: float = 0.0) -> Form:
    """A tensor in terms of itself."""
    if len(layout) != len(tensor.fact.dims):
        raise Refusal("it has another rank")
    batch, channels, *lengths = (tensor.fact.dims[axis] for axis in layout)
    if not isinstance(channels, int) or not channels:
        raise Refusal("its number of channels is unknown")
    return Form.of(Source(tensor, layout, batch, channels, tuple(lengths), lean=lean), epsilon(tensor.fact.numpy_type))
