"""Nothing is lost: not from a model, and not from the disk."""

import errno
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import BLOCK, assert_close, command, feed, ops, parse, run, unannotated
from onnx import TensorProto, helper, numpy_helper

from dbb_onnx import InputError, apply_passes, inspect, limits, optimize, runtime, verify
from dbb_onnx.checks.stages import stages
from dbb_onnx.files import loading
from dbb_onnx.files.reading import open_model
from dbb_onnx.files.storage import Storage

WIDE = """g (float[1,16,8,8] x, float[16,16,3,3] w_a, float[16,16,1,1] w_b, float[16,16,3,3] w_c) => (float[1,16,6,6] y) {
  a = Conv<pads=[1,1,1,1]>(x, w_a)
  b = Conv(x, w_b)
  t = Add(a, b)
  r = Relu(t)
  y = Conv(r, w_c)
}"""


def save_external(path, location="weights.bin", text=WIDE):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(parse(text), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def assert_usable(path, text=WIDE):
    values = feed(parse(text), 8)
    assert_close(run(parse(text), values), run(onnx.load(path), values))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_what_is_not_rewritten_comes_back_unchanged():
    model = parse(
        """g (float[N,4,H,W] x, float[6,4,3,3] w_a, float[6,4,1,1] w_b, float[1] gain = {2.0}, optional(float[2]) maybe)
        => (float[N,6,H,W] z) <float step = {0.1}, uint8 zero = {3}, float[N,6,H,W] y> {
          a = Conv<pads=[1,1,1,1]>(x, w_a)
          b = Conv(x, w_b)
          y = Add(a, b)
          scaled = Mul(y, gain)
          q = QuantizeLinear(scaled, step, zero)
          d = DequantizeLinear(q, step, zero)
          z = local.Custom<text="x">(d, nibbles, bytes, sparse, maybe)
        }""",
        opset=21,
        ir=10,
    )
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([1, -2, 3], ml_dtypes.int4), "nibbles"))
    graph.initializer.append(numpy_helper.from_array(np.array([0.5, 2], ml_dtypes.float8_e4m3fn), "bytes"))
    values, indices = numpy_helper.from_array(np.ones(1, np.float32), "sparse"), numpy_helper.from_array(np.array([2]))
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [5]))
    graph.node[-1].attribute.add(name="empty", type="INTS")
    graph.quantization_annotation.add(tensor_name="q").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="step"
    )
    model.model_version, model.domain, model.producer_name = 7, "org.example", "someone"
    for part in (model, graph, graph.node[-1], graph.input[0], graph.output[0], graph.initializer[0]):
        part.doc_string = "kept"
        part.metadata_props.add(key="kept", value="too")

    result = optimize(model, skip=["annotate-shapes"]).model
    assert result.graph.node[0].output == ["y"]
    del graph.node[:3], result.graph.node[0]
    for each in (graph, result.graph):
        for tensor in [t for t in each.initializer if t.name.startswith("w_") or "merged" in t.name]:
            each.initializer.remove(tensor)
    assert result == model


def test_a_merged_conv_is_named_after_its_block():
    model = parse(BLOCK)
    for node, name in zip(
        model.graph.node, ["/stage/block/big/Conv", "/stage/block/small/Conv", "/stage/Add"], strict=True
    ):
        node.name = name
    assert apply_passes(model).graph.node[0].name == "/stage/block/MergedConv"


def test_external_data_is_read_and_written_beside_the_models(tmp_path, monkeypatch):
    save_external(tmp_path / "a" / "in.onnx")
    (tmp_path / "b").mkdir()
    monkeypatch.chdir(tmp_path)
    optimize("a/in.onnx", "b/out.onnx", strict=True)
    first = contents(tmp_path / "b")
    assert first.keys() == {"out.onnx", "out.onnx.data"}
    optimize("a/in.onnx", "b/out.onnx")
    assert contents(tmp_path / "b") == first
    (tmp_path / "a" / "weights.bin").unlink()
    assert_usable(tmp_path / "b" / "out.onnx")


def test_with_no_output_the_result_holds_its_weights(tmp_path):
    assert optimize(save_external(tmp_path / "in.onnx")).model.graph.initializer[0].raw_data


def test_weights_that_were_never_loaded_are_named_as_the_problem(tmp_path):
    model = onnx.load(save_external(tmp_path / "in.onnx"), load_external_data=False)
    assert unannotated(apply_passes(model)) == model
    with pytest.raises(InputError, match="not loaded"):
        optimize(model)


@pytest.mark.parametrize("location", ["m.onnx.data", "weights.bin"])
def test_in_place(location, tmp_path):
    path = save_external(tmp_path / "m.onnx", location)
    for _ in range(2):
        optimize(path, path)
        assert_usable(path)
    assert ops(onnx.load(path))["Conv"] == 2


def test_another_models_data_file_is_not_overwritten(tmp_path):
    save_external(tmp_path / "out.onnx", "out.onnx.data").rename(tmp_path / "in.onnx")
    for _ in range(2):
        optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert len(contents(tmp_path)) == 4
    assert_usable(tmp_path / "in.onnx")
    assert_usable(tmp_path / "out.onnx")


@pytest.mark.parametrize("location", ["m.onnx.data", "m.onnx.1.data", "m.onnx_data"])
def test_a_replaced_model_takes_its_own_data_file_with_it(location, tmp_path):
    path = save_external(tmp_path / "m.onnx", location)
    optimize(path, path, verify=False)
    assert contents(tmp_path).keys() == {"m.onnx", "m.onnx.data"}
    optimize(parse(WIDE), path, verify=False)
    assert contents(tmp_path).keys() == {"m.onnx"}


@pytest.mark.parametrize("backup", ["copy.onnx", "m.onnx.bak", "m.old"])
@pytest.mark.parametrize("location", ["m.onnx.data", "m.onnx_data"])
def test_a_copy_of_the_replaced_model_keeps_its_weights(location, backup, tmp_path):
    path = save_external(tmp_path / "m.onnx", location)
    (tmp_path / backup).write_bytes(path.read_bytes())
    weights = (tmp_path / location).read_bytes()
    for _ in range(2):
        optimize(path, path, verify=False)
    assert (len(contents(tmp_path)), (tmp_path / location).read_bytes()) == (4, weights)
    assert_usable(path)


def test_more_data_files_than_may_be_open_at_once(tmp_path):
    resource = pytest.importorskip("resource")
    weights = ", ".join(f"float[300] w_{index}" for index in range(300))
    steps = " ".join(f"t{index + 1} = Max(t{index}, w_{index})" for index in range(300))
    text = f"g (float[300] t0, {weights}) => (float[300] t300) {{ {steps} }}"
    onnx.save(parse(text), tmp_path / "in.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, before[1]))
    try:
        optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", strict=True, providers="cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert len(contents(tmp_path)) == 303
    assert_usable(tmp_path / "out.onnx", text)


def test_the_hub_cache_layout(tmp_path):
    save_external(tmp_path / "blobs" / "aaa", "model.onnx_data")
    (tmp_path / "blobs" / "model.onnx_data").rename(tmp_path / "blobs" / "bbb")
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aaa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bbb")
    optimize(snapshot / "model.onnx", tmp_path / "out.onnx", strict=True)
    assert_usable(tmp_path / "out.onnx")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_models_folder_is_refused(way, tmp_path):
    path = save_external(tmp_path / "inside" / "in.onnx")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"relative": "../weights.bin", "absolute": str(outside), "link": "link"}[way]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        optimize(path, tmp_path / "out.onnx", verify=False)


EARLIER = (
    WIDE.replace("Relu", "Tanh").replace("w_a, float[16,16,1,1] w_b", "p_a, float[16,16,1,1] w_b").replace("w_a", "p_a")
)


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=["Ctrl-C", "full disk"]
)
def test_an_interruption_at_any_step_leaves_one_whole_model(error, tmp_path, monkeypatch):
    source = save_external(tmp_path / "in.onnx")
    for step in itertools.count():
        output = save_external(tmp_path / str(step) / "out.onnx", "out.onnx.data", EARLIER)
        calls = itertools.count()

        def failing(function, calls=calls, step=step, output=output):
            def call(*arguments, **options):
                assert_whole(output)  # which is what a kill at this moment would leave
                if next(calls) == step:
                    raise error
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing(os.fsync))
            patch.setattr(Path, "replace", failing(Path.replace))
            status = command("optimize", source, output, "--no-verify").exit_code
        assert_whole(output)
        if status == 0:
            break
        assert status == (2 if isinstance(error, OSError) else 130)
        assert len(contents(output.parent)) == 2
    assert step > 4
    assert_usable(source)


def assert_whole(path):
    assert_usable(path, EARLIER if "Tanh" in ops(onnx.load(path)) else WIDE)


def edited(edit):
    def write(path):
        model = parse(WIDE)
        edit(model.graph)
        onnx.save(model, path)

    return write


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def nested(graph):
    for _ in range(limits.NESTING + 1):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
        graph.name = "deeper"


BAD_FILES = {
    "No such file": lambda path: None,
    "Is a directory": Path.mkdir,
    "is empty": Path.touch,
    "truncated": lambda path: path.write_bytes(parse(WIDE).SerializeToString()[:-900]),
    "no opset": lambda path: path.write_bytes(
        onnx.ModelProto(ir_version=8, graph=parse(WIDE).graph).SerializeToString()
    ),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
    "PyTorch checkpoint": checkpoint,
    "is a pickle": lambda path: path.write_bytes(pickle.dumps({})),
    "'weights.bin' is missing": lambda path: (save_external(path).parent / "weights.bin").unlink(),
    "ends before": lambda path: os.truncate(save_external(path).parent / "weights.bin", 100),
    "'w_a' holds 4 bytes": edited(lambda graph: setattr(graph.initializer[0], "raw_data", bytes(4))),
    "its shape [1000000, 1000000]": edited(
        lambda graph: graph.initializer.add(name="huge", data_type=1, dims=[10**6] * 2)
    ),
    "cycle": edited(lambda graph: graph.node[0].input.__setitem__(0, "r")),
    "'ghost', which nothing defines": edited(lambda graph: graph.node[0].input.__setitem__(0, "ghost")),
    "too few": edited(lambda graph: graph.node[0].input.pop()),
    "defined twice": edited(lambda graph: graph.node.append(graph.node[0])),
    "nested": edited(nested),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_sentence(cause, tmp_path):
    BAD_FILES[cause](tmp_path / "in.onnx")
    (tmp_path / "out.onnx").write_text("earlier")
    result = command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr
    assert (tmp_path / "out.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("output", "cause"), [("missing/out.onnx", "No such file"), (".", "folder"), ("weights.bin", "input's weights")]
)
def test_an_output_that_cannot_be_written(output, cause, tmp_path):
    path = save_external(tmp_path / "in.onnx")
    before = contents(tmp_path)
    result = command("optimize", path, tmp_path / output)
    assert (result.exit_code, cause in result.stderr, contents(tmp_path)) == (2, True, before)


HUGE = {
    "constant": "g (float[1] x) => (float[1] y) <int64[2] size = {1000000, 1000000}> "
    "{ ones = ConstantOfShape(size) total = ReduceSum<keepdims=0>(ones) y = Add(x, total) }",
    "range": "g (int64[1] x) => (int64[1] y) <int64 a = {0}, int64 b = {1000000000000}, int64 c = {1}> "
    "{ all = Range(a, b, c) y = Gather(all, x) }",
    "weight": "g (float[1,100000,1,1] x) => (float[1,100000,1,1] y) <int64[4] size = {100000, 100000, 1, 1}> "
    "{ w = ConstantOfShape(size) t = Conv(x, w) y = Add(t, x) }",
    "input": BLOCK.replace("N,4,H,W", "1,4,100000,100000"),
    "padding": BLOCK.replace("b = Conv(", "b = Conv<pads=[100000,100000,100000,100000]>(").replace(
        "[1,1,1,1]", "[100001,100001,100001,100001]"
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
@pytest.mark.parametrize("name", HUGE)
def test_a_small_file_that_declares_a_huge_tensor(name, tmp_path):
    onnx.save(parse(HUGE[name]), tmp_path / "in.onnx")
    script = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2); from dbb_onnx.cli import main; main()"
    arguments = [
        sys.executable,
        "-c",
        script,
        "optimize",
        tmp_path / "in.onnx",
        tmp_path / "out.onnx",
        "--provider",
        "cpu",
    ]
    assert f"more than {limits.VERIFIED_ELEMENTS:,} elements" in subprocess.check_output(
        arguments, text=True, timeout=60
    )
    assert (tmp_path / "out.onnx").stat().st_size < 10_000


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("dbb_onnx.files.writing.PROTOBUF_LIMIT", 10_000)
    report = optimize(parse(WIDE), tmp_path / "out.onnx", strict=True).report
    assert report.before.file_bytes == 4 * report.before.parameters
    assert (
        onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer[0].data_location
        == TensorProto.EXTERNAL
    )
    assert_usable(tmp_path / "out.onnx")


def test_large_external_weights_are_verified_in_stages(tmp_path, monkeypatch):
    monkeypatch.setattr("dbb_onnx.checks.stages.STAGE_BYTES", 5000)
    monkeypatch.setattr("dbb_onnx.checks.stages.WHOLE_BYTES", 10000)
    monkeypatch.setattr("dbb_onnx.files.loading.IN_MEMORY_BYTES", 0)
    path = save_external(tmp_path / "in.onnx")
    assert len(stages(*open_model(path))) > 1
    optimize(path, tmp_path / "out.onnx", strict=True)
    assert verify(path, save_external(tmp_path / "other" / "in.onnx", text=EARLIER)).mismatches


def test_a_weight_that_both_models_have_takes_room_in_the_temporary_folder_once(tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    shared, copies, honest = parse(WIDE).graph.initializer[2].raw_data, [], runtime.Session.run

    def look_and_run(*arguments):
        copies.append(sum(path.read_bytes().count(shared) for path in temp.rglob("*") if path.is_file()))
        return honest(*arguments)

    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    monkeypatch.setattr(loading, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(runtime.Session, "run", look_and_run)
    assert optimize(save_external(tmp_path / "in.onnx"), strict=True, providers="cpu").report.blocks == 1
    assert max(copies) == 1


def test_a_node_name_that_is_not_utf_8():
    model = parse(BLOCK)
    model.graph.node[0].name = "/a/QQ/Conv"
    assert ops(apply_passes(onnx.load_from_string(model.SerializeToString().replace(b"QQ", b"\xff\xfe")))) == {
        "Conv": 1
    }


@pytest.mark.parametrize("output", ["in.onnx", "out.onnx"])
def test_large_weights_pass_through_the_file_unchanged(output, tmp_path):
    model = parse(WIDE.replace("16", "64"))
    model.graph.initializer[2].doc_string = "kept"
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.FLOAT, [20_000], np.arange(20_000)))
    model.graph.output.append(helper.make_tensor_value_info("typed", TensorProto.FLOAT, [20_000]))
    onnx.save(model, tmp_path / "in.onnx")
    assert not open_model(tmp_path / "in.onnx")[0].graph.initializer[0].raw_data
    assert optimize(tmp_path / "in.onnx").model == apply_passes(model)
    assert command("optimize", tmp_path / "in.onnx", tmp_path / output, "--strict").exit_code == 0
    assert onnx.load(tmp_path / output) == apply_passes(model)
    assert contents(tmp_path).keys() == {"in.onnx", output}


def test_a_file_cut_at_any_point_is_bad_input(tmp_path):
    data = parse(WIDE.replace("16", "64")).SerializeToString()
    for length in [*range(1, 400), *range(400, len(data) - 20, 9973)]:
        (tmp_path / "in.onnx").write_bytes(data[:length])
        with pytest.raises(InputError):
            open_model(tmp_path / "in.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems insist on Unicode file names")
def test_a_file_name_that_is_not_utf_8(tmp_path):
    onnx.save(parse(WIDE.replace("16", "64")), path := tmp_path / os.fsdecode(b"caf\xe9.onnx"))
    assert command("optimize", path, path, "--strict").exit_code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems insist on Unicode file names")
def test_a_model_with_data_whose_name_and_folder_are_not_utf_8(tmp_path):
    folder = save_external(tmp_path / "a" / "in.onnx").parent.rename(tmp_path / os.fsdecode(b"\xff"))
    output = folder / os.fsdecode(b"caf\xe9.onnx")
    for source in (folder / "in.onnx", output):
        reports = ["--json", f"{output}.json", "--html", f"{output}.html"]
        assert command("optimize", source, output, "--strict", *reports).exit_code == 0
    assert len(contents(folder)) == 6
    output.rename(folder / "out.onnx")
    assert_usable(folder.rename(tmp_path / "a") / "out.onnx")


@pytest.mark.parametrize("is_external", [False, True])
def test_the_report_gives_the_size_of_the_files(is_external, tmp_path):
    source, output = tmp_path / "a" / "in.onnx", tmp_path / "b" / "out.onnx"
    source.parent.mkdir()
    output.parent.mkdir()
    onnx.save(parse(WIDE.replace("16", "64")), source, save_as_external_data=is_external, location="weights.bin")
    result = command("optimize", source, output, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    before, after = (sum(map(len, contents(path.parent).values())) for path in (source, output))
    data = json.loads((tmp_path / "r.json").read_text())
    assert (data["before"]["file_bytes"], data["after"]["file_bytes"]) == (before, after)
    assert f"File size (bytes) {before:,} {after:,}" in " ".join(result.output.split())
    assert f"<td>{before:,}</td><td>{after:,}</td>" in (tmp_path / "r.html").read_text()
    report = inspect(source)
    assert (report.before.file_bytes, report.after.file_bytes) == (before, None)


def test_a_model_in_memory_has_its_serialized_size():
    result, report = optimize(parse(WIDE), verify=False)
    assert (report.before.file_bytes, report.after.file_bytes) == (parse(WIDE).ByteSize(), result.ByteSize())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.bool_, ml_dtypes.int4])
def test_a_tensor_reads_the_same_however_it_is_stored(dtype, tmp_path):
    values = np.array([1, -2, 3, 0, 5]).astype(dtype)
    raw, model = numpy_helper.from_array(values, "raw"), parse(WIDE)
    model.graph.initializer.insert(0, raw)
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0)
    opened, storage = open_model(tmp_path / "in.onnx")
    for tensor in (raw, helper.make_tensor("typed", raw.data_type, [5], values), opened.graph.initializer[0]):
        assert [storage.head(tensor, length) for length in (2, 1000)] == [raw.raw_data[:2], raw.raw_data]
        assert storage.read(tensor).tolist() == values.tolist()
    assert Storage().head(raw, 2) == raw.raw_data[:2]
