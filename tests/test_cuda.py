"""The CUDA path. Only the tests marked `cuda` need a GPU."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from case_files import CASES, case_id
from helpers import BLOCK, ROOT, SAMPLE, assert_same, command, ops, parse
from onnx.checker import ValidationError
from onnx.parser import ParseError
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import InferenceError
from test_tune import GHOST, STAGE, rewritten
from test_verification import FAULTS, plant

from dbb_onnx import InputError, apply_passes, optimize, runtime, verify
from dbb_onnx.checks import timing
from dbb_onnx.files import loading
from dbb_onnx.tune.channels import pad_channels
from dbb_onnx.tune.groups import widen_groups
from dbb_onnx.tune.phases import Tile
from dbb_onnx.tune.winograd import WINOGRAD

PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi" / "libonnxruntime_providers_cuda.so"
FIXED_STAGE = STAGE.replace("SHAPE", "1,24,8,8")
SUMMED = "g (float[1,4,6,6] x, float[4,1,1] w_a) => (float[1,4,6,6] y) { y = Sum(x, w_a) }"
SIZES = """g (float[N,3,L] x) => (int64[2] y) <int64[1] zero = {0}, int64[1] one = {1}, int32[1] width = {64}> {
  all = Shape(x)
  narrow = Cast<to=6>(all)
  batch = Slice(narrow, zero, one)
  both = Concat<axis=0>(batch, width)
  y = Cast<to=7>(both)
}"""
SCATTERED = "g (float[4,2] x, float[1,2] row) => (float[4,2] y) <int64[1,1] at = {2}> { y = ScatterND(x, at, row) }"
ANSWERS = {
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaMalloc": "(void **memory, size_t size) { *memory = malloc(size); return 0; }",
    "cudaMallocHost": "(void **memory, size_t size) { *memory = malloc(size); return 0; }",
}


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))} | environment
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


@pytest.fixture
def idle_cuda(tmp_path):
    """A folder of NVIDIA libraries that do nothing. With them the real CUDA provider loads, and places nodes."""
    if not (PROVIDER.exists() and shutil.which("cc")):
        pytest.skip("needs onnxruntime-gpu for Linux, and a C compiler")
    listing = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", PROVIDER], text=True)
    names = set(re.findall(r" UND ((?:__)?(?:cu|nvrtc)\w+)", listing))
    # Newer releases look for cuDNN as they run, and would find a real one.
    names |= {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())}
    source = "#include <stdlib.h>\n" + "\n".join(f"int {name}{ANSWERS.get(name, '() { return 0; }')}" for name in names)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "idle.so"], input=source.encode(), check=True
    )
    for library in {"libcuda.so.1", "libcudnn.so.9", *re.findall(r"\[(lib(?:cu|nv).+)\]", listing)}:
        (tmp_path / library).symlink_to("idle.so")
    return tmp_path


def on_cpu(model):
    return {op for _, op in runtime.Session(model, "cuda", threads=1).left_on_cpu()}


def valid_variants(text):
    """The model in each element type and at each of several opsets, where it is valid."""
    variants = {}
    for dtype, opset in product(("float", "float16"), (None, 11, 13, 19, 21, 22)):
        with suppress(ParseError, ValidationError, InferenceError):
            model = parse(re.sub(r"\bfloat(?=\[)", dtype, text), ir=10)
            standard = next(each for each in model.opset_import if not each.domain)
            standard.version = opset or standard.version
            onnx.checker.check_model(model, full_check=True)
            variants[f"in {dtype} at opset {standard.version}"] = model
    return variants


def rewritten_pairs():
    texts = {case_id(path): path.read_text() for path in CASES} | {"stage": FIXED_STAGE, "ghost": GHOST}
    tuned = [WINOGRAD.as_pass(lambda _, tile=tile: tile) for tile in (Tile(4), Tile(2, 2))]
    for name, text in texts.items():
        alternatives = (*tuned, pad_channels(8), widen_groups(8)) if name in ("stage", "ghost") else ()
        for variant, model in valid_variants(text).items():
            for result in (apply_passes(model), *(rewritten(model, each) for each in alternatives)):
                yield f"{name} {variant}", model, result


def placement_problem(model, result):
    """A session takes longer than a rewrite, so the original is loaded only if the result gives cause."""
    try:
        after = on_cpu(result)
    except runtime.RunError as error:
        after = {f"does not load: {error}"}
    with suppress(runtime.RunError):  # then the original does not load at this type or opset
        return after and after - on_cpu(model)


def check_placement():
    uneven = (
        "g (float[1,2,4,4] x, float[2,2,3,3] w_a) => (float[1,2,5,5] y) { y = ConvTranspose<pads=[0,0,1,1]>(x, w_a) }"
    )
    assert (on_cpu(parse(BLOCK)), on_cpu(parse(uneven))) == (set(), {"ConvTranspose"})
    pairs = list(rewritten_pairs())
    assert len(pairs) > 8 * len(CASES)
    problems = {name: problem for name, model, result in pairs if (problem := placement_problem(model, result))}
    assert not problems, problems


def test_what_we_emit_has_a_cuda_kernel(idle_cuda):
    done = python("-c", "import test_cuda; test_cuda.check_placement()", LD_LIBRARY_PATH=str(idle_cuda))
    assert done.returncode == 0, done.stderr[-3000:]


def check_rewrites_of_sizes():
    class Placed(runtime.Session):
        """Placed by the CUDA provider, and run on the CPU."""

        def __init__(self, model, provider="cpu", *rest, **options):
            super().__init__(model, "cpu", *rest, **options)
            self.left_on_cpu = real(model, provider, *rest, **options).left_on_cpu

    real, runtime.Session, runtime.cuda_problem = runtime.Session, Placed, lambda: None
    timing.speedups = lambda runners, _: [1.5] * (len(runners) - 1)
    optimize(parse(SIZES), strict=True)
    optimize(parse(SCATTERED), strict=True)
    assert optimize(parse(STAGE.replace("SHAPE", "N,24,H,W")), tune=True, strict=True).report.tuning.choices


def test_arithmetic_on_sizes_may_stay_on_the_cpu_and_cuda_prints_nothing(idle_cuda):
    done = python("-c", "import test_cuda; test_cuda.check_rewrites_of_sizes()", LD_LIBRARY_PATH=str(idle_cuda))
    assert (done.returncode, done.stderr) == (0, "")


def test_an_error_from_cuda_gives_its_cause_and_not_the_host(monkeypatch):
    call = "/src/cuda_call.cc:154 std::conditional_t<THRW, void, Status> CudaCall(ERRTYPE, int) [with bool THRW = true]"

    def fail(*_, **__):
        raise RuntimeError(f"{call} {call} CUDA failure 2: out of memory ; GPU=0 ; hostname=private ; line=7")

    monkeypatch.setattr(runtime.onnxruntime(), "InferenceSession", fail)
    with pytest.raises(runtime.RunError, match=r"^CUDA failure 2: out of memory$"):
        runtime.Session(parse(BLOCK))


def test_a_driver_without_libraries_is_named_and_prints_nothing(idle_cuda, tmp_path):
    for library in idle_cuda.glob("lib*"):
        if library.name != "libcuda.so.1":
            library.unlink()
            library.touch()  # unloadable, and found before any that the system has
    script = "from dbb_onnx import runtime; runtime.onnxruntime().preload_dlls = int; print(runtime.cuda_problem())"
    done = python("-c", script, LD_LIBRARY_PATH=str(idle_cuda))
    assert ("did not load" in done.stdout, done.stderr) == (True, "")


def test_a_half_uninstalled_onnxruntime_is_an_input_error(tmp_path):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").touch()
    done = python("-m", "dbb_onnx", "verify", SAMPLE, SAMPLE, PYTHONPATH=os.pathsep.join(map(str, (tmp_path, ROOT))))
    assert (done.returncode, "missing or damaged" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_asking_for_cuda_where_it_does_not_work_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "cuda_problem", lambda: "no NVIDIA driver is installed")
    result = command("optimize", SAMPLE, tmp_path / "out.onnx", "--provider", "cuda")
    assert (result.exit_code, "no NVIDIA driver" in result.stderr) == (2, True)
    assert [each.provider for each in verify(SAMPLE, SAMPLE).comparisons] == ["cpu"]
    with pytest.raises(InputError, match="no provider named"):
        verify(SAMPLE, SAMPLE, providers=["tpu"])


@pytest.fixture
def gpu(monkeypatch):
    """Runs "cuda" on the CPU. It has no kernel for `lacks`, fails on `breaks`, and errs by `tf32_error(model)`."""

    class Gpu(runtime.Session):
        lacks = breaks = ()
        tf32_error = staticmethod(lambda model: 0)

        def __init__(self, model, provider="cpu", data_folder=None, custom_ops=(), deployment=None, tf32=False):
            super().__init__(model, "cpu", data_folder, custom_ops, deployment)
            self.nodes = list(model.graph.node) if provider == "cuda" else []
            self.gain = 1 + (self.tf32_error(model) if tf32 else 0)

        def left_on_cpu(self):
            return {(node.name, node.op_type) for node in self.nodes if node.op_type in self.lacks}

        def run(self, *arguments):
            if any(node.op_type in self.breaks for node in self.nodes):
                raise runtime.RunError("cuDNN has no plan")
            return {name: value * value.dtype.type(self.gain) for name, value in super().run(*arguments).items()}

    monkeypatch.setattr(runtime, "Session", Gpu)
    monkeypatch.setattr(runtime, "cuda_problem", lambda: None)
    return Gpu


@pytest.fixture
def every_alternative_wins(monkeypatch):
    monkeypatch.setattr(timing, "speedups", lambda runners, _: [1.5] * (len(runners) - 1))


def test_a_model_fails_if_an_operator_moves_to_the_cpu(gpu):
    added, summed = parse(SUMMED.replace("Sum", "Add")), parse(SUMMED)
    gpu.lacks = ["Sum"]
    (mismatch,) = verify(added, summed).mismatches
    assert str(mismatch).startswith("'Sum' on cuda runs on the CPU")
    assert verify(summed, summed).ok
    assert verify(summed, added).ok


def test_a_rewrite_that_moves_to_the_cpu_is_not_applied(gpu):
    model = parse(
        """g (float[1,4,6,6] x) => (float[1,4,6,6] y) <float three = {3}, float zero = {0}, float six = {6}> {
          a = Add(x, three)
          c = Clip(a, zero, six)
          y = Div(c, six)
        }"""
    )
    assert "HardSigmoid" in ops(optimize(model, strict=True).model)
    gpu.lacks = ["HardSigmoid"]
    result, report = optimize(model)
    assert "HardSigmoid" not in ops(result)
    assert "moves to the CPU, in HardSigmoid" in str(report.verification.faults[0])
    gpu.lacks = ["Conv"]
    assert ops(optimize(parse(BLOCK), strict=True).model) == {"Conv": 1}


def test_a_region_counts_as_checked_if_one_provider_runs_it(gpu):
    gpu.breaks = ["Conv"]
    verification = optimize(parse(BLOCK)).report.verification
    assert (verification.regions_checked, verification.regions_not_checked) == (1, {})
    assert "not compared on cuda" in verification.failure()


@pytest.mark.usefixtures("gpu")
def test_a_region_that_is_wrong_on_both_providers_is_one_fault(monkeypatch):
    plant(monkeypatch, FAULTS[0])
    assert [fault.provider for fault in optimize(parse(BLOCK)).report.verification.faults] == ["cpu"]


def test_a_float16_mean_of_a_stack_does_not_overflow():
    text = (ROOT / "tests/cases/spellings/stack_mean_that_cannot_merge.onnxtxt").read_text()
    result = apply_passes(parse(text.replace("float[", "float16[").replace("Tanh", "Abs")))
    (mean,) = ReferenceEvaluator(result).run(None, {"x": np.full((1, 4, 6, 6), 60_000, np.float16)})
    assert "Concat" not in ops(result)
    assert (mean == 60_000).all()


@pytest.mark.usefixtures("every_alternative_wins")
@pytest.mark.parametrize(("growth", "is_kept"), [(1.5, True), (12, False)])
def test_tuning_for_cuda_is_verified_under_tf32(gpu, growth, is_kept):
    gpu.tf32_error = staticmethod(lambda model: 3e-4 * (growth if ops(model)["Conv"] > 3 else 1))
    result, report = optimize(parse(FIXED_STAGE), tune=True, providers=["cuda"], strict=True)
    assert (ops(result)["Conv"] > 3) == is_kept
    assert any("TF32" in note for note in report.tuning.notes) != is_kept


@pytest.mark.usefixtures("every_alternative_wins")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("in_memory_bytes", [0, loading.IN_MEMORY_BYTES])
def test_tuning_in_place_holds_no_file_at_the_swap(in_memory_bytes, monkeypatch, tmp_path):
    path, held, replace = tmp_path / "model.onnx", [], Path.replace
    onnx.save(parse(FIXED_STAGE), path, save_as_external_data=True, location="model.onnx.data")

    def watched(source, target):
        opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        mapped = Path("/proc/self/maps").read_text().split()
        held.append({str(source), str(target)} & {*opened, *mapped})
        return replace(source, target)

    monkeypatch.setattr(loading, "IN_MEMORY_BYTES", in_memory_bytes)
    monkeypatch.setattr(Path, "replace", watched)
    assert optimize(path, path, tune=True).report.tuning.choices
    assert len(held) >= 2
    assert not any(held)
    assert_same(parse(FIXED_STAGE), onnx.load(path))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_on_cuda(dtype):
    model = parse(BLOCK.replace("float", dtype))
    result, report = optimize(model, strict=True)
    assert [each.provider for each in report.verification.comparisons] == ["cpu", "cuda"]
    assert_same(model, result)
    weight = max(result.graph.initializer, key=lambda tensor: len(tensor.dims))
    weight.CopyFrom(onnx.numpy_helper.from_array(np.flip(onnx.numpy_helper.to_array(weight), 0), weight.name))
    assert verify(model, result, providers=["cuda"]).mismatches


@pytest.mark.cuda
@pytest.mark.usefixtures("every_alternative_wins")
def test_tuning_on_cuda():
    model = parse(FIXED_STAGE)
    result, report = optimize(model, tune=True, providers=["cuda"], strict=True)
    assert report.tuning.choices or any("TF32" in note for note in report.tuning.notes)
    assert_same(model, result)
