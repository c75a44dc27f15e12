"""The papers' networks, and the commands in models/."""

import gzip
import json
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from helpers import ROOT, assert_close, ops, run
from PIL import Image
from test_nn import narrow, quick_exports  # noqa: F401

from dbb_onnx import optimize
from dbb_onnx.nn import export
from models import data, networks, train
from models import export as export_command

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"alexnet": 224, "pspnet": 48}
SHALLOW = {
    "densenet": {"depth": 10},
    "densenet-b": {"depth": 16},
    "densenet-bc": {"depth": 16, "memory_efficient": True},
}


@pytest.mark.parametrize("name", [name for name in networks.NETWORKS if name not in ("resnet34", "densenet121")])
def test_a_network_with_blocks_merges_into_the_plain_one(name, tmp_path, monkeypatch):
    if name not in SHALLOW:
        network = networks.NETWORKS[name]
        monkeypatch.setitem(networks.NETWORKS, name, network._replace(create=partial(narrow, network.create)))
    torch.manual_seed(0)
    x = torch.randn(2, 3, *[SIZES.get(name, 32)] * 2)
    plain, net = (networks.create(name, blocks, 7, **SHALLOW.get(name, {})) for blocks in ("none", "dbb"))
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.99  # with less the signal dies out in MobileNet, and with 1 ResNet-50 is chaotic
            module.weight.data.uniform_(0.3, 0.7)
            module.bias.data.normal_(0, 0.2)
    net(torch.randn(16, *x.shape[1:]))
    export(net, x, tmp_path / "net.onnx", dynamo=False)
    merged, report = optimize(tmp_path / "net.onnx", strict=True)

    convs = [module.weight.shape for module in plain.modules() if isinstance(module, torch.nn.Conv2d)]
    shapes = {tensor.name: tuple(tensor.dims) for tensor in merged.graph.initializer}
    assert sorted(shapes[node.input[1]] for node in merged.graph.node if node.op_type == "Conv") == sorted(convs)
    assert report.before.convs > report.after.convs
    with torch.no_grad():
        expected = net.eval()(x)
    assert_close(
        [y.numpy() for y in (expected if isinstance(expected, tuple) else [expected])], run(merged, {"x": x.numpy()})
    )


def test_the_memory_efficient_mode_gives_the_same_gradients():
    gradients = []
    for flag in (False, True):
        torch.manual_seed(0)
        net = networks.create("densenet-bc", depth=16, memory_efficient=flag)
        net(torch.randn(2, 3, 8, 8)).square().sum().backward()
        gradients.append(net[0].weight.grad)
    torch.testing.assert_close(*gradients)


def test_the_export_command(tmp_path):
    path = str(tmp_path / "net.onnx")
    assert CliRunner().invoke(export_command.main, ["small", path, "--blocks", "acnet", "--dynamic"]).exit_code == 0
    assert ops(onnx.load(path))["Conv"] == 12
    assert CliRunner().invoke(export_command.main, ["small", path, "--growth", "3"]).exit_code == 2


@pytest.fixture
def fashion(tmp_path):
    """Dark and bright noise, in Fashion-MNIST's files."""
    random = np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels = random.integers(0, 2, 256, np.uint8)
        images = random.integers(0, 100, (256, 28, 28), np.uint8) + 150 * labels[:, None, None]
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    return ["--root", str(tmp_path), "--epochs", "3", "--batch", "16", "--rate", "0.02", "--torchscript"]


def assert_learned(folder):
    result = json.loads((folder / "result.json").read_text())
    assert result["pytorch"] == result["onnxruntime"] > 0.9
    assert ops(onnx.load(folder / "merged.onnx"))["Conv"] == 4


def test_a_resumed_run_ends_as_an_unbroken_one(fashion, tmp_path, monkeypatch):
    def start(folder, *more):
        return CliRunner().invoke(train.main, ["small", str(tmp_path / folder), *fashion, *more])

    assert start("whole").exit_code == 0
    assert_learned(tmp_path / "whole")

    def stop_after_one(sampler, epoch):
        if epoch:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train.DistributedSampler, "set_epoch", stop_after_one)
        assert start("broken").exit_code == 1
    assert "--resume" in start("broken").stderr
    assert "other settings" in start("broken", "--resume", "--seed", "1").stderr
    assert start("broken", "--resume").exit_code == 0
    assert (tmp_path / "broken" / "merged.onnx").read_bytes() == (tmp_path / "whole" / "merged.onnx").read_bytes()


def test_two_processes_under_torchrun(fashion, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    subprocess.run(
        [*launcher, "-m", "models.train", "small", tmp_path / "run", *fashion], cwd=ROOT, check=True, timeout=300
    )
    assert_learned(tmp_path / "run")


def test_a_folder_of_images(tmp_path):
    for split, label in [(split, label) for split in ("train", "val") for label in ("cat", "dog")]:
        (tmp_path / split / label).mkdir(parents=True)
        Image.new("L", (50, 40), 90).save(tmp_path / split / label / "0.png")
    sets = data.load("folder", tmp_path, 32, jitter=True)
    assert (sets.classes, sets.train[1][0].shape, sets.test[1][0].shape, sets.test[1][1]) == (
        2,
        (3, 32, 32),
        (3, 32, 32),
        1,
    )


def test_cifar_is_cropped_for_training_only(monkeypatch):
    class Cifar:
        def __init__(self, *arguments, **options):
            self.data, self.targets, self.classes = np.full((8, 32, 32, 3), 255, np.uint8), list(range(8)), range(100)

    monkeypatch.setattr(data.datasets, "CIFAR100", Cifar)
    sets = data.load("cifar100", None, None, jitter=False)
    (augmented, _), (plain, labels) = (next(iter(torch.utils.data.DataLoader(each, 8))) for each in sets[:2])
    assert (sets.classes, augmented.shape, labels.tolist()) == (100, (8, 3, 32, 32), list(range(8)))
    assert augmented.min() < 0 < plain.min()
