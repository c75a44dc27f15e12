"""`conv(pad(t + b)) = conv(pad(t)) + conv(pad(b * ones))`: what zero padding does to a bias, as a term of its own.

The second term reads one channel of ones, so it is cheap, and constant when the sizes are fixed.
"""

from dataclasses import replace

from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.bias import Bias
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.lazy import Lazy
from dbb_onnx.algebra.term import Filter, Kind, Term
from dbb_onnx.algebra.wiring import Wiring
from dbb_onnx.errors import Refusal
from dbb_onnx.passes.base import Pass

PASS = Pass(
    "border-term",
    "Merge a branch that pads a biased tensor with zeros, as one Conv plus an exact border term",
    default=False,
)


def unbiased(form: Form) -> Form:
    """The same tensor, with its bias written as a Conv of ones. Zeros can then pad it."""
    source, part = form.terms[0]
    if not windows.is_pointwise(part.window) or source.ones:
        raise Refusal("the bias does not have the extent of a source")
    weight = Lazy(lambda bias: bias.value.reshape(-1, 1, *(1,) * len(part.window)), form.bias)
    ones = source._replace(batch=1, channels=1, ones=True)
    term = Term(ones, Filter(Kind.CONV, Wiring(range(1), range(form.channels)), part.window, weight))
    bias = Lazy(Bias.zeros, form.channels)
    return replace(form, terms=(*form.terms, term), bias=bias, biased=0, transforms=form.transforms | {PASS.name})
