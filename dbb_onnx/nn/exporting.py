"""Write a model as it was trained. The merge is left to the ONNX passes."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from dbb_onnx.nn.block import DiverseBranchBlock
from dbb_onnx.nn.layers import CONVS

LENGTHS = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}  # by the rank of the input


def export(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    path: str | os.PathLike[str],
    *,
    dynamic: bool = False,
    dynamo: bool = True,
    **options: Any,
) -> None:
    """Export in eval mode, and leave every module in the mode that it was in.

    `dynamic` makes the batch and the spatial axes symbolic. `dynamo=False` picks the TorchScript exporter.
    Inputs are named x, x1, x2 and so on. `options` go to `torch.onnx.export`.
    """
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    examples = (example,) if isinstance(example, Tensor) else tuple(example)
    names = options.setdefault("input_names", [f"x{index or ''}" for index in range(len(examples))])
    axes = [_symbolic_axes(tensor, model) for tensor in examples]
    if dynamo:
        options = {"external_data": False, "verbose": False} | options
    if dynamic and dynamo:
        options.setdefault("dynamic_shapes", tuple(axes))
        # torch.export takes a size of one to be fixed.
        examples = tuple(torch.cat([tensor] * 2) if len(tensor) == 1 else tensor for tensor in examples)
    elif dynamic:
        options.setdefault("dynamic_axes", dict(zip(names, axes, strict=True)))

    modes = {module: module.training for module in model.modules()}
    try:
        torch.onnx.export(model.eval(), examples, os.fspath(path), dynamo=dynamo, **options)
    finally:
        for module, mode in modes.items():
            module.training = mode


def _symbolic_axes(example: Tensor, model: nn.Module) -> dict[int, str]:
    """Three axes may as well be tokens and features, so they count as spatial only if a Conv could read them so."""
    convs = (module for module in model.modules() if isinstance(module, (*CONVS, DiverseBranchBlock)))
    is_spatial = example.ndim != 3 or any((len(c.kernel_size), c.in_channels) == (1, example.shape[1]) for c in convs)
    return {0: "batch"} | dict(enumerate(LENGTHS.get(example.ndim, ()) if is_spatial else (), 2))
