"""The values of nodes whose operands are constants."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from onnx import helper

from dbb_onnx import runtime
from dbb_onnx.algebra import Array
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.graph.facts import PLAIN
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.numpy_ops import NUMPY_OPS

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Runtimes and compilers find quantized layers by these nodes.
NEVER_FOLDED = RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
# What NumPy and arithmetic on sizes raise for operands whose shapes or values do not fit.
MISFITS = (ValueError, IndexError, ArithmeticError)


def is_random(node: Node) -> bool:
    if node.kind == "Dropout" and (training := node.operand(2)):
        with suppress(Refusal):
            return bool(training.value().any())
        return True
    return node.kind in RANDOM


def has_effects(node: Node) -> bool:
    """Whether running it twice may differ from running it once: it draws numbers, or we do not know what it does."""
    if not node.has_bodies:
        return node.is_custom or is_random(node)
    inner = [each for body in protos.bodies(node.proto) for graph in protos.graphs_in(body) for each in graph.node]
    return any(each.op_type in (*RANDOM, "Dropout") or each.domain not in protos.STANDARD_DOMAINS for each in inner)


def is_quick(node: Node) -> bool:
    return node.op in NUMPY_OPS and all(tensor.fact.dtype in PLAIN for tensor in node.operands if tensor.name)


def evaluator(node: Node, opset: int, output: int = 0) -> Callable[..., Array]:
    """From a node's operands to one of its outputs: by NumPy where that is quick, and otherwise by onnxruntime."""
    if is_quick(node):
        return partial(_by_numpy, node)
    return partial(_by_runtime, Excerpt.of([node], [node.outputs[output]]), opset)


def _by_numpy(node: Node, *operands: Array | None) -> Array:
    try:
        return np.asarray(NUMPY_OPS[node.op](*operands, **node.attributes))
    except MISFITS as error:
        raise Refusal(f"'{node.label}' cannot be computed: {error}") from error


def _by_runtime(excerpt: Excerpt, opset: int, *operands: Array | None) -> Array:
    feeds = {name: array for name, array in zip(excerpt.nodes[0].input, operands, strict=True) if array is not None}
    (output,) = excerpt.outputs
    try:
        value: Array = runtime.Session(excerpt.model([helper.make_opsetid("", opset)]), threads=1).run(feeds)[output]
    except runtime.RunError as error:
        raise Refusal(f"'{output}' cannot be computed: {error}") from error
    return value
