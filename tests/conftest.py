import os

import pytest
from hypothesis import HealthCheck, settings

import dbb_onnx  # noqa: F401  (switches telemetry off before any test loads onnxruntime)
from dbb_onnx import runtime

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=300, derandomize=True, **common)
settings.register_profile("thorough", max_examples=int(os.environ.get("EXAMPLES", "10000")), **common)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (problem := runtime.cuda_problem()):
        pytest.skip(problem)
