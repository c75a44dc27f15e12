"""A block's `weight` and `bias`: those of its merged Conv, for code that takes the block for a Conv."""

from typing import Any

import torch
from torch import Tensor
from torch.jit._trace import is_tracing
from torch.utils._pytree import tree_map_only

from dbb_onnx.nn.checkpoints import main_branch


class Readout(Tensor):
    """Its type, device and shape cost nothing. Its values are computed when used, and changes go to the block."""

    block: Any
    role: str

    @staticmethod
    def of(block: Any, role: str, shape: tuple[int, ...]) -> Tensor:
        like: Tensor = next(block.parameters())
        if torch.compiler.is_compiling() or is_tracing() or not isinstance(like, Tensor):  # type: ignore[no-untyped-call]
            return like  # a `forward` that is being traced asks only for the type or the device
        readout = like.new_empty(()).expand(shape).as_subclass(Readout)
        readout.block, readout.role = block, role
        return readout

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("dtype", "device", "shape", "size", "ndim", "dim", "is_cuda", "requires_grad"):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if name == "data":
            return args[0]
        lent: list[tuple[Readout, Tensor, Tensor]] = []

        def lend(readout: Readout) -> Tensor:
            value = readout.block.fuse().get_parameter(readout.role).detach()
            lent.append((readout, value, value.clone()))
            return lent[-1][-1]

        args, kwargs = tree_map_only(Readout, lend, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for readout, before, after in lent:
            if not torch.allclose(before, after.to(before), equal_nan=True):
                _shift(readout.block, readout.role, after.detach().to(before) - before)
        return result


@torch.no_grad()
def _shift(block: Any, role: str, change: Tensor) -> None:
    """Move the merged weight by way of the KxK branch, and the merged bias by way of a last BatchNorm."""
    lasts = [block.norm, *(branch[-1] for branch in block.branches)]
    if role == "bias" and (biases := [last.bias for last in lasts if getattr(last, "bias", None) is not None]):
        biases[0].add_(change)
        return
    if role == "weight" and "kxk" in block.kinds:
        _, layers, at = main_branch(block)
        norms: list[Any] = [each for each in (layers[-1], block.norm) if hasattr(each, "running_var")]
        for norm in norms:
            gain = (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
            change = change / gain.view(-1, *[1] * (change.ndim - 1))
        if change.isfinite().all():
            layers[at].get_parameter("weight").add_(change)
            return
    raise RuntimeError(f"this block has no branch that could take a new {role}; call dbb_onnx.nn.merge first")
