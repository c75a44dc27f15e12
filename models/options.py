"""The command-line options that choose a network and an exporter, for both `export` and `train`."""

from collections.abc import Callable
from typing import Any

import click
from torch import nn

from models import networks


def network_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(
        [
            click.option("--blocks", type=click.Choice(networks.BLOCKS), default="dbb", show_default=True),
            click.option("--border", type=click.Choice(["fill", "pad"]), default="fill", show_default=True),
            click.option("--depth", type=int, help="Of a DenseNet."),
            click.option("--growth", type=click.IntRange(1), help="Of a DenseNet."),
            click.option("--compression", type=float, help="Of a DenseNet."),
            click.option("--memory-efficient", is_flag=True, default=None, help="Of a DenseNet."),
            click.option("--torchscript", is_flag=True, help="Use the TorchScript exporter, not torch.export."),
        ]
    ):
        command = option(command)
    return command


def create(name: str, classes: int | None, options: dict[str, Any]) -> nn.Module:
    try:
        return networks.create(
            name, classes=classes, **{key: value for key, value in options.items() if value is not None}
        )
    except (TypeError, ValueError) as error:
        raise click.UsageError(f"Cannot build {name} with these options: {error}.") from error
