"""On a map of fixed size a Conv is a matrix, so it can be added to a fully connected layer over the same map."""

from dataclasses import replace

from dbb_onnx import limits
from dbb_onnx.algebra import Array, Filter, Form, Lazy, Term, Wiring, guess, is_static, kernel, volume
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.bias import Bias
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import RESHAPES, Builder, Graph, Node, Rewrite
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.passes.base import Pass


def add_to_matrix(node: Node, graph: Graph) -> Rewrite | None:
    branches = [tensor.chain(RESHAPES) for tensor in node.inputs]
    if not any(after for _, after in branches) or any(t.fact.shape != node.outputs[0].fact.shape for t in node.inputs):
        return None
    for (first, after), (second, other_after) in (branches, branches[::-1]):
        dense, conv = first.producer, second.producer
        if not (dense and conv and conv.op == "Conv" and after):
            continue
        if not ((matrix := filter_form(dense)) and (form := filter_form(conv))):
            continue
        (source, before), (other, other_before) = (each.inputs[0].chain(RESHAPES) for each in (dense, conv))
        if source is other and (flat := _as_matrix(form, matrix)) and len((both := matrix.plus(flat)).terms) == 1:
            replaced = [*dict.fromkeys((*before, *other_before)), dense, conv, *after, *other_after, node]
            build = Builder(graph, node.outputs[0], replaced)
            return build.finish(build.repeat(after, {first.name: emit(both, build)}))
    return None


def _as_matrix(conv: Form, dense: Form) -> Form | None:
    """The Conv's result in terms of the dense layer's input, if each row of that is one whole map."""
    ((source, part),), ((rows, like),) = conv.terms, dense.terms
    if not is_static(source.lengths) or set(rows.lengths) - {1} or not windows.is_pointwise(like.window):
        return None
    lengths, pixels = tuple(map(guess, source.lengths)), volume(conv.lengths)
    fits = (source.channels * volume(lengths), conv.channels * pixels) == (rows.channels, dense.channels)
    if not fits or part.window[0].mode != "forward":
        return None
    if rows.channels * dense.channels > limits.FOLDED_ELEMENTS * part.wiring.groups:
        raise Refusal(f"as a matrix, the Conv among its branches would have over {limits.FOLDED_ELEMENTS:,} weights")

    def weight(taps: Array) -> Array:
        matrix = kernel.as_matrix(taps, part.window, lengths)
        return matrix.reshape(*matrix.shape, *(1,) * len(like.window))

    wiring = Wiring(range(rows.channels), range(dense.channels), part.wiring.groups)
    term = Term(rows, Filter(like.kind, wiring, like.window, Lazy(weight, part.weight)))
    bias = Lazy(lambda own: Bias.of(own.value.repeat(pixels)), conv.bias)
    return replace(dense, terms=(term,), bias=bias, biased=(1 << dense.channels) - 1 if conv.biased else 0)


PASS = Pass(
    "conv-as-matrix",
    "Add a Conv to the fully connected layer beside it, on a map of fixed size",
    "Conv added to a fully connected layer",
    rewriters={"Add": add_to_matrix},
)
