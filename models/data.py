"""Data sets with the Diverse Branch Block paper's augmentation. Every image has three channels."""

import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import datasets, transforms

DATA_SETS = ("fashion-mnist", "cifar10", "cifar100", "folder")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CIFAR = (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)  # mean and deviation
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FASHION = (0.286,) * 3, (0.353,) * 3


class Data(NamedTuple):
    train: Any
    test: Any
    classes: int


def load(name: str, root: Path | None, size: int | None, jitter: bool) -> Data:
    """`size` is for a folder of images. `jitter` adds the colour changes that the paper's ResNets had."""
    if name == "folder":
        if root is None:
            raise FileNotFoundError("a folder data set needs --root, with train/ and val/ in it")
        return _folder(root, size or 224, jitter)
    if name == "fashion-mnist":
        train, test = (_fashion_mnist(root or DEBIAN_FASHION_MNIST, split) for split in ("train", "t10k"))
        return Data(SmallImages(*train, FASHION, margin=2), SmallImages(*test, FASHION), 10)
    cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    first, second = (cifar(root or "data", is_train, download=True) for is_train in (True, False))
    augmented = SmallImages(first.data, first.targets, CIFAR, margin=4)
    return Data(augmented, SmallImages(second.data, second.targets, CIFAR), len(first.classes))


def _pipeline(*steps: Any, after: tuple[Any, ...] = ()) -> transforms.Compose:
    return transforms.Compose([*steps, transforms.ToTensor(), *after, transforms.Normalize(*IMAGENET)])


def _folder(root: Path, size: int, jitter: bool) -> Data:
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    steps += [transforms.ColorJitter(0.4, 0.4, 0.4)] if jitter else []
    train = datasets.ImageFolder(root / "train", _pipeline(*steps, after=(_lighting,) if jitter else ()))
    test = datasets.ImageFolder(root / "val", _pipeline(transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)))
    if train.classes != test.classes:
        raise FileNotFoundError(f"train/ and val/ in {root} do not have the same class folders")
    return Data(train, test, len(train.classes))


def _lighting(image: Tensor) -> Tensor:
    """A random shift along the principal components of ImageNet's colours."""
    values = torch.tensor([0.2175, 0.0188, 0.0045])
    vectors = torch.tensor([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
    return image + (vectors @ (values * torch.randn(3) * 0.1)).view(3, 1, 1)


def _fashion_mnist(root: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """From the .gz files as Zalando Research publishes them and Debian's dataset-fashion-mnist installs them."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((root / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


class SmallImages(Dataset[tuple[Tensor, Tensor]]):
    """Square images in memory. With a margin they are padded by it, cropped back and flipped, at random.

    A batch is made at once: one image at a time takes longer than a small network's training step.
    """

    def __init__(self, images: np.ndarray, labels: Any, statistics: Any, margin: int = 0) -> None:
        self.images = torch.from_numpy(np.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)]))
        self.labels, self.side, self.margin = torch.tensor(labels, dtype=torch.int64), images.shape[1], margin
        self.mean, self.deviation = map(torch.tensor, statistics)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        chosen = torch.tensor(indices)
        rows, columns = torch.randint(2 * self.margin + 1, (2, len(indices), 1)) + torch.arange(self.side)
        if self.margin:
            columns = torch.where(torch.rand(len(indices), 1) < 0.5, columns.flip(1), columns)
        pixels = self.images[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
        images = ((pixels / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2)
        return list(zip(images, self.labels[chosen], strict=True))
