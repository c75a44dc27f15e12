"""onnxruntime sessions, on exactly the provider asked for."""

import ctypes
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from math import isclose
from pathlib import Path
from threading import TIMEOUT_MAX, Timer
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, parser

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
FILLERS = ("ConstantOfShape", "Expand", "Range", "Tile")  # they make data from sizes
ERROR_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"\S+\.cc:\d+ std::conditional_t<.*?\[with .*?\] ",  # the C++ signature of a call to CUDA
    r"\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)? (?=[A-Z]|\w+ ))?",  # any other
    r" ; GPU=.*",  # the name of the host follows
)


class RunError(Exception):
    """onnxruntime could not load or run a model."""


class TimeLimit(RunError):
    pass


@cache
def onnxruntime() -> Any:
    """Loaded on first use: rewriting alone seldom needs it."""
    try:
        import onnxruntime
        from onnxruntime import InferenceSession  # noqa: F401  (what an uninstall leaves still imports, but is empty)
    except ImportError as error:
        raise InputError(
            f"onnxruntime is missing or damaged ({error}); "
            "run `pip uninstall onnxruntime onnxruntime-gpu`, then install dbb-onnx again."
        ) from error
    return onnxruntime


@contextmanager
def _as_run_error(provider: str = "cpu") -> Iterator[None]:
    """Around a call to onnxruntime, whose failure is then a `RunError` and no line in its log.

    CUDA logs for the whole process, whatever a session's level: a line for each ScatterND and each cuDNN retry.
    """
    if provider == "cuda":
        onnxruntime().set_default_logger_severity(4)
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no common base
        text = " ".join(str(error).split())
        raise RunError(re.sub("|".join(ERROR_NOISE), "", text)[:300].rstrip(". ")) from error
    finally:
        if provider == "cuda":
            onnxruntime().set_default_logger_severity(2)  # its default; the level cannot be read


def _size_arithmetic(model: ModelProto) -> set[tuple[str, str]]:
    """The nodes that read only sizes and constants. onnxruntime keeps these on the CPU by choice, where sizes are."""
    graphs, found = protos.all_graphs(model), set()
    known = {"", *(tensor.name for graph in graphs for tensor in getattr(graph, "initializer", ()))}
    sizes: set[str] = set()
    for node in (node for graph in graphs for node in graph.node):
        if node.op_type in ("Shape", "Size"):
            sizes.update(node.output)
        elif all(name in known for name in node.input):
            known.update(node.output)
        elif all(name in known or name in sizes for name in node.input) and node.op_type not in FILLERS:
            sizes.update(node.output)
            found.add((node.name, node.op_type))
    return found


class _Alarm:
    """Stops the runs that have its `options`. Quick runs share one, as its thread costs more than they do."""

    def __init__(self, seconds: float) -> None:
        self.options, self._due = onnxruntime().RunOptions(), perf_counter() + seconds
        self._timer = Timer(min(seconds, TIMEOUT_MAX), setattr, (self.options, "terminate", True))
        self._timer.daemon = True
        self._timer.start()

    def is_due_in(self, seconds: float) -> bool:
        return isclose(self._due - perf_counter(), seconds, rel_tol=0.02)

    def __del__(self) -> None:
        self._timer.cancel()


class Deployment(NamedTuple):
    """A session with onnxruntime's defaults, for timing. Planning memory makes its second run as slow as its first."""

    threads: int = 0
    plans_memory: bool = True


class Session:
    """Runs a model as it is written, or a comparison would be of onnxruntime's rewrites and not of ours.

    A `deployment` has onnxruntime's defaults instead. `tf32` is one of those, on CUDA.
    """

    def __init__(
        self,
        model: ModelProto,
        provider: str = "cpu",
        data_folder: Path | None = None,
        custom_ops: Sequence[str] = (),
        deployment: Deployment | None = None,
        tf32: bool = False,
        threads: int = 0,
    ) -> None:
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = deployment.threads if deployment else threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next session
        options.enable_mem_pattern = bool(deployment and deployment.plans_memory)
        if not deployment:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # not the arena
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other threads have work
            options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy mapped weights
        if data_folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
        self._provider, settings = provider, {}
        self._alarm: _Alarm | None = None
        self._size_arithmetic = _size_arithmetic(model) if provider == "cuda" else set()
        if provider == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            # At each new size, cuDNN takes ten seconds to prepare its best kernels for a MobileOne. Plain ones will do.
            settings = {} if deployment or tf32 else {"use_tf32": "0", "cudnn_conv_algo_search": "DEFAULT"}
        with _as_run_error(provider):
            for library in custom_ops:
                options.register_custom_ops_library(library)
            providers = [(PROVIDERS[provider], settings)]
            self._session: Any = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
        if provider == "cuda" and PROVIDERS["cuda"] not in self._session.get_providers():
            raise RunError("the CUDA provider did not load; its libraries come with the `cuda12` or `cuda13` extra")

    def left_on_cpu(self) -> set[tuple[str, str]]:
        """The name and operator of each node that the GPU was asked to run and does not, size arithmetic aside."""
        parts = self._session.get_provider_graph_assignment_info() if self._provider == "cuda" else ()
        on_cpu = (part for part in parts if part.ep_name != PROVIDERS["cuda"])
        return {(node.name, node.op_type) for part in on_cpu for node in part.get_nodes()} - self._size_arithmetic

    def declarations(self) -> Iterator[ValueInfoProto]:
        """Of the outputs that are tensors. It tells a scalar and an unknown rank alike, so those get no shape."""
        for output in self._session.get_outputs():
            if found := re.fullmatch(r"tensor\((\w+)\)", output.type):
                dtype = TensorProto.DataType.Value(found[1].upper())
                yield helper.make_tensor_value_info(output.name, dtype, output.shape or None)

    def close(self) -> None:
        """Let go of its files."""
        self._session = self._alarm = None

    def run(self, feeds: Mapping[str, Array], seconds: float = TIMEOUT_MAX) -> dict[str, Any]:
        """Past `seconds`, it stops after the node that it is at."""
        if not (self._alarm and self._alarm.is_due_in(seconds)):
            self._alarm = _Alarm(seconds)
        options = self._alarm.options
        try:
            with _as_run_error(self._provider):
                arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
                values = self._session.run(None, arrays, options)
        except RunError as error:
            if options.terminate:
                raise TimeLimit(f"a run took more than {seconds:.3g} s") from error
            raise
        return {output.name: value for output, value in zip(self._session.get_outputs(), values, strict=True)}

    def repeater(self, feeds: Mapping[str, Array]) -> Callable[[], None]:
        """A function that runs the model and waits for it. Inputs and outputs stay on the provider's device."""
        session, value = self._session, onnxruntime().OrtValue.ortvalue_from_numpy
        binding = session.io_binding()
        with _as_run_error():
            values = {name: value(np.asarray(array, order="C"), self._provider, 0) for name, array in feeds.items()}
            for name in values:
                binding.bind_ortvalue_input(name, values[name])
        outputs = [output.name for output in self._session.get_outputs()]

        def run(keep_alive: object = values) -> None:
            for name in outputs:  # afresh, as a bound result would fix its shape
                binding.bind_output(name, self._provider)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run


def library_problem(library: str) -> str | None:
    """Why a library of custom operators does not load, if it does not."""
    options = onnxruntime().SessionOptions()
    try:
        with _as_run_error():
            options.register_custom_ops_library(library)
    except RunError as error:
        return str(error)
    return None


@cache
def cuda_problem() -> str | None:
    """Why a Conv does not run on a GPU here, if it does not. onnxruntime-gpu lists CUDA either way."""
    ort = onnxruntime()
    if PROVIDERS["cuda"] not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider; run `pip install --force-reinstall --no-deps onnxruntime-gpu`"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:  # asked first, as loading CUDA's own libraries takes seconds
        return "no NVIDIA driver is installed"
    with redirect_stdout(io.StringIO()):
        ort.preload_dlls()
    probe = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,1,2,2] x) => (float[1,1,1,1] y) { y = Conv(x, x) }'
    try:
        session = Session(parser.parse_model(probe), "cuda")
        session.run({"x": np.ones((1, 1, 2, 2), np.float32)})
    except RunError as error:
        return str(error)
    return "onnxruntime put a Conv on the CPU" if session.left_on_cpu() else None
