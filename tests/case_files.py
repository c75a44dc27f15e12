"""The graphs in cases/, and the notes on their comment lines.

expect: only|most|keep Op=N ...   bounds on the result's operators; or `order Op ...`; or `same`, for any
sizes: 9 14                       where to try symbolic sizes
around: 120 60                    the mean and spread of the data
nan: 3                            this channel of the data is NaN
bytes: 1.1                        the result is at most this many times as large
work: 0.2                         the result has at most this share of the multiply-adds
runtime: reference                run on ONNX's reference evaluator
"""

import re

import numpy as np
from helpers import ROOT, assert_close, feed, run
from onnx.reference import ReferenceEvaluator

CASES = sorted((ROOT / "tests" / "cases").rglob("*.onnxtxt"))


def case_id(path):
    return f"{path.parent.name}/{path.stem}"


def read_notes(text):
    return dict(re.findall(r"^# (\w+): (.*)", text, re.MULTILINE))


def sizes(notes):
    return [int(size) for size in notes.get("sizes", "9 14").split()]


def noted_feed(model, size, notes):
    mean, spread = map(float, notes.get("around", "0 1").split())
    values, random = feed(model, size), np.random.default_rng(size)
    for name, array in values.items():
        if array.dtype.kind not in "biu":
            values[name] = np.asarray(random.normal(mean, spread, array.shape), array.dtype)
            if "nan" in notes:
                values[name][:, int(notes["nan"])] = np.nan
    return values


def assert_same_as_noted(before, after, notes):
    def outputs(model, values):
        if notes.get("runtime") != "reference":
            return run(model, values)
        return ReferenceEvaluator(model).run(None, values)

    assert list(before.graph.output) == list(after.graph.output)
    for size in sizes(notes):
        values = noted_feed(before, size, notes)
        for expected, actual in zip(outputs(before, values), outputs(after, values), strict=True):
            assert expected.dtype == actual.dtype
            if expected.dtype.name == "bfloat16":  # which NumPy's own tests cannot take
                wide = expected.astype(np.float32)
                np.testing.assert_allclose(actual.astype(np.float32), wide, rtol=0, atol=5e-2 * abs(wide).max())
            else:
                assert np.isfinite(expected).all() or not notes.keys() & {"nan", "around"}
                assert_close([expected], [actual])


def uneven_transposed(model):
    """How many ConvTransposes onnxruntime would take off the GPU."""
    nodes = (node for node in model.graph.node if node.op_type == "ConvTranspose")
    pads = [list(each.ints) for node in nodes for each in node.attribute if each.name == "pads"]
    return sum(each[: len(each) // 2] != each[len(each) // 2 :] for each in pads)
