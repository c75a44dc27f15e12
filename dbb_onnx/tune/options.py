"""How to tune, checked before any work is done."""

from collections.abc import Sequence
from typing import NamedTuple

from dbb_onnx.checks.settings import Libraries, checked_libraries, checked_provider
from dbb_onnx.errors import InputError


class TuneOptions(NamedTuple):
    provider: str
    threads: int
    seconds: float
    custom_ops: Sequence[str]

    @staticmethod
    def checked(
        tune: bool, providers: Sequence[str], threads: int, seconds: float, custom_ops: Libraries
    ) -> "TuneOptions | None":
        if tune and len(set(providers)) > 1:
            raise InputError("Tuning is for one provider; give just one.")
        if not tune and (threads, seconds) != (0, 60.0):
            raise InputError("Threads and a time budget are for tuning; add --tune or drop them.")
        if not tune:
            return None
        provider = checked_provider(providers[0] if providers else "cpu")
        return TuneOptions(provider, threads, seconds, checked_libraries(custom_ops))
