"""Export a network, untrained. Run `python -m models.export --help`."""

from typing import Any

import click
import torch

from dbb_onnx.nn import export
from models.networks import NETWORKS
from models.options import create, network_options


@click.command()
@click.argument("name", type=click.Choice(list(NETWORKS)))
@click.argument("output", type=click.Path(dir_okay=False, writable=True))
@click.option("--size", type=click.IntRange(1), help="The side of the input image. Default: the paper's.")
@click.option("--classes", type=click.IntRange(1))
@click.option("--dynamic", is_flag=True, help="Leave batch, height and width symbolic.")
@network_options
def main(
    name: str, output: str, size: int | None, classes: int | None, dynamic: bool, torchscript: bool, **options: Any
) -> None:
    """Write the training form of a network with seeded random weights."""
    torch.manual_seed(0)
    side = size or NETWORKS[name].size
    export(
        create(name, classes, options), torch.zeros(1, 3, side, side), output, dynamic=dynamic, dynamo=not torchscript
    )


if __name__ == "__main__":
    main()
