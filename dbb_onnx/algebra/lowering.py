"""From a form to the operations that compute it. The same steps are priced and, if chosen, emitted."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dbb_onnx.algebra import cost, kernel
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.form import Form
from dbb_onnx.algebra.lazy import force
from dbb_onnx.algebra.size import volume
from dbb_onnx.algebra.size_functions import broadcast_shapes
from dbb_onnx.algebra.term import Kind, Layout, Term, channels_first, channels_last
from dbb_onnx.algebra.window import Axis, Window
from dbb_onnx.errors import Refusal

Operation = Literal["source", "slice", "transpose", "scale", "shift", "conv", "matmul", "border", "add", "concat"]
FILTERS = ("conv", "matmul", "border")


class Step(NamedTuple):
    operation: Operation
    layout: Layout
    inputs: tuple["Step", ...] = ()
    term: Term | None = None
    bias: range | None = None  # the channels of the form's bias that this step adds
    cost: float = 0.0  # with its inputs'
    nodes: int = 0  # likewise
    filters: int = 0  # the Convs and matrix products among those nodes
    weights: int = 0  # that they store


def _step(
    operation: Operation,
    inputs: Sequence[Step],
    price: float,
    term: Term | None = None,
    bias: range | None = None,
    layout: Layout = (),
) -> Step:
    nodes, filters, weights = (1, 1, term.filter.size) if term and operation in FILTERS else (1, 0, 0)
    for step in inputs:
        price, nodes, filters, weights = (
            price + step.cost,
            nodes + step.nodes,
            filters + step.filters,
            weights + step.weights,
        )
    return Step(operation, layout or inputs[0].layout, tuple(inputs), term, bias, price, nodes, filters, weights)


def lower(form: Form) -> Step | None:
    """A sum of the terms that write every channel and a Concat of the rest.

    None if those do not tile, if a pad, crop or pool would have to become a Conv of its own, or if a Conv would
    read what a crop drops. None too if no term is as large as the form: a sum with zeros can spread a tensor.
    """
    extents = [(term.source.batch, *term.lengths) for term in form.terms if form.ragged]
    if extents and broadcast_shapes(*extents) != (form.batch, *form.lengths):
        return None
    everything = range(form.channels)
    pieces: dict[range, list[Term]] = {}
    for term in form.terms:
        kind, _, window, _ = term.filter
        if kind in (Kind.PICK, Kind.POOL) or (kind is not Kind.CONV and not windows.is_pointwise(window)):
            return None
        if window and window[0].mode == "forward" and windows.taps(_uncropped(term)) > windows.taps(window):
            return None
        pieces.setdefault(term.filter.wiring.writes, []).append(term)
    whole = pieces.pop(everything, [])
    if not pieces:
        return _sum(form, whole, everything, [], biased=True) if whole else None

    tiles = sorted(pieces, key=lambda channels: channels.start)
    if [0, *(tile.stop for tile in tiles)] != [*(tile.start for tile in tiles), form.channels]:
        return None
    carried = any(term.filter.kind > Kind.UNIT for term in whole)
    parts = [_sum(form, pieces[tile], tile, [], biased=not carried) for tile in tiles]
    joined = _step("concat", parts, cost.sweep(volume((form.batch, form.channels, *form.lengths))))
    return _sum(form, whole, everything, [joined], biased=carried)


def _uncropped(term: Term) -> Window:
    return tuple(map(Axis.without_crop, term.filter.window, term.source.lengths))


def _sum(form: Form, terms: list[Term], channels: range, others: list[Step], biased: bool) -> Step:
    bias = channels if biased and form.bias_mask(channels) else None
    carrier = max(terms, key=lambda term: (not term.source.ones, term.filter.kind), default=None)
    steps = [_term(term, bias if term is carrier else None, form.layout) for term in terms] + others
    total = steps[0]
    for step in steps[1:]:
        total = _step("add", (total, step), cost.sweep(volume((form.batch, len(channels), *form.lengths))))
    return total


def _term(term: Term, bias: range | None, layout: Layout) -> Step:
    source, part = term
    if part.is_elementwise:
        step, work = _operand(term, layout), cost.sweep(cost.elements(term))
        if part.kind is Kind.SCALE:
            one_node = bias is not None and layout[1] == 1  # a BatchNormalization
            step = _step("scale", [step], work, term, bias if one_node else None)
            bias = None if one_node else bias
        return _step("shift", [step], work, term, bias) if bias else step

    wiring = part.wiring._replace(groups=1) if part.kind is Kind.MATRIX or not part.window else part.wiring
    step = _filter(Term(source, part.placed(wiring, _uncropped(term))), bias)
    return _turned(step, layout, cost.elements(term))


def _filter(term: Term, bias: range | None) -> Step:
    rank = len(term.source.layout)
    if term.source.ones:
        return _step("border", [], cost.term(term), term, layout=channels_first(rank))
    if term.filter.kind is not Kind.MATRIX:
        return _step("conv", [_operand(term, channels_first(rank))], cost.term(term), term, bias)
    layout = channels_last(rank)
    operand = _operand(term, term.source.layout if rank == 2 else layout)  # a Gemm can read either way round
    step = _step("matmul", [operand], cost.term(term), term, bias if rank == 2 else None, layout)
    return _step("shift", [step], cost.sweep(cost.elements(term)), term, bias) if bias and rank > 2 else step


def _operand(term: Term, layout: Layout) -> Step:
    """The channels that a term reads, in this layout."""
    source, reads = term.source, term.filter.wiring.reads
    elements = volume((source.batch, len(reads), *source.lengths))
    step = Step("source", source.layout, term=term)
    if len(reads) < source.channels:
        step = _step("slice", [step], cost.sweep(elements), term)
    return _turned(step, layout, elements)


def _turned(step: Step, layout: Layout, elements: int) -> Step:
    return step if step.layout == layout else _step("transpose", [step], cost.sweep(elements), layout=layout)


def check_weights(form: Form, dtype: DTypeLike) -> None:
    """Compute a form's weights ahead of time, and refuse it if they could not stand in for the original."""
    lazies = [term.filter.weight for term in form.terms]
    for lazy in lazies:
        lazy.keep = True  # the next step of a long chain goes on from here
    _, *weights = force(form.bias, *lazies)
    for (_, part), weight in zip(form.terms, weights, strict=True):
        kernel.rounded(weight, dtype)
        if form.drops_channels and not kernel.response(np.abs(weight), part.wiring.groups).any(1).all():
            raise Refusal("a merged Conv would read channels that the model drops, and any NaN in them would spread")
