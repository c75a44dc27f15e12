"""An assertion for users' own test suites."""

from typing import Any

from dbb_onnx.api import verify
from dbb_onnx.files.reading import ModelOrPath


def assert_equivalent(first: ModelOrPath, second: ModelOrPath, **options: Any) -> None:
    """Fail unless every output of two models was compared and agreed. The options are `dbb_onnx.verify`'s."""
    __tracebackhide__ = True  # pytest then points at the caller
    if failure := verify(first, second, **options).failure():
        raise AssertionError(failure)
