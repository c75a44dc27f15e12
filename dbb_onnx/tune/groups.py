"""Groups too narrow for a runtime's blocked layout, widened to fit it at the price of more multiply-adds."""

from dataclasses import replace
from functools import partial

import numpy as np

from dbb_onnx.algebra import POINT, Filter, Form, Kind, Lazy, Term, Wiring
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.linear.op import source_form
from dbb_onnx.passes.base import Pass


def widen_groups(block: int) -> Pass:
    return Pass(f"widen groups to blocks of {block}", "", rewriters={"Conv": partial(_widen, block)})


def _widen(block: int, node: Node, graph: Graph) -> Rewrite | None:
    form = filter_form(node)
    if form is None or len(form.lengths) != 2:
        return None
    ((source, part),) = form.terms
    wider = _wider(part.wiring, block)
    if wider is None or part.wiring.fan_in == part.wiring.fan_out == 1:
        return None
    build = Builder(graph, node.outputs[0], [node])
    if part.wiring.fan_in == 1:  # copy each channel in a wide 1x1, and the rest is depthwise
        copies = build[emit(_copies(node.inputs[0], form, wider), build)]
        source = source._replace(tensor=copies, channels=form.channels)
        part = part._replace(wiring=Wiring.diagonal(form.channels))
    else:
        part = part.placed(wider, part.window)
    return build.finish(emit(replace(form, terms=(Term(source, part),)), build), channel_axis=1)


def _wider(wiring: Wiring, block: int) -> Wiring | None:
    """The narrowest groups that hold whole groups of this wiring and whole blocks, if it needs others."""
    for together in (count for count in range(1, block + 1) if wiring.groups % count == 0):
        if not (together * wiring.fan_in % block or together * wiring.fan_out % block):
            return wiring._replace(groups=wiring.groups // together) if together > 1 else None
    return None


def _copies(data: Tensor, conv: Form, wider: Wiring) -> Form:
    ones = Lazy(np.ones, (conv.channels, 1, 1, 1))
    copy = Filter(Kind.CONV, conv.terms[0].filter.wiring, (POINT, POINT), ones)
    return source_form(data, conv.layout, conv.terms[0].source.costs).through(copy.placed(wider, copy.window))
