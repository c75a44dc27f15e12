"""How a runtime's kernels differ from plain arithmetic. The defaults describe one that has no preferences."""

from typing import NamedTuple


class Costs(NamedTuple):
    lanes: int = 1  # a dense Conv works on whole vectors of this many output channels
    narrowest: int = 1  # a Conv or a group with fewer output channels takes as long as one with this many
    depthwise: float = 1.0  # one multiply-add of a depthwise Conv, which reuses nothing that it loads
    unblocked: float = 1.0  # the penalty outside the blocked channel layout, which needs channels in fours
    branch: float = 0.0  # what it is worth to do without a parallel branch, in multiples of that branch's cost
