"""The Diverse Branch Block: parallel linear branches, each of which fits inside one KxK Conv."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbb_onnx.nn import checkpoints
from dbb_onnx.nn.composition import can_compose, compose
from dbb_onnx.nn.layers import FAMILIES, DilatedMean, Family, NearIdentity, RingOfBias, geometry
from dbb_onnx.nn.readout import ComputedWeights
from dbb_onnx.nn.response import measure
from dbb_onnx.nn.writing import shift

BRANCHES = ("kxk", "1x1", "1x1-kxk", "1x1-avg", "1xk", "kx1", "identity")
PRESETS = {
    "dbb": ("kxk", "1x1", "1x1-kxk", "1x1-avg"),
    "light": ("1x1", "1x1-avg"),
    "acnet": ("kxk", "1xk", "kx1"),
    "repvgg": ("kxk", "1x1", "identity"),
}
Sizes = int | tuple[int, ...]
Sides = list[tuple[int, int]]  # the padding before and after each axis


class DiverseBranchBlock(ComputedWeights):
    """Stands in for a Conv and the BatchNorm after it, and takes the Conv's arguments.

    Args:
        kernel_size: a tuple of one or three sizes makes it stand in for a Conv1d or a Conv3d.
        bias: accepted for the Conv's sake. The BatchNorms give the block a bias either way.
        branches: the name of a preset, or a list of branches, which may repeat.
        border: how the 1x1-KxK and 1x1-average branches are padded. "fill" pads after the inner BatchNorm with its
            value for zero; "pad" pads the input of the 1x1.
        norm_after_sum: one BatchNorm after the sum, and none in the branches.
        hidden_channels: between the 1x1 and the KxK. By default the input's, or twice that if depthwise.
    """

    __jit_unused_properties__ = ("weight", "bias", "family")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        branches: str | Sequence[str] = "dbb",
        border: Literal["fill", "pad"] = "fill",
        norm_after_sum: bool = False,
        hidden_channels: int | None = None,
    ) -> None:
        super().__init__()
        if border not in ("fill", "pad"):
            raise ValueError(f"border must be 'fill' or 'pad', not {border!r}")
        axes = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if axes not in FAMILIES:
            raise ValueError(f"kernel_size must have one to three sizes, not {axes}")
        # The Conv checks the arguments and turns them into tuples.
        conv = FAMILIES[axes].conv(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False, padding_mode, "meta"
        )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.padding, self.padding_mode = conv.padding, padding_mode
        self._spans = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        self._sides, self._no_sides = _last_first(self._all_sides()), [(0, 0)] * axes
        self._zeros = self._all_sides() if padding_mode == "zeros" else self._no_sides  # left to the branches
        self._is_depthwise = 1 < groups == in_channels == out_channels
        self._fills = border == "fill" and not norm_after_sum
        self._normalises = not norm_after_sum
        self.hidden_channels = hidden_channels or in_channels * (2 if self._is_depthwise else 1)

        self.kinds = self._choose(branches)
        self.branches = nn.ModuleList(
            nn.Sequential(*self._layers(kind), *self._norm(out_channels)) for kind in self.kinds
        )
        self.norm = self.family.norm(out_channels) if norm_after_sum else nn.Identity()
        self.to(device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros":
            input = functional.pad(input, self._sides, self.padding_mode)
        return self.sum_of_branches(input)

    def sum_of_branches(self, input: Tensor) -> Tensor:
        total = input
        for index, branch in enumerate(self.branches):
            total = branch(input) if index == 0 else total + branch(input)
        return self.norm(total)  # type: ignore[no-any-return]

    def fuse(self) -> nn.Module:
        """The plain Conv that this block equals in eval mode. timm's `reparameterize_model` calls it by this name."""
        conv: nn.Module = self.family.conv(**geometry(self), device="meta")
        learns = any(parameter.requires_grad for parameter in self.parameters())
        with torch.inference_mode(False), torch.no_grad():
            for role, values in self._values().items():
                conv.register_parameter(role, nn.Parameter(values, learns))
        vars(conv).update(
            {name: copy.copy(hooks) for name, hooks in vars(self).items() if name.startswith("_forward_")}
        )
        return conv.train(self.training)

    def _values(self) -> dict[str, Tensor]:
        """The weight and bias of that Conv."""
        like = next(self.parameters())
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        if can_compose(self) and type(self).sum_of_branches is DiverseBranchBlock.sum_of_branches:
            weight, bias = compose(self, like.new_empty(0, dtype=dtype))
        else:
            weight, bias = measure(self, [before for before, _ in self._zeros], dtype)
        return {"weight": weight.to(like).contiguous(), "bias": bias.to(like).contiguous()}

    def _write(self, role: str, old: Tensor, new: Tensor) -> None:
        shift(self, role, old, new)

    @property
    def weight(self) -> Tensor:
        """The merged Conv's. Each use acts as on that Conv, or raises an error."""
        return self._readout("weight", (self.out_channels, self.in_channels // self.groups, *self.kernel_size))

    @property
    def bias(self) -> Tensor:
        return self._readout("bias", (self.out_channels,))

    @property
    def family(self) -> Family:
        return FAMILIES[len(self.kernel_size)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        checkpoints.note_eps(self, destination, prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        checkpoints.fit_main_branch(self, state, prefix, metadata.get("eps"))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, branches={self.kinds}"

    def _all_sides(self) -> Sides:
        if isinstance(self.padding, str):
            return [(span // 2, span - span // 2) if self.padding == "same" else (0, 0) for span in self._spans]
        return [(each, each) for each in self.padding]

    def _choose(self, branches: str | Sequence[str]) -> tuple[str, ...]:
        keeps_shape = self.in_channels == self.out_channels and set(self.stride) == {1}
        if isinstance(branches, str):
            if branches not in PRESETS:
                raise ValueError(
                    f"there is no preset {branches!r}; choose from {', '.join(PRESETS)}, or give a list of branches"
                )
            # The paper's depthwise block has no 1x1, which would be a mere scale.
            unfit = {"identity": not keeps_shape, "1x1": self._is_depthwise and branches == "dbb"}
            return tuple(kind for kind in PRESETS[branches] if not unfit.get(kind))
        if not branches or not set(branches) <= set(BRANCHES):
            raise ValueError(f"branches must be one or more of {', '.join(BRANCHES)}, not {list(branches)}")
        if "identity" in branches and not keeps_shape:
            raise ValueError("an identity branch needs a stride of 1 and as many output channels as input channels")
        return tuple(branches)

    def _layers(self, kind: str) -> list[nn.Module]:
        first, *others = self.kernel_size
        ones = (1,) * len(others)
        if kind == "identity":
            return self._zero_pad(self._sides_for((1, *ones)))
        if kind == "1x1-kxk":
            return self._after_1x1(
                self.hidden_channels, partial(self._conv, self.hidden_channels, self.kernel_size), True
            )
        if kind == "1x1-avg":
            return (
                self._mean(self._zeros) if self._is_depthwise else self._after_1x1(self.out_channels, self._mean, False)
            )
        size = {"kxk": self.kernel_size, "1x1": (1, *ones), "1xk": (1, *others), "kx1": (first, *ones)}[kind]
        return self._conv(self.in_channels, size, self._sides_for(size))

    def _sides_for(self, size: tuple[int, ...]) -> Sides:
        """The padding that puts a single row or column of taps on the KxK's middle one. Negative is a crop."""
        sides = list(self._zeros)
        for axis in (axis for axis, taps in enumerate(size) if taps == 1):
            middle = (self.kernel_size[axis] - 1) // 2 * self.dilation[axis]
            sides[axis] = (sides[axis][0] - middle, sides[axis][1] - (self._spans[axis] - middle))
        return sides

    def _conv(self, in_channels: int, size: tuple[int, ...], sides: Sides) -> list[nn.Module]:
        conv = partial(self.family.conv, in_channels, self.out_channels, size, groups=self.groups, bias=False)
        if max(size) == 1 < max(self.stride) and in_channels < 16:
            # On the CPU, PyTorch 2.14 corrupts the heap in the backward pass of a narrow, strided, channels-last 1x1.
            return [*self._zero_pad(sides), self.family.pool(size, self.stride), conv()]
        before, own = self._split(sides)
        return [*before, conv(self.stride, own, self.dilation)]

    def _mean(self, sides: Sides) -> list[nn.Module]:
        if max(self.dilation) > 1:
            before, own = self._split(sides)
            return [*before, DilatedMean(self.out_channels, self.kernel_size, self.stride, own, self.dilation)]
        # AvgPool3d refuses an input smaller than its window, whatever its own padding.
        before, own = self._split(sides, most=0 if len(sides) == 3 else min(self.kernel_size) // 2)
        return [*before, self.family.pool(self.kernel_size, self.stride, own)]

    def _after_1x1(
        self, channels: int, window: Callable[[Sides], list[nn.Module]], from_identity: bool
    ) -> list[nn.Module]:
        """A 1x1, its BatchNorm and a window, padded in one of the two ways that merge into one Conv."""
        fills = self._fills and self._zeros != self._no_sides
        before, own = self._split(self._no_sides if fills else self._zeros)
        if from_identity and channels == self.in_channels:
            mix: nn.Module = NearIdentity(channels, self.groups, own)
        else:
            mix = self.family.conv(self.in_channels, channels, 1, padding=own, groups=self.groups, bias=False)
        if fills:
            return [mix, RingOfBias(*self._norm(channels), *window(self._zeros))]
        return [*before, mix, *self._norm(channels), *window(self._no_sides)]

    def _norm(self, channels: int) -> list[nn.Module]:
        return [self.family.norm(channels)] if self._normalises else []

    def _split(self, sides: Sides, most: float = math.inf) -> tuple[list[nn.Module], tuple[int, ...]]:
        """A padding layer, unless the layer after it can do the padding itself, and that layer's own padding."""
        if all(0 <= before == after <= most for before, after in sides):
            return [], tuple(before for before, _ in sides)
        return self._zero_pad(sides), (0,) * len(sides)

    def _zero_pad(self, sides: Sides) -> list[nn.Module]:
        return [self.family.pad(_last_first(sides))] if sides != self._no_sides else []


def _last_first(sides: Sides) -> tuple[int, ...]:
    """As `functional.pad` takes them."""
    return tuple(amount for pair in reversed(sides) for amount in pair)
