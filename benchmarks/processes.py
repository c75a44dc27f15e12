"""The time and peak memory of a whole process, on Linux."""

import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small process stands between it and us.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL, check=True, timeout=float(sys.argv[1]))
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
OPTIMIZE = [sys.executable, "-m", "dbb_onnx", "optimize"]


class Usage(NamedTuple):
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.mebibytes:,.0f} MiB"


def usage(command: Sequence[object], timeout: float = 600) -> Usage | None:
    """None if the command fails or takes too long."""
    result = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, str(timeout), *map(str, command)], capture_output=True, text=True
    )
    return None if result.returncode else Usage(*map(float, result.stdout.split()))
