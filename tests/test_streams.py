"""Standard output and error on a full disk or a closed pipe."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import BLOCK, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture(params=["No space left on device", "Broken pipe"])
def broken(request):
    """A descriptor that cannot be written to, and why."""
    if request.param == "Broken pipe":
        reader, descriptor = os.pipe()
        os.close(reader)
    else:
        descriptor = os.open("/dev/full", os.O_WRONLY)
    yield descriptor, request.param
    os.close(descriptor)


@pytest.fixture(autouse=True)
def _beside_a_model(in_tmp_path):
    onnx.save(parse(BLOCK), "in.onnx")


def run(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    return subprocess.run([sys.executable, "-m", "dbb_onnx", *line.split()], stdout=stdout, stderr=stderr, text=True)


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ("--help", []),
        ("--version", []),
        ("verify --help", []),
        ("optimize in.onnx out.onnx --no-verify --json r.json", ["out.onnx", "r.json"]),
        ("bench in.onnx --seconds 0 --json r.json", ["r.json"]),
    ],
)
def test_lost_output_gets_one_sentence_and_the_files_are_written(line, written, broken):
    descriptor, cause = broken
    result = run(line, stdout=descriptor)
    assert result.stderr == f"Error: Cannot write to standard output: {cause}; send it elsewhere.\n"
    assert (result.returncode, {path.name for path in Path().iterdir()}) == (2, {"in.onnx", *written})


@pytest.mark.parametrize(
    ("line", "status"),
    [("--help", 2), ("--nothing", 2), ("inspect in.onnx --check", 1), ("inspect in.onnx --quiet", 0)],
)
def test_the_status_still_tells_when_nothing_can_be_said(line, status, broken):
    assert run(line, stdout=broken[0], stderr=broken[0]).returncode == status
