"""What a pass proposes."""

from collections.abc import Sequence
from dataclasses import dataclass

from dbb_onnx.graph.nodes import Node, Tensor


@dataclass(eq=False)
class Rewrite:
    """Another way to compute some tensors. Each new value comes from `nodes`, is a constant, or exists already."""

    results: dict[Tensor, Tensor]  # from old to new
    replaced: Sequence[Node]  # in order: what computes the old values now, from what the new ones are computed from
    nodes: Sequence[Node] = ()
    passes: frozenset[str] = frozenset()
    channel_axis: int | None = None  # so that a check can hold each channel to its own range
    name: str = ""  # of the block
    author: str = "dbb-onnx"
    credit: float = 0.0  # work that the target forgives it, for merging branches
    tidies: bool = False  # it changes no arithmetic

    @property
    def tensor(self) -> Tensor:
        """The one that it is known by."""
        return next(iter(self.results or self.replaced[-1].outputs))

    @property
    def reads(self) -> list[Tensor]:
        return [*(tensor for node in self.nodes for tensor in node.inputs), *self.results.values()]
