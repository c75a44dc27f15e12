"""Merge the parallel linear branches of an ONNX model into single Convs, and verify the result."""

import os
from importlib import import_module

TYPE_CHECKING = False  # `typing` is slow to import, and until this file has run a Ctrl-C gives a traceback

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Report",
    "Result",
    "Verification",
    "VerificationError",
    "apply_passes",
    "bench",
    "inspect",
    "optimize",
    "verify",
]
_HOMES = {
    "InputError": "errors",
    "VerificationError": "errors",
    "Report": "report.report",
    "Verification": "report.record",
}

# Set on import, so that it is in place even if the program loads onnxruntime before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from dbb_onnx.api import apply_passes, bench, inspect, optimize, verify
    from dbb_onnx.errors import InputError, VerificationError
    from dbb_onnx.pipeline.job import Result
    from dbb_onnx.report.record import Verification
    from dbb_onnx.report.report import Report
else:

    def __getattr__(name: str) -> object:
        """The API loads on first use, so that `dbb-onnx --help` does not wait for onnx."""
        if name in __all__:
            from dbb_onnx.files.signals import uninterrupted

            with uninterrupted():  # a compiled module that is stopped half way can crash
                return getattr(import_module(f"dbb_onnx.{_HOMES.get(name, 'api')}"), name)
        raise AttributeError(f"module 'dbb_onnx' has no attribute '{name}'")
