"""Errors for the uses of a computed `weight` or `bias` that cannot act as they do on a Conv."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only


def refusal(reason: str, instead: str = "") -> RuntimeError:
    advice = f"{instead}, or call" if instead else "Call"
    return RuntimeError(
        f"This tensor is computed from the branches of a DiverseBranchBlock: {reason}. "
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
    if name in ("weight", "bias"):
        raise refusal(f"`{name}` is no parameter, and cannot be replaced or removed as one")
    return name


def _explained(method: Callable[..., Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise refusal("its NumPy array is read-only", "Write to the tensor") from error

    return call


class ReadOnlyArray(np.ndarray[Any, Any]):
    """What `numpy()` gives. A write could not reach the block, so NumPy refuses it, and this class says why."""

    __setitem__ = _explained(np.ndarray.__setitem__)
    __array_function__ = _explained(np.ndarray.__array_function__)
    fill = _explained(np.ndarray.fill)

    @staticmethod
    def of(values: np.ndarray[Any, Any]) -> "ReadOnlyArray":
        values.flags.writeable = False
        return values.view(ReadOnlyArray)

    @_explained
    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = tree_map_only(ReadOnlyArray, np.asarray, (inputs, kwargs))
        return getattr(ufunc, method)(*inputs, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)
