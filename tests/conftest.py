import gc
import os
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

import dbb_onnx  # noqa: F401  (switches telemetry off before any test loads onnxruntime)
from dbb_onnx import runtime

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, **common)
settings.register_profile("thorough", max_examples=int(os.environ.get("EXAMPLES", "10000")), **common)
settings.load_profile("quick")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def one_export_registry():
    """torch.onnx.export spends half its time building the same table of operators, so a module builds it once."""
    with pytest.MonkeyPatch.context() as patch:
        with suppress(ImportError, AttributeError):  # it is private, and a PyTorch without it is only slower
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


def pytest_collection_finish():
    gc.freeze()  # or every full collection scans all that importing PyTorch made


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (problem := runtime.cuda_problem()):
        pytest.skip(problem)
