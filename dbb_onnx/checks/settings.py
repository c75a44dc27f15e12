"""How to verify, checked before any work is done."""

from collections.abc import Collection, Sequence
from math import isfinite
from os import PathLike
from typing import NamedTuple, TypeVar

from onnx import TensorProto

from dbb_onnx import runtime
from dbb_onnx.errors import InputError
from dbb_onnx.files import paths

T = TypeVar("T")
Libraries = Sequence[str | PathLike[str]]  # of custom operators
SECONDS = 40.0
# The error allowed, as a share of a tensor's range, by the coarsest type that computes it.
_RTOL: dict[int, float] = {
    TensorProto.BFLOAT16: 5e-2,
    TensorProto.FLOAT16: 1e-2,
    TensorProto.FLOAT: 1e-4,
    TensorProto.DOUBLE: 1e-9,
}


def several(values: Collection[T]) -> list[T]:
    """One name where several may be given means that name, not its letters."""
    return [values] if isinstance(values, str | PathLike) else list(values)  # type: ignore[list-item]


def checked_provider(name: str) -> str:
    """Also as "CPU" or "CUDAExecutionProvider"."""
    provider = name.lower().removesuffix("executionprovider")
    if provider not in runtime.PROVIDERS:
        raise InputError(f"There is no provider named '{name}'; choose cpu or cuda.")
    if provider == "cuda" and (problem := runtime.cuda_problem()):
        raise InputError(f"CUDA does not work here: {problem}.")
    return provider


def checked_libraries(custom_ops: Libraries) -> list[str]:
    libraries = [str(paths.absolute(library)) for library in several(custom_ops)]
    for library in libraries:
        if problem := runtime.library_problem(library):
            raise InputError(f"The operator library '{library}' does not load: {problem}.")
    return libraries


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Settings(NamedTuple):
    providers: Sequence[str]
    custom_ops: Sequence[str]
    rtol: float | None
    atol: float | None
    strict: bool  # a gap is a failure
    seconds: float  # that the runs of one comparison may take
    asked_for: frozenset[int] = frozenset()  # types that the user had the model converted to

    @staticmethod
    def checked(
        providers: Sequence[str],
        custom_ops: Libraries,
        rtol: float | None,
        atol: float | None,
        strict: bool,
        seconds: float,
    ) -> "Settings":
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isfinite(value) and value >= 0):
                raise InputError(f"{name} must be a finite number that is not negative.")
        if not seconds > 0:
            raise InputError("The time limit for verification must be above zero.")
        providers = list(map(checked_provider, several(providers)))
        libraries = checked_libraries(custom_ops)
        chosen = providers or (["cpu"] if runtime.cuda_problem() else ["cpu", "cuda"])
        return Settings(list(dict.fromkeys(chosen)), libraries, rtol, atol, strict, seconds)

    def tolerance(self, types: Collection[int]) -> Tolerance:
        known = {*types, *self.asked_for} & _RTOL.keys()
        default = max((_RTOL[dtype] for dtype in known), default=_RTOL[TensorProto.FLOAT])
        return Tolerance(default if self.rtol is None else self.rtol, self.atol or 0.0)


ON_THE_CPU = Settings(["cpu"], (), None, None, False, SECONDS)  # for what has to run even where nothing is verified
