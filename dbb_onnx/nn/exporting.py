"""Write a model as it was trained. The merge is left to the ONNX passes."""

import os
from typing import Any

import torch
from torch import Tensor, nn

AXES = {0: "batch", 2: "height", 3: "width"}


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

    `dynamic` makes batch, height and width symbolic. `dynamo=False` picks the TorchScript exporter. Inputs are named
    x, x1, x2 and so on. `options` go to `torch.onnx.export`.
    """
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    examples = (example,) if isinstance(example, Tensor) else tuple(example)
    names = options.setdefault("input_names", [f"x{index or ''}" for index in range(len(examples))])
    axes = [{axis: name for axis, name in AXES.items() if axis == 0 or tensor.ndim == 4} for tensor in examples]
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
