"""Signals, other runs and other programs, in the middle of a run."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
from helpers import SAMPLE, command, parse
from processes import Command
from test_files import EARLIER, WIDE, assert_usable, assert_whole, contents, save_external

from dbb_onnx import InputError, apply_passes, bench, inspect, optimize, runtime, verify
from dbb_onnx.files.storage import Storage

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, and replaces open files")
PAIR = {"out.onnx", "out.onnx.data"}


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


def names(folder):
    return {path.name for path in folder.iterdir()}


def earlier_output(folder):
    return save_external(folder / "out.onnx", "out.onnx.data", EARLIER)


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_a_signal_at_any_step_of_writing_leaves_nothing_behind(stop, tmp_path, temp):
    source, number = save_external(tmp_path / "in.onnx"), signal.Signals[stop]
    for step in itertools.count():
        output = earlier_output(tmp_path / str(step))
        process = Command("optimize", source, output, "--no-verify", temp=temp, step=step)
        if not process.pauses():
            break
        assert process.finish(number) == 128 + number
        assert_whole(output)
        assert names(output.parent) == PAIR
    assert (process.finish(), step > 10) == (0, True)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_rerun_clears_what_a_kill_at_any_step_left(in_place, tmp_path, temp):
    for step in itertools.count():
        output = earlier_output(tmp_path / str(step))
        source = output if in_place else save_external(tmp_path / f"source{step}" / "in.onnx")
        process = Command("optimize", source, output, "--no-verify", temp=temp, step=step)
        if not process.pauses():
            break
        assert process.finish(signal.SIGKILL) == -signal.SIGKILL
        visible = shutil.copytree(output.parent, tmp_path / f"copy{step}", ignore=shutil.ignore_patterns(".*", "*.tmp"))
        assert_whole(visible / output.name)
        optimize(source, output, verify=False)
        assert_whole(output)
        assert names(output.parent) == PAIR
    assert (process.finish(), step > 10) == (0, True)


def test_a_rerun_spares_a_killed_output_that_was_renamed(tmp_path, temp):
    source, output = save_external(tmp_path / "in.onnx"), earlier_output(tmp_path / "out")
    process = Command("optimize", source, output, "--no-verify", temp=temp, step=2, events=["os.rename"])
    assert process.pauses()
    process.finish(signal.SIGKILL)
    kept = output.rename(output.with_name("kept.onnx"))
    optimize(source, output, verify=False)
    assert_usable(kept)
    assert names(output.parent) == {*PAIR, "kept.onnx", "out.onnx.1.data"}


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL", None])
def test_the_temporary_folder_is_cleared_of_dead_runs_only(stop, tmp_path, temp):
    source = save_external(tmp_path / "in.onnx")
    arguments = ["verify", source, source, "--provider", "cpu"]
    process = Command(*arguments, temp=temp, step=0, events=["os.remove" if stop != "SIGINT" else "os.mkdir"])
    assert process.pauses()
    if stop is None:
        live = set(temp.rglob("*"))
        assert Command(*arguments, temp=temp).finish() == 0
        assert set(temp.rglob("*")) == live != set()
        assert process.finish() == 0
    elif stop == "SIGKILL":
        process.finish(signal.SIGKILL)
        assert names(temp)
        assert Command(*arguments, temp=temp).finish() == 0
    else:
        assert process.finish(signal.Signals[stop]) == 128 + signal.Signals[stop]
    assert not names(temp)


@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize("in_place", [False, True])
def test_two_writers_of_one_output_take_turns(in_place, step, tmp_path, temp):
    output = earlier_output(tmp_path / "out")
    sources = [save_external(tmp_path / name / "in.onnx", text=text) for name, text in (("a", EARLIER), ("b", WIDE))]
    first, second = [["optimize", output if in_place else source, output, "--no-verify"] for source in sources]
    swapping = Command(*first, temp=temp, step=step, events=["os.rename"])
    assert swapping.pauses()
    waiting = Command(*second, temp=temp, step=1, events=["fcntl.flock"])
    assert waiting.pauses()
    assert (swapping.finish(), waiting.finish()) == (0, 2 if in_place else 0)
    assert_usable(output, EARLIER if in_place else WIDE)
    assert names(output.parent) == PAIR


def test_a_writer_that_is_stopped_while_it_waits_spares_the_others_files(tmp_path, temp):
    source, output = save_external(tmp_path / "in.onnx"), earlier_output(tmp_path / "out")
    swapping = Command("optimize", source, output, "--no-verify", temp=temp, step=0, events=["os.rename"])
    assert swapping.pauses()
    waiting = Command("optimize", source, output, "--no-verify", temp=temp, step=1, events=["fcntl.flock"])
    assert waiting.pauses()
    assert (waiting.finish(signal.SIGINT), swapping.finish()) == (130, 0)
    assert_usable(output)
    assert names(output.parent) == PAIR


def replace(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    path.with_name("new").replace(path)


def overwrite_and_backdate(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock may be coarse
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replaced": replace,
    "overwritten": overwrite_and_backdate,
    "cut short": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
}
CALLS = {
    "optimize": lambda path: optimize(path, path.with_name("out.onnx"), providers="cpu"),
    "in place": lambda path: optimize(path, path, verify=False, load_weights=False),
    "no output": lambda path: optimize(path, verify=False),
    "apply_passes": apply_passes,
    "inspect": inspect,
    "verify": lambda path: verify(path, path, providers="cpu"),
    "bench": lambda path: bench(path, seconds=0),
}


def input_with_weights_in(name, folder):
    if name == "weights.bin":
        return save_external(folder / "in.onnx")
    onnx.save(parse(WIDE.replace("16", "64")), folder / "in.onnx")
    return folder / "in.onnx"


def change_before(owner, method, change, monkeypatch):
    original, pending = getattr(owner, method), [change]

    def call(*arguments):
        while pending:
            pending.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, method, call)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("victim", ["in.onnx", "weights.bin"])
def test_an_input_that_changes_stops_the_run(victim, change, call, tmp_path, monkeypatch):
    path, left = input_with_weights_in(victim, tmp_path), {}

    def interfere():
        CHANGES[change](tmp_path / victim)
        left.update(contents(tmp_path))

    if call == "bench" and victim == "in.onnx":  # it reads the whole file at once
        change_before(Storage, "open_tensors", interfere, monkeypatch)
    else:
        reader = "head" if call in ("verify", "bench") else "read"
        change_before(Storage, reader, interfere, monkeypatch)
    with pytest.raises(InputError, match=f"{victim}' changed during the run"):
        CALLS[call](path)
    assert contents(tmp_path) == left


@pytest.mark.parametrize("method", ["open_tensors", "chunks"])
def test_a_model_that_is_replaced_after_it_was_parsed_is_not_overwritten(method, tmp_path, monkeypatch):
    path = save_external(tmp_path / "in.onnx")
    change_before(Storage, method, lambda: replace(path), monkeypatch)
    with pytest.raises(InputError, match=r"in\.onnx' changed during the run"):
        optimize(path, path, verify=False)
    assert (names(tmp_path), any(path.read_bytes())) == ({"in.onnx", "weights.bin"}, False)


@pytest.mark.parametrize("in_memory_bytes", [0, 1 << 24])
@pytest.mark.parametrize("victim", ["in.onnx", "weights.bin"])
def test_an_input_that_is_cut_short_while_onnxruntime_runs(victim, in_memory_bytes, tmp_path, monkeypatch):
    path = input_with_weights_in(victim, tmp_path)
    monkeypatch.setattr("dbb_onnx.files.loading.IN_MEMORY_BYTES", in_memory_bytes)
    change_before(runtime.Session, "run", lambda: os.truncate(tmp_path / victim, 0), monkeypatch)
    result = command("verify", path, path, "--provider", "cpu")
    assert (result.exit_code, "changed during the run" in result.stderr) == (2, True)


INTERRUPT_AN_IMPORT = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)
sys.addaudithook(lambda event, details: event == "import" and details[0] == module and os.kill(os.getpid(), signal.SIGINT))
runpy.run_module("dbb_onnx", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["dbb_onnx.files.signals", "typing", "click", "numpy", "onnxruntime"])
def test_an_early_ctrl_c(module, tmp_path):
    arguments = [sys.executable, "-c", INTERRUPT_AN_IMPORT, module, "optimize", SAMPLE, tmp_path / "out.onnx"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stderr, names(tmp_path)) == (130, "Interrupted.\n", set())
