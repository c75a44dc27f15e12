"""What a rule says of a node: how its result is linear in other tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from dbb_onnx.algebra import Affine, Form, Layout
from dbb_onnx.algebra.kernel import epsilon
from dbb_onnx.algebra.term import Costs, Source
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor


class LinearOp(NamedTuple):
    """`apply` maps the form of the input to the form of the output, or raises `Refusal`.

    With several inputs it takes two forms, and is applied to neighbours until one is left.
    """

    inputs: Sequence[Tensor]
    apply: Callable[..., Form]
    layout: Layout | None = None  # the layout that the operator demands, if any
    perm: Sequence[int] | None = None  # how it reorders the axes, if it does
    is_filter: bool = False  # it costs what its convolution does
    sweeps: int = 1  # otherwise its cost, in passes over the output
    nodes: Sequence[Node] = ()  # the nodes that it stands for, if more than one
    afterwards: Sequence[Affine] = ()  # applied once all the inputs are in

    def input_layout(self, layout: Layout) -> Layout:
        """Given that of the output."""
        return tuple(self.perm[axis] for axis in layout) if self.perm else layout


# Given a node and one of its outputs. None if the rule does not concern them; `Refusal` for a near miss.
Rule: TypeAlias = Callable[[Node, Tensor], LinearOp | None]


def source_form(tensor: Tensor, layout: Layout, costs: Costs) -> Form:
    """A tensor in terms of itself."""
    if len(layout) != len(tensor.fact.dims):
        raise Refusal("its operands have different numbers of axes")
    batch, channels, *lengths = (tensor.fact.dims[axis] for axis in layout)
    if not isinstance(channels, int) or not channels:
        raise Refusal("the number of channels of its input is not known before the model runs")
    return Form.of(Source(tensor, layout, batch, channels, tuple(lengths), costs), epsilon(tensor.fact.numpy_type))
