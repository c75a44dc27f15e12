"""A path that leads nowhere, or to damaged arrays, is bad input."""

import io
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import command, parse
from test_files import WIDE, save_external

from dbb_onnx import InputError, apply_passes, bench, inspect, optimize, verify
from dbb_onnx.files.arrays import read_arrays

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links")
LINES = [
    "optimize BAD out.onnx",
    "optimize BAD out.onnx --json earlier.json",
    "optimize in.onnx BAD",
    "optimize in.onnx BAD --json earlier.json",
    "optimize in.onnx out.onnx --json BAD",
    "optimize in.onnx out.onnx --html BAD",
    "optimize in.onnx out.onnx --inputs BAD --json earlier.json",
    "optimize in.onnx out.onnx --custom-ops BAD",
    "inspect BAD --html r.html",
    "inspect in.onnx --json BAD",
    "verify BAD in.onnx",
    "verify in.onnx BAD",
    "verify in.onnx in.onnx --inputs BAD",
    "verify in.onnx in.onnx --custom-ops BAD",
    "bench BAD --json earlier.json",
    "bench in.onnx --seconds 0 --json BAD",
]
CALLS = [apply_passes, optimize, inspect, bench, lambda path: verify(path, path)]


@pytest.fixture(autouse=True)
def _beside_a_model(in_tmp_path):
    save_external(Path("in.onnx"))
    Path("earlier.json").write_text("earlier")


@needs_posix
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("bad", ["loop", "loop/x.json", "x" * 300], ids=["loop", "through a loop", "too long"])
def test_a_path_that_leads_nowhere_gets_one_sentence(bad, line):
    Path("loop").symlink_to("loop")
    before = set(Path().iterdir())
    result = command(*line.replace("BAD", bad).split())
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert "symbolic links" in result.stderr or "loop" not in bad
    assert (set(Path().iterdir()), Path("earlier.json").read_text()) == (before, "earlier")


@needs_posix
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["in.onnx", "weights.bin"])
def test_a_model_or_data_file_that_is_a_loop(name, call):
    Path(name).unlink()
    Path(name).symlink_to(name)
    with pytest.raises(InputError, match=f"{name}': Too many levels of symbolic links"):
        call("in.onnx")


@needs_posix
def test_a_loop_where_the_weights_would_go_is_passed_over():
    Path("out.onnx.data").symlink_to("out.onnx.data")
    for _ in range(2):
        optimize("in.onnx", "out.onnx", verify=False)
    assert Path("out.onnx.1.data").is_file()


@needs_posix
def test_a_temporary_folder_that_is_a_loop_is_passed_over(monkeypatch):
    Path("loop").symlink_to("loop")
    monkeypatch.setenv("TMPDIR", "loop")
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr("dbb_onnx.files.loading.IN_MEMORY_BYTES", 0)
    assert verify("in.onnx", "in.onnx", providers="cpu").ok


@pytest.mark.parametrize("option", ["model", "output", "inputs", "custom_ops"])
def test_a_path_with_a_null_character(option):
    with pytest.raises(InputError, match="no path may have"):
        optimize(**{"model": "in.onnx", option: "a\0b"})


@needs_posix
def test_a_current_folder_that_is_gone(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir("gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(InputError, match="current folder is gone"):
        inspect("in.onnx")


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(array, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, npy(array))
    return buffer.getvalue()


def damaged(data):
    for index, byte in enumerate(data):
        yield data[:index]
        for mask in (1, 16, 255):
            yield data[:index] + bytes([byte ^ mask]) + data[index + 1 :]


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_damaged_arrays_are_refused_and_an_archive_never_gives_wrong_values(compression, recwarn):
    array, path, refused = np.arange(12, dtype=np.float32).reshape(3, 4), Path("x"), 0
    whole = npy(array) if compression is None else npz(array, compression)
    for data in damaged(whole):
        path.write_bytes(data)
        try:
            arrays = read_arrays(path)
        except InputError:
            refused += 1
        else:
            assert compression is None or all(np.array_equal(arrays.get(name), array) for name in "xy")
    assert (refused > len(whole), recwarn.list) == (True, [])


def test_an_archive_whose_header_lost_a_digit_is_refused():
    Path("x.npz").write_bytes(npz(np.ones((30, 16, 8, 8), np.float32)).replace(b"(30,", b"( 1,"))
    with pytest.raises(InputError, match=r"x\.npz': it is damaged"):
        optimize(parse(WIDE), inputs="x.npz")
