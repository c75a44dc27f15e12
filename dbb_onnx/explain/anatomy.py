"""Take a merge apart again for the report: its branches, and how much of the merged kernel each one gave."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbb_onnx.algebra import Form, Kind, Term
from dbb_onnx.algebra import window as windows
from dbb_onnx.algebra.lazy import force
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.captions import caption
from dbb_onnx.linear.ledger import Option
from dbb_onnx.linear.planner import Planner
from dbb_onnx.report.record import Anatomy, Branch

MOST_BRANCHES, MOST_STEPS, MOST_TAPS = 16, 12, 1024


class _Path(NamedTuple):
    steps: tuple[str, ...]
    terms: tuple[Term, ...]  # its own part of the form


class _Paths(NamedTuple):
    paths: list[_Path]
    join: str = ""  # the operator where they last met
    after: tuple[str, ...] = ()  # the steps since then


def anatomy(planner: Planner, root: Option) -> Anatomy:
    found: dict[Option, _Paths] = {}
    pending = [root]
    while pending:  # parts first, and without recursion
        option = pending.pop()
        if missing := [part for part in option.parts if part not in found]:
            pending += [option, *missing]
        elif option not in found:
            found[option] = _extend(planner, option, [found[part] for part in option.parts])

    paths, join, after = found[root]
    norms = [
        np.sqrt(sum(np.square(weight).sum() for weight in force(*(t.filter.weight for t in path.terms))))
        for path in paths
    ]
    branches = [Branch(path.steps, float(norm / (sum(norms) or 1))) for path, norm in zip(paths, norms, strict=True)]
    return Anatomy(branches, join, after, _magnitudes(root.form))


def _extend(planner: Planner, option: Option, parts: list[_Paths]) -> _Paths:
    """The algebra is linear, so applying an op to one path's terms alone gives that path's share."""
    whole = _Paths([_Path((), option.form.terms)])
    if option.tensor is None or option.tensor.producer is None:
        return whole
    op, node = planner.linear.ops[option.tensor], option.tensor.producer
    if sum(len(part.paths) for part in parts) > MOST_BRANCHES:
        parts = [_Paths([_Path(("many branches",), part.form.terms)]) for part in option.parts]
    paths = []
    try:
        for index, part in enumerate(parts):
            for path in part.paths:
                forms = [
                    replace(each.form, terms=path.terms if at == index else ()) for at, each in enumerate(option.parts)
                ]
                steps = path.steps + part.after if len(parts) > 1 else path.steps
                paths.append(_Path(steps, planner.apply(option.tensor, forms).terms))
    except Refusal:
        return whole
    if len(parts) > 1:
        return _Paths(paths, node.op)
    step = ("Ring",) if "ring" in planner.linear.passes[option.tensor] else (caption(node),) if op.sweeps else ()
    if parts[0].join:
        return _Paths(paths, parts[0].join, _shortened(parts[0].after + step))
    return _Paths([path._replace(steps=_shortened(path.steps + step)) for path in paths])


def _shortened(steps: tuple[str, ...]) -> tuple[str, ...]:
    return steps if len(steps) <= MOST_STEPS else (*steps[: MOST_STEPS - 2], "...", steps[-1])


def _magnitudes(form: Form) -> list[list[float]]:
    """The mean absolute weight at each position of the largest kernel. A third axis is laid out as more rows."""
    part = max((term.filter for term in form.terms), key=lambda part: windows.taps(part.window))
    if part.kind < Kind.CONV or not 1 < windows.taps(part.window) <= MOST_TAPS:
        return []
    rows: list[list[float]] = np.abs(part.weight.get()).mean((0, 1)).reshape(-1, part.window[-1].taps).tolist()
    return rows
