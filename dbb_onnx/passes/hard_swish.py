"""`clip(x + 3, 0, 6) / 6 = HardSigmoid(x)`, which onnxruntime fuses into a Conv where it leaves the four nodes."""

import math
from collections.abc import Iterator

from onnx import TensorProto

from dbb_onnx.algebra.kernel import epsilon
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.merge.fused import scalar
from dbb_onnx.passes.base import Pass


def hard_sigmoids(graph: Graph) -> Iterator[Rewrite]:
    for clip in graph.nodes:
        is_supported = clip.op == "Clip" and clip.outputs[0].fact.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
        if is_supported and (rewrite := _rewrite(graph, clip)):
            yield rewrite


def _rewrite(graph: Graph, clip: Node) -> Rewrite | None:
    low, high = (
        scalar(t) if (t := clip.operand(index)) else clip.attributes.get(name)
        for index, name in ((1, "min"), (2, "max"))
    )
    add, after = clip.inputs[0].producer, clip.outputs[0].only_reader
    shifted = _with_scalar(add) if add and add.op == "Add" and clip.inputs[0].only_reader else None
    if not (add and shifted and after and low == 0 and high and 0 < high < math.inf):
        return None
    x, offset = shifted

    gated = None  # what the clipped value multiplies
    if _divides(after, high):
        nodes = [add, clip, after]
    elif after.op == "Mul" and all(tensor.is_data for tensor in after.inputs):
        gated = after.inputs[after.inputs[0] is clip.outputs[0]]
        if (last := after.outputs[0].only_reader) and _divides(last, high):
            nodes = [add, clip, after, last]
        elif (early := gated.producer) and gated.only_reader and (divided := _divides(early, high)):
            nodes, gated = [add, clip, early, after], divided
        else:
            return None
    else:
        return None
    build = Builder(graph, nodes[-1].outputs[0], nodes)
    gate = build.node("HardSigmoid", x.name, alpha=1 / high, beta=offset / high)
    if gated:
        build.node("Mul", gated.name, gate)
    return build.finish()


def _with_scalar(node: Node) -> tuple[Tensor, float] | None:
    """A node's tensor and its scalar, if the scalar adds no axis."""
    for data, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op != "Div")]:
        value = scalar(other)
        if (
            value is not None
            and data.is_data
            and len(other.fact.dims) <= (1 if data.fact.shape is None else len(data.fact.shape))
        ):
            return data, value
    return None


def _divides(node: Node, divisor: float) -> Tensor | None:
    """The tensor that a node divides by this number."""
    if node.op not in ("Mul", "Div") or not (found := _with_scalar(node)):
        return None
    wanted = divisor if node.op == "Div" else 1 / divisor
    return (
        found[0]
        if math.isclose(found[1], wanted, rel_tol=max(3e-6, epsilon(node.outputs[0].fact.numpy_type)))
        else None
    )


PASS = Pass(
    "hard-swish",
    "Replace Add, Clip and Div by HardSigmoid, which runtimes fuse",
    propose=hard_sigmoids,
    beyond_blocks=True,
)
