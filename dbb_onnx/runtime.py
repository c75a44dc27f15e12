"""onnxruntime sessions, on exactly the provider asked for."""

import ctypes
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from threading import TIMEOUT_MAX, Timer
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from dbb_onnx.algebra.lazy import Array

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class RunError(Exception):
    """onnxruntime could not load or run a model."""


class TimeLimit(RunError):
    pass


@cache
def onnxruntime() -> Any:
    """Loaded on first use: rewriting alone seldom needs it."""
    import onnxruntime

    return onnxruntime


def declare(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


@contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no common base
        text = " ".join(str(error).split())
        noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)? (?=[A-Z]|\w+ ))?"
        raise RunError(re.sub(noise, "", text)[:300].rstrip(". ")) from error


class Session:
    """Runs a model as it is written, or a comparison would be of onnxruntime's rewrites and not of ours.

    With `as_deployed` it has onnxruntime's defaults instead, for timing.
    """

    def __init__(
        self,
        model: ModelProto,
        provider: str = "cpu",
        *,
        data_folder: Path | None = None,
        custom_ops: Sequence[str] = (),
        threads: int = 0,
        as_deployed: bool = False,
    ) -> None:
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next session
        if not as_deployed:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy mapped weights
        if data_folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
        self._provider, settings = provider, {}
        if provider == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            settings = {} if as_deployed else {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
        with _as_run_error():
            for library in custom_ops:
                options.register_custom_ops_library(library)
            providers = [(PROVIDERS[provider], settings)]
            self._session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
        if provider == "cuda":
            self._confirm_gpu()

    def _confirm_gpu(self) -> None:
        if PROVIDERS["cuda"] not in self._session.get_providers():
            raise RunError("the CUDA provider did not load; its libraries come with the `cuda` extra")
        for part in self._session.get_provider_graph_assignment_info():
            if part.ep_name != PROVIDERS["cuda"] and any(node.op_type == "Conv" for node in part.get_nodes()):
                raise RunError("onnxruntime put a Conv on the CPU")

    def close(self) -> None:
        """Let go of its files."""
        del self._session

    def run(self, feeds: Mapping[str, Array], seconds: float = TIMEOUT_MAX) -> dict[str, Any]:
        """Past `seconds`, it stops after the node that it is at."""
        options = onnxruntime().RunOptions()
        timer = Timer(min(seconds, TIMEOUT_MAX), setattr, (options, "terminate", True))
        timer.start()
        try:
            with _as_run_error():
                arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
                values = self._session.run(None, arrays, options)
        except RunError as error:
            if options.terminate:
                raise TimeLimit(f"a run took more than {seconds:.3g} s") from error
            raise
        finally:
            timer.cancel()
        return {output.name: value for output, value in zip(self._session.get_outputs(), values, strict=True)}

    def repeater(self, feeds: Mapping[str, Array]) -> Callable[[], None]:
        """A function that runs the model and waits for it. Inputs and outputs stay on the provider's device."""
        binding, value = self._session.io_binding(), onnxruntime().OrtValue.ortvalue_from_numpy
        with _as_run_error():
            values = {name: value(np.asarray(array, order="C"), self._provider, 0) for name, array in feeds.items()}
            for name in values:
                binding.bind_ortvalue_input(name, values[name])
        outputs = [output.name for output in self._session.get_outputs()]

        def run(keep_alive: object = values) -> None:
            for name in outputs:  # afresh, as a bound result would fix its shape
                binding.bind_output(name, self._provider)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        with _as_run_error():
            run()
        return run


def library_problem(library: str) -> str | None:
    """Why a library of custom operators does not load, if it does not."""
    try:
        with _as_run_error():
            onnxruntime().SessionOptions().register_custom_ops_library(library)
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
    ones = np.ones((1, 1, 2, 2), np.float32)
    conv = helper.make_node("Conv", ["x", "x"], ["y"])
    graph = helper.make_graph([conv], "probe", [declare("x", ones)], [helper.make_empty_tensor_value_info("y")])
    try:
        Session(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "cuda").run(
            {"x": ones}
        )
    except RunError as error:
        return str(error)
    return None
