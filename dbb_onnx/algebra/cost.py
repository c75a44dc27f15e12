"""What an operation costs on onnxruntime's CPU provider, from its shapes alone.

The unit is one multiply-add of a large dense Conv. `benchmarks/close_calls.py` holds the constants to account.
"""

from functools import lru_cache

from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.size import is_static, volume
from dbb_onnx.algebra.term import Kind, Term
from dbb_onnx.algebra.wiring import overlap

NODE = 2000.0  # starting any operator
ELEMENT = 4.0  # reading or writing one number
WEIGHT = 4.0  # fetching one weight
BYTE = 4.0  # the time that each run must save for a byte to be added to the file
LANES = 8  # a dense Conv works on whole vectors of output channels
NARROWEST = 16  # a Conv or a group with fewer output channels takes as long as one with this many
DEPTHWISE = 1.8  # one multiply-add of a depthwise Conv, which reuses nothing that it loads
UNBLOCKED = 1.4  # the penalty outside the blocked channel layout, which needs channels in fours


def sweep(elements: int) -> float:
    """One pass over a tensor: an elementwise operator, a copy or a Transpose."""
    return NODE + 2 * ELEMENT * elements


@lru_cache(maxsize=4096)
def convolution(
    groups: int, fan_in: int, fan_out: int, taps: int, pixels_in: int, pixels_out: int, steps: int
) -> float:
    """`steps` is the number of places where the kernel is applied."""
    if groups == 1:
        fan_out, is_blocked = _whole_vectors(fan_out), fan_in < LANES or fan_in % 4 == 0
        per_tap = fan_in * max(fan_out, NARROWEST) * (1.0 if is_blocked else UNBLOCKED)
    elif fan_in == fan_out == 1 and groups % 4 == 0:
        per_tap = groups * DEPTHWISE
    else:  # outside the blocked layout, each group is a matrix product in whole strips
        is_blocked = fan_in % LANES == fan_out % LANES == 0
        per_tap = groups * fan_in * (max(fan_out, NARROWEST) if is_blocked else -(-fan_out // NARROWEST) * NARROWEST)
    traffic = _whole_vectors(groups * fan_in) * pixels_in + _whole_vectors(groups * fan_out) * pixels_out
    return NODE + taps * (per_tap * steps + WEIGHT * groups * fan_in * fan_out) + ELEMENT * traffic


def _whole_vectors(channels: int) -> int:
    return -(-channels // LANES) * LANES


def elements(term: Term) -> int:
    """The size of a term's result."""
    return volume((term.source.batch, len(term.filter.wiring.writes), *term.lengths))


def term(term: Term) -> float:
    source, (kind, wiring, window, _) = term
    if source.ones and is_static(source.lengths):  # a constant, which runtimes compute when they load it
        return 0.0
    if term.filter.is_elementwise:
        return 0.0 if kind is Kind.UNIT else sweep(elements(term))
    pixels_in, pixels_out = volume((source.batch, *source.lengths)), volume((source.batch, *term.lengths))
    steps = pixels_in if window and window[0].mode == "transposed" else pixels_out
    return convolution(wiring.groups, wiring.fan_in, wiring.fan_out, windows.taps(window), pixels_in, pixels_out, steps)


def joining(a: Term, b: Term) -> float:
    """Adding or concatenating the results of two terms."""
    if overlap(a.filter.wiring.writes, b.filter.wiring.writes):
        return sweep(min(elements(a), elements(b)))
    return sweep(elements(a) + elements(b))
