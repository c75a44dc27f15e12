"""The time and peak memory of a whole process, on Linux."""

import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small process stands between it and us.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
# Python's own timeout polls, in steps of up to 50 ms.
subprocess.run(["timeout", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
OPTIMIZE = [sys.executable, "-m", "dbb_onnx", "optimize"]
# Through their functions, which is their quickest way: onnxsim's command takes ten times as long on DBB networks.
PEERS = {"onnxsim": "simplify({})[0]", "onnxslim": "slim({})", "onnxoptimizer": "optimize({})"}
RIVALS = ("onnxsim", "onnxslim")  # whose outputs and times ours are held against


def peer(name: str, python: str) -> list[str]:
    """The command that takes an input's path and an output's."""
    call = PEERS[name].format("onnx.load(sys.argv[1])")
    return [python, "-c", f"import sys, onnx, {name}; onnx.save({name}.{call}, sys.argv[2])"]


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
