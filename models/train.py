"""Train a classifier with the Diverse Branch Block paper's recipe. Run `python -m models.train --help`."""

import json
import os
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.progress import track
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import dbb_onnx
from dbb_onnx import runtime
from dbb_onnx.nn import export
from models import data
from models.networks import NETWORKS
from models.options import create, network_options

RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))  # set by torchrun


@click.command(context_settings={"show_default": True})
@click.argument("name", type=click.Choice([name for name, network in NETWORKS.items() if network.is_classifier]))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--data", "data_set", type=click.Choice(data.DATA_SETS), default="fashion-mnist")
@click.option("--root", type=click.Path(file_okay=False, path_type=Path), help="Where the data is.")
@click.option("--size", type=click.IntRange(8), help="The side of the crops from a folder of images. Default: 224.")
@click.option("--epochs", type=click.IntRange(1), default=5)
@click.option("--batch", type=click.IntRange(2), default=128, help="Over all processes.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), default=0.1, help="The learning rate at the start.")
@click.option("--seed", type=int, default=0)
@click.option("--workers", type=click.IntRange(0), default=0, help="Processes that load data.")
@click.option("--gpu", is_flag=True, help="Train on CUDA, one GPU for each process.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint in FOLDER.")
@network_options
def main(
    name: str,
    folder: Path,
    data_set: str,
    root: Path | None,
    size: int | None,
    epochs: int,
    batch: int,
    rate: float,
    seed: int,
    workers: int,
    gpu: bool,
    resume: bool,
    torchscript: bool,
    **options: Any,
) -> None:
    """Train, export, optimize, and report test accuracy in PyTorch and on onnxruntime. Everything goes to FOLDER."""
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists() != resume:
        raise click.UsageError(
            f"{checkpoint} does not exist." if resume else f"{checkpoint} exists; add --resume or use another folder."
        )
    if gpu and not torch.cuda.is_available():
        raise click.UsageError("PyTorch finds no GPU.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if gpu else torch.device("cpu")
    if WORLD > 1:
        distributed.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
        if RANK:
            distributed.barrier()  # the first process may be downloading the data
    try:
        sets = data.load(data_set, root, size, jitter=name.startswith("resnet"))
    except (OSError, RuntimeError) as error:
        raise click.UsageError(f"Cannot load {data_set}: {error}.") from error
    if WORLD > 1 and not RANK:
        distributed.barrier()

    torch.manual_seed(seed)
    net = create(name, sets.classes, options).to(device, memory_format=torch.channels_last)
    sampler: DistributedSampler[Any] = DistributedSampler(sets.train, WORLD, RANK, seed=seed)
    loader = DataLoader(
        sets.train, min(max(1, batch // WORLD), len(sampler)), sampler=sampler, num_workers=workers, drop_last=True
    )
    recipe = {"name": name, "data": data_set, "epochs": epochs, "batch": batch, "rate": rate, "seed": seed, **options}
    folder.mkdir(parents=True, exist_ok=True)
    fit(net, loader, device, recipe, checkpoint)
    if WORLD > 1:
        distributed.destroy_process_group()
    if RANK == 0:
        deploy(net, DataLoader(sets.test, 100, num_workers=workers), device, folder, dynamo=not torchscript)


def fit(net: nn.Module, loader: Any, device: torch.device, recipe: dict[str, Any], checkpoint: Path) -> None:
    """SGD with momentum and a cosine schedule. A resumed run gives the same weights as an unbroken one."""
    epochs, done = recipe["epochs"], 0
    optimizer = torch.optim.SGD(net.parameters(), recipe["rate"], momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    parts: dict[str, Any] = {"net": net, "optimizer": optimizer, "schedule": schedule}
    if checkpoint.exists():
        state = torch.load(checkpoint, device, weights_only=True)
        if state["recipe"] != recipe:
            raise click.UsageError(f"{checkpoint} was trained with other settings: {state['recipe']}.")
        for key, part in parts.items():
            part.load_state_dict(state[key])
        done = state["epochs"]
    model = nn.parallel.DistributedDataParallel(net) if WORLD > 1 else net
    console = Console(stderr=True, quiet=RANK > 0)

    for epoch in range(done, epochs):
        torch.manual_seed(hash((recipe["seed"], epoch, RANK)))
        loader.sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in track(
            loader, f"Epoch {epoch + 1}/{epochs}", console=console, transient=True, disable=not console.is_terminal
        ):
            loss = nn.functional.cross_entropy(
                model(images.to(device, memory_format=torch.channels_last)), labels.to(device)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        console.print(f"Epoch {epoch + 1}/{epochs}: loss {total.item() / len(loader):.4f}")
        if RANK == 0:
            staged = checkpoint.with_suffix(".tmp")
            torch.save(
                {"recipe": recipe, "epochs": epoch + 1} | {key: part.state_dict() for key, part in parts.items()},
                staged,
            )
            staged.replace(checkpoint)


def deploy(net: nn.Module, loader: Any, device: torch.device, folder: Path, dynamo: bool) -> None:
    example = next(iter(loader))[0][:2]
    net = net.eval().to("cpu", memory_format=torch.contiguous_format)
    if dynamo:
        export(net, example, folder / "trained.onnx", dynamic_shapes=({0: "batch"},))
    else:
        export(net, example, folder / "trained.onnx", dynamo=False, dynamic_axes={"x": {0: "batch"}})
    merged, report = dbb_onnx.optimize(
        folder / "trained.onnx", folder / "merged.onnx", inputs={"x": example.numpy()}, strict=True
    )
    session = runtime.Session(merged, data_folder=folder)

    net.to(device)
    rows = []
    with torch.inference_mode():
        for images, labels in loader:
            (scores,) = session.run({"x": images.numpy()}).values()
            rows.append(
                torch.stack([labels, net(images.to(device)).argmax(1).cpu(), torch.from_numpy(scores).argmax(1)])
            )
    truth, trained, deployed = torch.cat(rows, 1)
    result = {
        "images": len(truth),
        "pytorch": int((trained == truth).sum()) / len(truth),
        "onnxruntime": int((deployed == truth).sum()) / len(truth),
        "disagreements": int((trained != deployed).sum()),
    }
    (folder / "result.json").write_text(json.dumps(result) + "\n")
    click.echo(f"Convs: {report.before.convs} as trained, {report.after.convs} in {folder / 'merged.onnx'}")
    accuracy = "{pytorch:.2%} in PyTorch, {onnxruntime:.2%} on onnxruntime; {disagreements} differ".format(**result)
    click.echo(f"Accuracy on {len(truth):,} test images: {accuracy}")


if __name__ == "__main__":
    main()
