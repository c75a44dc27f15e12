"""The kernel and bias that a block amounts to, read from its response. Slow, but right for any linear layers."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def copy_of(model: AnyModule) -> AnyModule:
    """Pruning and weight_norm leave computed tensors in a module, which `deepcopy` alone refuses."""
    held = (each for module in model.modules() for each in (*vars(module).values(), *module.buffers(recurse=False)))
    computed = {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    return copy.deepcopy(model, computed)


def measure(block: Any, zeros: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernel is the gradient of one output pixel, and the bias is that pixel for an input of zeros.

    `zeros` is the padding that the branches put before each axis. The work is done on the CPU, which has no TF32.
    """
    learns = torch.is_grad_enabled()
    pixel = [-(-before // stride) for before, stride in zip(zeros, block.stride, strict=True)]  # clear of the padding
    starts = [at * stride - before for at, stride, before in zip(pixel, block.stride, zeros, strict=True)]
    taps = [
        slice(start, start + (size - 1) * step + 1, step)
        for start, size, step in zip(starts, block.kernel_size, block.dilation, strict=True)
    ]
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        probe = copy_of(block).to("cpu", dtype).eval().requires_grad_(False)
        if learns:  # so that gradients reach the block, and not its copy
            for name, parameter in block.named_parameters(remove_duplicate=False):
                owner, _, key = name.rpartition(".")
                probe.get_submodule(owner)._parameters[key] = parameter.to("cpu", dtype)
        # Groups do not mix, so each input of the batch serves one output channel of each group.
        picks = torch.eye(block.out_channels // block.groups, dtype=dtype, device="cpu").repeat(1, block.groups)
        x = picks.new_zeros(len(picks), block.in_channels, *(each.stop for each in taps), requires_grad=True)
        responses = probe.sum_of_branches(x)[(..., *pixel)]
        (rows,) = torch.autograd.grad(responses, x, picks, create_graph=learns)
    window: Any = (..., *taps)
    return torch.unflatten(rows[window], 1, (block.groups, -1)).transpose(0, 1).flatten(0, 1), responses[0].clone()
