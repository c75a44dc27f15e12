"""No command replaces a file that the run or another model needs."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import command, parse
from onnx import numpy_helper
from test_files import WIDE, assert_usable, save_external

from dbb_onnx import InputError, optimize
from dbb_onnx.files import references, wire

pytestmark = [pytest.mark.skipif(sys.platform == "win32", reason="needs links"), pytest.mark.usefixtures("in_tmp_path")]
REPORTS = [
    "optimize in.onnx out.onnx --no-verify --json",
    "optimize in.onnx out.onnx --no-verify --html",
    "inspect in.onnx --json",
    "inspect in.onnx --html",
    "bench in.onnx --seconds 0 --json",
]


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line):
    before = everything()
    result = command(*line.split())
    assert (result.exit_code, len(result.stderr.splitlines()), everything()) == (2, 1, before)
    assert "Cannot write" in result.stderr


def save_with_text_as_weights(name, location, text=b"words, "):
    model = parse("g (uint8[2000] x) => (uint8[2000] y) { y = Max(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.frombuffer(text.ljust(2000), np.uint8), "w"))
    Path(location).parent.mkdir(exist_ok=True)
    onnx.save(model, name, save_as_external_data=True, location=location)


@pytest.mark.parametrize("line", REPORTS)
@pytest.mark.parametrize("target", ["sub/w.json", "link.json", "hard.json", "linked/w.json"])
def test_a_report_spares_the_inputs_weights_even_if_they_look_like_a_report(target, line):
    save_with_text_as_weights("in.onnx", "sub/w.json", b'{"format": 1}')
    Path("link.json").symlink_to("sub/w.json")
    Path("hard.json").hardlink_to("sub/w.json")
    Path("linked").symlink_to("sub")
    assert_refused(f"{line} {target}")


@pytest.mark.parametrize("line", REPORTS)
@pytest.mark.parametrize("target", ["sub/w.json", "model.json", "late.json"])
def test_a_report_spares_other_models_and_their_weights(target, line):
    save_external(Path("in.onnx"))
    save_with_text_as_weights("other", "sub/w.json")
    shutil.copy("in.onnx", "model.json")
    Path("late.json").write_bytes(b"text " * 300_000 + bytes(4))
    assert_refused(f"{line} {target}")


@pytest.mark.parametrize("target", ["b/out.onnx.data", "b/out.onnx.1.data", "linked/out.onnx.12.data", "dangling"])
def test_a_report_takes_no_name_that_the_new_weights_could_get(target):
    save_external(Path("in.onnx"))
    Path("b").mkdir()
    Path("linked").symlink_to("b")
    Path("dangling").symlink_to("b/out.onnx.data")
    assert_refused(f"optimize in.onnx b/out.onnx --json {target}")


@pytest.mark.parametrize(
    "rest",
    [
        "x.npz --inputs x.npz",
        "out.onnx --inputs x.npz --json x.npz",
        "out.onnx --custom-ops ops.so --html ops.so",
        "out.onnx --json r --html ./r",
        "other.bin",
    ],
)
def test_nothing_replaces_another_file_of_the_run_or_a_neighbours_weights(rest):
    save_external(Path("in.onnx"))
    save_external(Path("other"), "other.bin")
    np.savez("x.npz", x=np.ones((1, 16, 8, 8)))
    Path("ops.so").write_text("INPUT(libops.so.1)")
    assert_refused(f"optimize in.onnx {rest}")


def test_the_api_spares_its_inputs_file():
    np.save("x.npy", np.ones((1, 16, 8, 8)))
    with pytest.raises(InputError, match="this run reads it"):
        optimize(parse(WIDE), "x.npy", inputs=Path("x.npy"))


@pytest.mark.parametrize("line", [each for each in REPORTS if each.endswith("--json")])
def test_a_report_replaces_plain_text(line):
    save_external(Path("in.onnx"))
    Path("r.json").write_text("stale")
    assert command(*line.split(), "r.json").exit_code == 0
    assert json.loads(Path("r.json").read_text())["format"] == 1


@pytest.mark.parametrize("copy", [shutil.copy, os.link])
@pytest.mark.parametrize("backup", ["original.bak", ".hidden", "old.data", "notes.txt"])
def test_a_backup_of_any_name_keeps_its_weights(backup, copy):
    path = save_external(Path("m.onnx"), "m.onnx.data")
    copy(path, backup)
    weights = Path("m.onnx.data").read_bytes()
    for source in (path, path, parse(WIDE)):
        optimize(source, path, verify=False)
        assert Path("m.onnx.data").read_bytes() == weights
        assert_usable(path)
    assert set(everything()) == {path, Path(backup), Path("m.onnx.data")}


def test_what_is_no_backup_keeps_no_data_file():
    path = save_external(Path("m.onnx"), "m.onnx.data")
    Path("latest").symlink_to(path)
    Path("loop.onnx").symlink_to("loop.onnx")
    Path("notes.txt").write_text("location m.onnx.data")
    os.mkfifo("pipe.onnx")
    optimize(path, path, verify=False)
    assert list(Path().glob("*.data")) == [Path("m.onnx.data")]
    assert_usable(path)


def test_a_neighbour_that_cannot_be_read_may_be_a_backup(monkeypatch):
    path, honest = save_external(Path("m.onnx"), "m.onnx.data"), references.named_by
    Path("secret").touch()

    def named_by(model):
        if model.name == "secret":
            raise PermissionError
        return honest(model)

    monkeypatch.setattr(references, "named_by", named_by)
    optimize(path, path, verify=False)
    assert len(list(Path().glob("*.data"))) == 2


def test_data_files_are_found_wherever_a_model_names_them():
    model = parse(WIDE.replace("16", "64"))
    body = model.functions.add().node.add().attribute.add().g
    tensors = [body.sparse_initializer.add().values, model.training_info.add().algorithm.initializer.add()]
    for tensor, location in zip(tensors, "ab", strict=True):
        tensor.external_data.add(key="location", value=location)
    model.metadata_props.add(key="location", value="c")
    onnx.save(model, "m.onnx")
    assert references.named_by(Path("m.onnx")) == {Path("a"), Path("b")}


def test_a_large_file_that_is_no_model_is_hardly_read(monkeypatch):
    Path("weights").write_bytes(b"\x08" * 100_000)
    seen, honest = [], wire.fields
    monkeypatch.setattr(wire, "fields", lambda *span: (seen.append(each) or each for each in honest(*span)))
    assert (references.named_by(Path("weights")), len(seen) < 100) == (set(), True)


def test_the_folder_is_not_searched_for_a_new_output_or_an_earlier_report(monkeypatch):
    save_external(Path("a/in.onnx"))
    onnx.save(parse(WIDE), "whole.onnx")
    Path("neighbour").touch()
    honest = Path.open

    def open_any_other(path, *arguments, **options):
        assert path.name != "neighbour"
        return honest(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_any_other)
    for models in ("a/in.onnx out.onnx", "whole.onnx whole.onnx"):
        assert command(*f"optimize {models} --no-verify --json r.json --html r.html".split()).exit_code == 0
