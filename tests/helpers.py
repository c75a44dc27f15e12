"""Small models from ONNX text, and a comparison that shares no code with the product's own."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from click.testing import CliRunner
from onnx import helper, numpy_helper

from dbb_onnx import apply_passes, optimize
from dbb_onnx.cli import main
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Graph
from dbb_onnx.graph.context import Context
from dbb_onnx.targets import DEFAULT, TARGETS

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "models" / "sample_dbb.onnx"
BLOCK = """
g (float[N,4,H,W] x, float[6,4,3,3] w_a, float[6] w_ab, float[6,4,1,1] w_b) => (float[N,6,H,W] y) {
  a = Conv<pads=[1,1,1,1]>(x, w_a, w_ab)
  b = Conv(x, w_b)
  y = Add(a, b)
}"""


def dtype_of(value):
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def parse(text, opset=17, ir=8):
    """Inputs named w_* (signed) and p_* (positive) become seeded weights. w_a_T is w_a transposed."""
    header = "" if "ir_version" in text else f'<ir_version: {ir}, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    random = np.random.default_rng(1)
    for value in list(model.graph.input):
        if value.name.startswith(("w_", "p_")):
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            data = random.normal(0, 0.5, shape) if value.name[0] == "w" else random.uniform(0.5, 1.5, shape)
            data = weights(model)[value.name[:-2]].T if value.name.endswith("_T") else data
            model.graph.initializer.append(numpy_helper.from_array(data.astype(dtype_of(value)), value.name))
            if model.ir_version > 3:
                model.graph.input.remove(value)
    return model


def view(model):
    return Graph(model.graph, Context(model, Storage(), target=TARGETS[DEFAULT]))


def unannotated(model):
    del model.graph.value_info[:]
    return model


def weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def feed(model, size):
    random, stored, values = np.random.default_rng(size), {tensor.name for tensor in model.graph.initializer}, {}
    for value in (value for value in model.graph.input if value.name not in stored):
        dims = value.type.tensor_type.shape.dim
        shape = [
            dim.dim_value or (max(size + axis - 2, 1) if axis else min(size, 1 + size % 2))
            for axis, dim in enumerate(dims)
        ]
        data = random.normal(0, 1, shape) if dtype_of(value).kind == "f" else np.full(shape, size % 2)
        values[value.name] = np.asarray(data, dtype_of(value))
    return values


def run(model, values):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, values)


def assert_close(expected, actual):
    for a, b in zip(expected, actual, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
        np.testing.assert_allclose(b, a, rtol=0, atol=(1e-2 if a.dtype == np.float16 else 1e-4) * scale)


def assert_same(before, after, sizes=(9, 14)):
    onnx.checker.check_model(after)
    assert list(before.graph.output) == list(after.graph.output)
    for size in sizes:
        values = feed(before, size)
        assert_close(run(before, values), run(after, values))


def operators(model):
    """In order, through subgraphs and calls, without Constants."""
    functions = {function.name: function for function in model.functions}

    def walk(body):
        for node in body.node:
            if node.domain and node.op_type in functions:
                yield from walk(functions[node.op_type])
            elif node.op_type != "Constant":
                yield node.op_type
            for attribute in node.attribute:
                yield from walk(attribute.g)

    return list(walk(model.graph))


def ops(model):
    return Counter(operators(model))


def products(model, size):
    """The multiply-adds of its MatMuls and Gemms, from the shapes that onnxruntime gives."""
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    names = list({name for node in nodes for name in (node.input[0], node.output[0])})
    del probe.graph.output[:]
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, run(probe, feed(model, size)), strict=True))
    return sum(values[node.input[0]].shape[-1] * values[node.output[0]].size for node in nodes)


def optimized(model, sizes=(9, 14), **options):
    """The result, once it has been held to everything that every result promises."""
    original = model.SerializeToString()
    result, report = optimize(model, **options)
    assert model.SerializeToString() == original
    assert not report.verification.faults
    assert not report.verification.regions_not_checked
    assert_same(model, result, sizes)
    assert apply_passes(model, **options).SerializeToString() == result.SerializeToString()
    assert apply_passes(result, **options).SerializeToString() == result.SerializeToString()
    return result


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def reasons(model, **options):
    return " | ".join(
        f"{miss.reason}; {miss.remedy}" for miss in optimize(model, verify=False, **options).report.near_misses
    )


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
