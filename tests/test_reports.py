"""`inspect`, and the report as text, JSON and a page."""

import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import BLOCK, ROOT, SAMPLE, command, parse, weights
from selenium import webdriver

from dbb_onnx import inspect, optimize
from dbb_onnx.nn import export
from dbb_onnx.report import wording
from dbb_onnx.report.record import Counts
from dbb_onnx.report.report import Report
from dbb_onnx.report.terminal import print_summary
from models import networks

HOSTILE = "<script>document.title='owned'</script>\"'><img src=x>[bold]\x1b[2J"
REASONS = {
    "average_pool_ceil_mode": "ceil_mode",
    "average_pool_skips_its_padding": "fewer pixels",
    "batchnorm_before_padded_conv": "with zeros",
    "batchnorm_in_training_mode": "statistics of the batch",
    "branch_that_broadcasts": "GlobalAveragePool",
    "concat_on_a_spatial_axis": "another axis",
    "constant_along_width_equal_to_channels": "another axis",
    "constant_of_shape_must_not_be_baked": "larger",
    "constant_per_pixel": "more than one axis",
    "constant_raises_the_rank": "adds an axis",
    "depthwise_then_pointwise_is_cheaper": "slower",
    "different_strides_same_size": "different strides",
    "gelu_must_stay_recognisable": "runtimes fuse",
    "grouped_plus_dense_1x1_is_cheaper": "slower",
    "infinite_scale": "not finite",
    "intermediate_has_second_consumer": "Sigmoid",
    "intermediate_is_an_output": "is an output",
    "intermediate_read_inside_subgraph": "If",
    "narrow_bottleneck_is_cheaper": "slower",
    "negative_pads": "or crop",
    "overridable_initializer": "--freeze-weights",
    "pad_before_auto_pad": "automatically padded",
    "pad_before_max_pool": "pick a padded value",
    "pad_is_not_zeros": "reflect",
    "pool_counts_padding_after_a_bias": "with zeros",
    "quantized_activation": "before you quantize",
    "quantized_weight": "quantized",
    "relu_inside_one_branch": "Relu",
    "same_upper_offset_depends_on_size": "SAME",
    "slice_bound_bites_only_when_large": "depends on the input size",
    "tile_must_not_be_baked": "larger",
    "two_padded_3x3s": "result of a Conv",
    "windows_with_different_centres": "slower",
    "zero_ring_after_bias": "pad the input of the 1x1",
}


def case(name):
    return parse(next((ROOT / "tests" / "cases").rglob(f"{name}.onnxtxt")).read_text())


@pytest.mark.parametrize("name", REASONS)
def test_a_near_miss_gets_its_reason(name):
    assert REASONS[name] in str(inspect(case(name)).near_misses)


def test_inspect_groups_repeats_and_checks(tmp_path):
    grouped, every = (command("inspect", SAMPLE, *flags) for flags in ([], ["-v"]))
    assert "and 1 more: 4 branches -> Conv 3x3" in grouped.output
    assert "branches added (transform II), layers in a row composed (transform III)" in grouped.output
    assert every.output.count("4 branches") == 4 > grouped.output.count("4 branches")
    assert command("inspect", SAMPLE, "--check").exit_code == 1
    optimize(SAMPLE, tmp_path / "out.onnx")
    assert (result := command("inspect", tmp_path / "out.onnx", "--check", "--quiet")).exit_code == 0
    assert result.output == ""


def small(body):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,4,8,8] x) => (float[1,?,8,8] y)'
    return parse(f"{header} {{ {body} }}")


def test_joining_concats_is_no_block():
    report = inspect(small("a = Relu(x) b = Tanh(x) c = Concat<axis=1>(a, b) y = Concat<axis=1>(c, x)"))
    assert (report.blocks, report.after.nodes) == (0, 3)
    assert "block" not in wording.headline(report)


def test_clean_ups_and_operator_counts_are_in_every_view(tmp_path):
    onnx.save(small("a = Identity(x) b = Relu(a) c = Identity(b) y = Tanh(c)"), path := tmp_path / "in.onnx")
    flags = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    text = command("optimize", path, tmp_path / "out.onnx", *flags).output
    page, data = (tmp_path / "r.html").read_text(), json.loads((tmp_path / "r.json").read_text())
    for view in (text, page):
        assert "Cleaned up the graph, from 4 nodes to 2." in view
        assert "nodes that do nothing removed (2)" in view
    assert ["Identity", "2", "0"] in [line.split() for line in text.splitlines()]
    assert "<th>Identity</th><td>2</td><td>0</td>" in page
    assert data["before"]["operator_counts"] == {"Identity": 2, "Relu": 1, "Tanh": 1}
    assert data["after"]["operators"] == list(data["after"]["operator_counts"]) == ["Relu", "Tanh"]
    assert "Nothing is left" in command("inspect", tmp_path / "out.onnx").output


def test_operators_and_conversions_stay_text(capsys):
    report = Report(before=Counts(operator_counts={"[bold]<b>\x1b": 1}), conversions=["Kept '[red]<i>' as it was."])
    print_summary(report)
    text, page = capsys.readouterr().out, report.to_html()
    assert "[bold]<b>\\x1b" in text
    assert report.conversions[0] in text
    assert "[bold]&lt;b&gt;" in page
    assert "[red]&lt;i&gt;" in page


def test_a_block_from_torch_export_is_named_by_its_module():
    model = parse(BLOCK)
    for index, node in enumerate(model.graph.node):
        scopes = ["", "stage", "stage.0", f"stage.0.branches.{index}", "conv2d"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    (change,) = inspect(model).changes
    assert (change.name, change.added) == ("stage.0", ("stage.0/MergedConv",))


def test_an_ordinary_residual_block_is_no_near_miss():
    model = parse(BLOCK.replace("y = Add(a, b)", "r = Relu(a) c = Conv(r, w_c) y = Add(c, b)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((6, 6, 1, 1), np.float32), "w_c"))
    assert inspect(model).near_misses == []


def test_shares_and_magnitudes_are_those_of_the_weights():
    model = parse(
        BLOCK.replace("y = Add(a, b)", "three = Constant<value_float=-3.0>() c = Mul(b, three) y = Add(a, c)")
    )
    (change,) = inspect(model).changes
    large, small = weights(model)["w_a"].copy(), -3 * weights(model)["w_b"]
    norms = np.array([np.linalg.norm(large), np.linalg.norm(small)])
    assert [branch.steps for branch in change.anatomy.branches] == [("Conv 3x3",), ("Conv 1x1", "Mul")]
    np.testing.assert_allclose([branch.share for branch in change.anatomy.branches], norms / norms.sum(), rtol=1e-5)
    large[:, :, 1:2, 1:2] += small
    np.testing.assert_allclose(change.anatomy.magnitudes, np.abs(large).mean((0, 1)), rtol=1e-5)
    assert change.multiply_adds_saved == 6 * 4 * 224 * 224


@pytest.mark.parametrize("name", ["sample", "transition_with_batchnorm", "keras_conv1d"])
def test_the_json_maps_each_removed_node_to_nodes_of_the_result(name, tmp_path):
    model = onnx.load(SAMPLE) if name == "sample" else case(name)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"node{index}"
    onnx.save(model, tmp_path / "in.onnx")
    assert (
        command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--json", tmp_path / "r.json").exit_code == 0
    )
    data = json.loads((tmp_path / "r.json").read_text())
    before, after = ({node.name for node in each.graph.node} for each in (model, onnx.load(tmp_path / "out.onnx")))
    assert data["replacements"].keys() == before - after
    assert {name for names in data["replacements"].values() for name in names} == after - before
    assert (data["format"], data["verification"]["ok"]) == (1, True)
    assert data == json.loads(optimize(tmp_path / "in.onnx", explain=True).report.to_json())
    assert all(f"`{key}`" in (ROOT / "docs" / "reports.md").read_text() for key in [*data, *data["changes"][0]])


@pytest.mark.parametrize("target", ["in.onnx", "out.onnx", "other.onnx", "missing/r.json"])
def test_a_report_replaces_no_model(target, tmp_path):
    for name in ("in.onnx", "other.onnx"):
        shutil.copy(SAMPLE, tmp_path / name)
    assert command("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--json", tmp_path / target).exit_code == 2
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {SAMPLE.read_bytes()}


@pytest.fixture(scope="module")
def densenet(tmp_path_factory):
    path, net = tmp_path_factory.mktemp("dense") / "net.onnx", networks.create("densenet", depth=16)
    export(net, torch.zeros(1, 3, 16, 16), path, dynamo=False)
    return path, net


@pytest.mark.filterwarnings("ignore")
def test_a_dense_block_has_the_papers_heatmap(densenet):
    path, net = densenet
    blocks = inspect(path).dense_blocks
    assert [[len(column) for column in block.weights] for block in blocks] == [[1, 2, 3, 4, 5]] * 3
    assert blocks[0].weights[2][1] == pytest.approx(net[1].layers[2][2].weight[:, 16:28].abs().mean().item())


@pytest.fixture(scope="module")
def browser():
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    for flag in (
        "headless",
        "disable-gpu",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
    ):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def hostile_model():
    model = case("zero_ring_after_bias")
    model.graph.node[1].name = HOSTILE
    model.graph.MergeFrom(onnx.compose.add_prefix(parse(BLOCK), HOSTILE).graph)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser(width, browser, densenet, tmp_path):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    for model, selector, count in (
        (SAMPLE, ".shares span", 16),
        (densenet[0], ".heat", 3),
        (hostile_model(), "summary", 1),
    ):
        (tmp_path / "page.html").write_text(inspect(model).to_html())
        browser.get((tmp_path / "page.html").as_uri())
        assert len(browser.find_elements("css selector", selector)) == count
        assert not browser.find_elements("css selector", "script, img, link, [src], [href]")
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert HOSTILE[:50] in browser.find_element("tag name", "body").text


def on_a_terminal(*arguments, **variables):
    master, terminal = pty.openpty()
    environment = (
        {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"} | variables
    )
    with subprocess.Popen(
        [sys.executable, "-m", "dbb_onnx", *arguments], stdout=terminal, stderr=terminal, env=environment
    ):
        os.close(terminal)
        output = b""
        with os.fdopen(master, "rb", buffering=0) as stream, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                output += stream.read(4096)
    return output.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="reads a Linux terminal")
def test_a_terminal_gets_progress_and_colour_and_a_pipe_neither(tmp_path):
    onnx.save(hostile_model(), path := tmp_path / "in.onnx")
    shown = on_a_terminal("inspect", path)
    assert "Starting" in shown
    assert "\x1b[33m" in shown
    assert "[bold]\\x1b[2J" in shown
    assert "\x1b[33m" not in on_a_terminal("inspect", path, NO_COLOR="1")
    assert "\x1b" not in on_a_terminal("inspect", path, TERM="dumb")
    assert on_a_terminal("optimize", path, tmp_path / "out.onnx", "-q") == ""
    piped = command("inspect", path).output
    assert "\x1b" not in piped
    assert "Starting" not in piped


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_the_command_works_without_a_standard_error(tmp_path):
    arguments = [sys.executable, "-m", "dbb_onnx", "optimize", SAMPLE, tmp_path / "out.onnx", "--no-verify"]
    assert "Wrote" in subprocess.check_output(["sh", "-c", '"$@" 2>&-', "sh", *arguments], text=True)


def test_passes_that_do_the_same_are_counted_together():
    text = "g (float[1,4] x) => (float[1,4] y) { a = Identity(x) b = Transpose<perm=[0,1]>(a) y = Relu(b) }"
    (line,) = wording.work(optimize(parse(text)).report)
    assert line.text == "Clean-ups: nodes that do nothing removed (2)."


def test_the_library_prints_nothing(capfd, caplog):
    with caplog.at_level("INFO", "dbb_onnx"):
        optimize(SAMPLE)
    assert capfd.readouterr() == ("", "")
    assert "Verifying" in caplog.text
