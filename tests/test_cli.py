import json
import subprocess
import sys
from functools import partial

import onnx
import pytest
from click.testing import CliRunner
from helpers import BLOCK, SAMPLE, assert_same, command, ops, parse

import dbb_onnx
from dbb_onnx.checks.timing import race
from dbb_onnx.cli import main
from dbb_onnx.pipeline import PASSES


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def saved(text, folder):
    onnx.save(parse(text), folder / "in.onnx")
    return folder / "in.onnx"


def test_the_main_job(out):
    result = command("optimize", SAMPLE, out)
    assert result.exit_code == 0
    for expected in ("Merged 4 blocks", "Nodes", "Convs", "Parameters", "Multiply-adds", "largest error"):
        assert expected in result.output
    assert ops(onnx.load(out))["Conv"] == 4
    assert_same(onnx.load(SAMPLE), onnx.load(out))


def test_no_verify_says_so_and_loads_neither_onnxruntime_nor_torch(out):
    script = (
        "import sys; from dbb_onnx.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'onnxruntime'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "optimize", SAMPLE, out, "--no-verify"], capture_output=True, check=True
    )
    assert b"Not verified" in result.stdout


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_the_module_runs_without_loading_onnx(flag):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dbb_onnx", flag], capture_output=True, text=True, check=True
    )
    assert ("optimize" if flag == "--help" else dbb_onnx.__version__) in result.stdout
    assert not {"onnx", "onnxruntime", "numpy"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_passes_lists_every_name():
    starts = {line.split()[0] for line in command("passes").output.splitlines()}
    assert starts >= {each.name for each in PASSES}


@pytest.mark.parametrize(
    ("options", "convs"),
    [
        (["--skip", "branch-add"], 2),
        (["--skip", "conv-bn"], 1),
        (["--only", "branch-add"], 2),
        (["--only", "branch-add", "--only", "multi-scale"], 1),
        (["--keep", "b"], 2),
    ],
)
def test_choosing_what_to_rewrite(options, convs, out, tmp_path):
    assert command("optimize", saved(BLOCK, tmp_path), out, *options).exit_code == 0
    assert ops(onnx.load(out))["Conv"] == convs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--skip", "conv_bn"], "did you mean 'conv-bn'"),
        (["--keep", "nothing"], "no tensor named 'nothing'"),
        (["--input-shape", "x=1,4,eight"], "x=1,3,224,224"),
        (["--input-shape", "z=1,4,8,8"], "no input named 'z'"),
        (["--input-shape", "x=1,3,8,8"], "?,4,?,?"),
        (["--no-verify", "--strict"], "turned off"),
        (["--rtol", "nan"], "finite"),
        (["--inputs", "missing.npz"], "No such file"),
        (["--custom-ops", "missing.so"], "does not load"),
    ],
)
def test_bad_usage_names_the_cause(options, cause, out, tmp_path):
    result = command("optimize", saved(BLOCK, tmp_path), out, *options)
    assert (result.exit_code, out.exists()) == (2, False)
    assert cause in result.stderr


def test_the_summary_lists_operators_and_kernels_that_are_new(out, tmp_path):
    text = """g (float[1,4,8,8] x, float[4,4,1,2] w_a, float[4,4,2,1] w_b, float[4,1,1] w_c)
    => (float[1,4,7,7] y, float[1,4,8,8] z) {
      t = Conv(x, w_a)
      y = Conv(t, w_b)
      u = Mul(x, w_c)
      z = Add(u, w_c)
    }"""
    output = command("optimize", saved(text, tmp_path), out).output
    assert "New kernel sizes: 2x2" in output
    assert "New operators: BatchNormalization" in output


def test_names_from_the_model_stay_text(out, tmp_path):
    model = parse("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    model.graph.node[0].input[0] = "[bold]\x1b[2J\nname"
    onnx.save(model, tmp_path / "in.onnx")
    assert "[bold]\\x1b[2J\\nname" in command("optimize", tmp_path / "in.onnx", out).stderr


@pytest.mark.parametrize("flag_first", [False, True])
def test_bench_gives_json_and_never_takes_a_model_for_its_file(flag_first, tmp_path):
    path = saved(BLOCK, tmp_path)
    options = ["--seconds", "0", "--threads", "1", "--input-shape", "x=2,4,8,8"]
    result = command("bench", *options, *(["--json", path, path] if flag_first else [path, path, "--json"]))
    first, second = json.loads(result.stdout)["models"]
    assert (first["speedup"], second["speedup"]) == (1, first["median"] / second["median"])
    assert 0 < first["lower_quartile"] <= first["median"] <= first["upper_quartile"]
    assert onnx.load(path) == parse(BLOCK)


def test_bench_prints_a_table_and_names_a_model_that_does_not_run(tmp_path):
    assert "1.00x" in command("bench", SAMPLE, "--seconds", "0", "--json", tmp_path / "b.json").output
    assert json.loads((tmp_path / "b.json").read_text())["provider"] == "cpu"
    result = command("bench", saved("g (float[1] x) => (float[1] y) { y = local.Custom(x) }", tmp_path))
    assert (result.exit_code, "in.onnx' does not run" in result.stderr) == (2, True)


def test_models_are_timed_in_turns():
    calls = []
    times = race([partial(calls.append, name) for name in "ab"], seconds=0)
    assert times.shape[1] == 2 < len(calls)
    assert all(sorted(calls[index : index + 2]) == ["a", "b"] for index in range(0, len(calls), 2))


@pytest.mark.cuda
def test_bench_on_cuda():
    assert dbb_onnx.bench(SAMPLE, provider="cuda", seconds=0)[0].median > 0


@pytest.mark.parametrize("name", main.commands)
def test_each_help_has_an_example(name):
    assert f"Example:\n    dbb-onnx {name}" in command(name, "--help").output


def test_the_shell_completes_pass_names():
    words = {"_DBB_ONNX_COMPLETE": "bash_complete", "COMP_WORDS": "dbb-onnx optimize --skip conv-b", "COMP_CWORD": "3"}
    assert CliRunner().invoke(main, env=words, prog_name="dbb-onnx").output == "plain,conv-bn\n"
