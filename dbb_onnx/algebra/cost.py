"""What an operation costs, from its shapes alone. The unit is one multiply-add of a large dense Conv."""

from functools import lru_cache

from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.size import is_static, volume
from dbb_onnx.algebra.term import Costs, Kind, Term
from dbb_onnx.algebra.wiring import overlap

NODE = 2000.0  # starting any operator
ELEMENT = 4.0  # reading or writing one number
WEIGHT = 4.0  # fetching one weight
BYTE = 4.0  # the time that each run must save for a byte to be added to the file


def sweep(elements: int) -> float:
    """One pass over a tensor: an elementwise operator, a copy or a Transpose."""
    return NODE + 2 * ELEMENT * elements


@lru_cache(maxsize=4096)
def convolution(
    costs: Costs, groups: int, fan_in: int, fan_out: int, taps: int, pixels_in: int, pixels_out: int, steps: int
) -> float:
    """`steps` is the number of places where the kernel is applied."""
    lanes, narrowest = costs.lanes, costs.narrowest
    if groups == 1:
        fan_out, is_blocked = _rounded_up(fan_out, lanes), fan_in < lanes or fan_in % 4 == 0
        per_tap = fan_in * max(fan_out, narrowest) * (1.0 if is_blocked else costs.unblocked)
    elif fan_in == fan_out == 1 and groups % 4 == 0:
        per_tap = groups * costs.depthwise
    else:  # outside the blocked layout, each group is a matrix product in whole strips
        is_blocked = fan_in % lanes == fan_out % lanes == 0
        per_tap = groups * fan_in * (max(fan_out, narrowest) if is_blocked else _rounded_up(fan_out, narrowest))
    traffic = _rounded_up(groups * fan_in, lanes) * pixels_in + _rounded_up(groups * fan_out, lanes) * pixels_out
    return NODE + taps * (per_tap * steps + WEIGHT * groups * fan_in * fan_out) + ELEMENT * traffic


def _rounded_up(channels: int, multiple: int) -> int:
    return -(-channels // multiple) * multiple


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
    sizes = wiring.groups, wiring.fan_in, wiring.fan_out, windows.taps(window)
    return convolution(source.costs, *sizes, pixels_in, pixels_out, steps)


def joining(a: Term, b: Term) -> float:
    """Adding or concatenating the results of two terms."""
    if overlap(a.filter.wiring.writes, b.filter.wiring.writes):
        return sweep(min(elements(a), elements(b))) + credit(a, b)
    return sweep(elements(a) + elements(b))


def credit(a: Term, b: Term) -> float:
    """What the target would give, beyond the work saved, to have two branches of a sum as one."""
    is_wanted = a.source.costs.branch and overlap(a.filter.wiring.writes, b.filter.wiring.writes)
    return a.source.costs.branch * min(term(a), term(b)) if is_wanted else 0.0
