"""The Diverse Branch Block: parallel linear branches, each of which fits inside one KxK Conv."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dbb_onnx.nn.layers import DilatedMean, NearIdentity, RingOfBias

BRANCHES = ("kxk", "1x1", "1x1-kxk", "1x1-avg", "1xk", "kx1", "identity")
PRESETS = {
    "dbb": ("kxk", "1x1", "1x1-kxk", "1x1-avg"),
    "light": ("1x1", "1x1-avg"),
    "acnet": ("kxk", "1xk", "kx1"),
    "repvgg": ("kxk", "1x1", "identity"),
}
Pair = int | tuple[int, int]
Sides = tuple[int, int, int, int]  # left, right, top, bottom, as `functional.pad` takes them
NO_SIDES = (0, 0, 0, 0)


class DiverseBranchBlock(nn.Module):
    """Stands in for a Conv2d and the BatchNorm after it, and takes Conv2d's arguments.

    Args:
        bias: accepted for Conv2d's sake. The BatchNorms give the block a bias either way.
        branches: the name of a preset, or a list of branches, which may repeat.
        border: how the 1x1-KxK and 1x1-average branches are padded. "fill" pads after the inner BatchNorm with its
            value for zero; "pad" pads the input of the 1x1.
        norm_after_sum: one BatchNorm after the sum, and none in the branches.
        hidden_channels: between the 1x1 and the KxK. By default the input's, or twice that if depthwise.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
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
        # Conv2d checks the arguments and turns them into pairs.
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False, padding_mode, "meta"
        )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.padding, self.padding_mode = conv.padding, padding_mode
        self._spans = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        self._sides = self._all_sides()
        self._zeros: Sides = self._sides if padding_mode == "zeros" else NO_SIDES  # the padding left to the branches
        self._is_depthwise = 1 < groups == in_channels == out_channels
        self._fills = border == "fill" and not norm_after_sum
        self._normalises = not norm_after_sum
        self.hidden_channels = hidden_channels or in_channels * (2 if self._is_depthwise else 1)

        self.kinds = self._choose(branches)
        self.branches = nn.ModuleList(
            nn.Sequential(*self._layers(kind), *self._norm(out_channels)) for kind in self.kinds
        )
        self.norm = nn.BatchNorm2d(out_channels) if norm_after_sum else nn.Identity()
        self.to(device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros":
            input = functional.pad(input, self._sides, self.padding_mode)
        first, *others = (branch(input) for branch in self.branches)
        result: Tensor = self.norm(sum(others, first))
        return result

    @property
    def weight(self) -> Tensor:
        """The first branch's, for code that asks a Conv's weight for its type or device."""
        return next(self.parameters())

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, branches={self.kinds}"

    def _all_sides(self) -> Sides:
        if self.padding == "same":
            (top, bottom), (left, right) = ((span // 2, span - span // 2) for span in self._spans)
            return left, right, top, bottom
        rows, columns = (0, 0) if isinstance(self.padding, str) else self.padding
        return columns, columns, rows, rows

    def _choose(self, branches: str | Sequence[str]) -> tuple[str, ...]:
        keeps_shape = self.in_channels == self.out_channels and self.stride == (1, 1)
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
        rows, columns = self.kernel_size
        if kind == "identity":
            return _zero_pad(self._sides_for(1, 1))
        if kind == "1x1-kxk":
            return self._after_1x1(
                self.hidden_channels, partial(self._conv, self.hidden_channels, (rows, columns)), True
            )
        if kind == "1x1-avg":
            return (
                self._mean(self._zeros) if self._is_depthwise else self._after_1x1(self.out_channels, self._mean, False)
            )
        size = {"kxk": (rows, columns), "1x1": (1, 1), "1xk": (1, columns), "kx1": (rows, 1)}[kind]
        return self._conv(self.in_channels, size, self._sides_for(*size))

    def _sides_for(self, rows: int, columns: int) -> Sides:
        """The padding that puts a single row or column of taps on the KxK's middle one. Negative is a crop."""
        left, right, top, bottom = self._zeros
        above, before = ((size - 1) // 2 * step for size, step in zip(self.kernel_size, self.dilation, strict=True))
        if rows == 1:
            top, bottom = top - above, bottom - (self._spans[0] - above)
        if columns == 1:
            left, right = left - before, right - (self._spans[1] - before)
        return left, right, top, bottom

    def _conv(self, in_channels: int, size: tuple[int, int], sides: Sides) -> list[nn.Module]:
        stride, dilation = (self.stride[0], self.stride[1]), (self.dilation[0], self.dilation[1])
        if size == (1, 1) and stride != (1, 1) and in_channels < 16:
            # On the CPU, PyTorch 2.14 corrupts the heap in the backward pass of a narrow, strided, channels-last 1x1.
            mix = nn.Conv2d(in_channels, self.out_channels, 1, groups=self.groups, bias=False)
            return [*_zero_pad(sides), nn.AvgPool2d(1, stride), mix]
        before, own = _split(sides)
        return [
            *before,
            nn.Conv2d(in_channels, self.out_channels, size, stride, own, dilation, self.groups, bias=False),
        ]

    def _mean(self, sides: Sides) -> list[nn.Module]:
        if self.dilation != (1, 1):
            before, own = _split(sides)
            return [*before, DilatedMean(self.out_channels, self.kernel_size, self.stride, own, self.dilation)]
        before, own = _split(sides, most=min(self.kernel_size) // 2)
        return [
            *before,
            nn.AvgPool2d((self.kernel_size[0], self.kernel_size[1]), (self.stride[0], self.stride[1]), own),
        ]

    def _after_1x1(
        self, channels: int, window: Callable[[Sides], list[nn.Module]], from_identity: bool
    ) -> list[nn.Module]:
        """A 1x1, its BatchNorm and a window, padded in one of the two ways that merge into one Conv."""
        fills = self._fills and any(self._zeros)
        before, own = _split(NO_SIDES if fills else self._zeros)
        if from_identity and channels == self.in_channels:
            mix: nn.Module = NearIdentity(channels, self.groups, own)
        else:
            mix = nn.Conv2d(self.in_channels, channels, 1, padding=own, groups=self.groups, bias=False)
        if fills:
            return [mix, RingOfBias(*self._norm(channels), *window(self._zeros))]
        return [*before, mix, *self._norm(channels), *window(NO_SIDES)]

    def _norm(self, channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels)] if self._normalises else []


def _split(sides: Sides, most: float = math.inf) -> tuple[list[nn.Module], tuple[int, int]]:
    """A padding layer, unless the layer after it can do the padding itself, and that layer's own padding."""
    left, right, top, bottom = sides
    if (left, top) == (right, bottom) and 0 <= min(sides) <= max(sides) <= most:
        return [], (top, left)
    return _zero_pad(sides), (0, 0)


def _zero_pad(sides: Sides) -> list[nn.Module]:
    return [nn.ZeroPad2d(sides)] if any(sides) else []
