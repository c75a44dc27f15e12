"""Errors for the uses of a block's `weight` and `bias` that cannot act as they do on a Conv."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

ROLES = ("weight", "bias")


def refusal(role: str, reason: str, instead: str = "") -> RuntimeError:
    advice = f"{instead}, or call" if instead else "Call"
    return RuntimeError(
        f"A DiverseBranchBlock's {role} is computed from its branches: {reason}. "
        f"{advice} dbb_onnx.nn.merge first to get a plain Conv."
    )


class NoParameters(dict[str, Any]):
    """A block's own table of parameters, where `weight_norm`, `parametrize` and the like look for a Conv's."""

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(_checked(name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(_checked(name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_checked(name), value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(_checked(name))


def _checked(name: str) -> str:
    if name in ROLES:
        raise refusal(name, "it is no parameter, and cannot be replaced as one")
    return name


class ReadOnlyArray(np.ndarray[Any, Any]):
    """What `numpy()` gives. A write could not reach the block, so NumPy refuses it, and this class says why."""

    @staticmethod
    def of(values: np.ndarray[Any, Any]) -> "ReadOnlyArray":
        values.flags.writeable = False
        return values.view(ReadOnlyArray)

    def __setitem__(self, index: Any, value: Any) -> None:
        with _explained():
            super().__setitem__(index, value)

    def fill(self, value: Any, /) -> None:
        with _explained():
            super().fill(value)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with _explained():
            return super().__array_function__(func, types, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_plain, kwargs["out"]))
        with _explained():
            return getattr(ufunc, method)(*map(_plain, inputs), **{key: _plain(each) for key, each in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ReadOnlyArray) else value


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise refusal("weight or bias", "its NumPy array is read-only", "Write to the tensor") from error
