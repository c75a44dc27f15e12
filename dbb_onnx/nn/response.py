"""The one Conv that a block amounts to, read from the block's own response."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing
from torch.utils._pytree import tree_map_only

from dbb_onnx.nn.layers import FAMILIES, geometry

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def copy_of(model: AnyModule) -> AnyModule:
    """Pruning and weight_norm leave computed tensors in a module, which `deepcopy` alone refuses."""
    held = (each for module in model.modules() for each in (*vars(module).values(), *module.buffers(recurse=False)))
    computed = {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    return copy.deepcopy(model, computed)


def as_conv(block: Any, zeros: list[int]) -> nn.Module:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return _as_conv(block, zeros)


def _as_conv(block: Any, zeros: list[int]) -> nn.Module:
    """The kernel is the gradient of one output pixel, and the bias is that pixel for an input of zeros.

    `zeros` is the padding that the branches put before each axis. The work is done on the CPU, which has no TF32.
    """
    like = next(block.parameters())
    dtype = torch.promote_types(like.dtype, torch.float32)
    probe = copy_of(block).to("cpu", dtype).eval().requires_grad_(False)
    pixel = [-(-before // stride) for before, stride in zip(zeros, block.stride, strict=True)]  # clear of the padding
    starts = [at * stride - before for at, stride, before in zip(pixel, block.stride, zeros, strict=True)]
    taps = [
        slice(start, start + (size - 1) * step + 1, step)
        for start, size, step in zip(starts, block.kernel_size, block.dilation, strict=True)
    ]
    x = torch.zeros(1, block.in_channels, *(each.stop for each in taps), dtype=dtype, device="cpu", requires_grad=True)
    bias = probe.sum_of_branches(x)[(0, slice(None), *pixel)]
    # Groups do not mix, so one gradient serves an output channel of each.
    picks = torch.eye(block.out_channels // block.groups, dtype=dtype, device="cpu").repeat(1, block.groups)
    (rows,) = torch.autograd.grad(bias, x, picks, is_grads_batched=True)
    window: Any = (..., *taps)
    kernel = torch.unflatten(rows[:, 0][window], 1, (block.groups, -1)).transpose(0, 1).flatten(0, 1)

    conv: nn.Module = FAMILIES[len(taps)].conv(**geometry(block), device="meta")
    learns = any(parameter.requires_grad for parameter in block.parameters())
    conv.weight, conv.bias = (nn.Parameter(each.detach().to(like).contiguous(), learns) for each in (kernel, bias))
    return conv.train(block.training)


class Readout(Tensor):
    """The merged Conv's weight or bias. Its type, device and shape cost nothing; its values are computed when used."""

    compute: Callable[[], Tensor]

    @staticmethod
    def of(like: Tensor, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Tensor:
        if torch.compiler.is_compiling() or is_tracing() or not isinstance(like, Tensor):  # type: ignore[no-untyped-call]
            return like  # a `forward` that is being traced asks only for the type or the device
        readout = like.new_empty(()).expand(shape).as_subclass(Readout)
        readout.compute = cache(compute)
        return readout

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("dtype", "device", "shape", "size", "ndim", "dim", "is_cuda"):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if name == "data":
            return args[0]
        lent: list[tuple[Tensor, Tensor]] = []

        def lend(readout: Readout) -> Tensor:
            value = readout.compute().detach()
            lent.append((value, value.clone()))
            return lent[-1][1]

        args, kwargs = tree_map_only(Readout, lend, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not all(a.shape == b.shape and torch.allclose(a, b.to(a), equal_nan=True) for a, b in lent):
            raise RuntimeError(
                "a block's weight and bias are computed, and cannot be set; call dbb_onnx.nn.merge first"
            )
        return result
