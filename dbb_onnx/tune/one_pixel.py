"""A large Gemm on a single row as a 1x1 Conv on a single pixel, whose kernel fetches the weights faster."""

import copy

from onnx import TensorProto

from dbb_onnx.algebra import guess
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import Pass

FEWEST_WEIGHTS = 1 << 22  # fewer stay in the cache


def _as_conv(node: Node, graph: Graph) -> Rewrite | None:
    (data, weight), bias, attributes = node.inputs[:2], node.operand(2), node.attributes
    if not (weight.fact.constant and weight.fact.dtype == TensorProto.FLOAT and weight.fact.elements >= FEWEST_WEIGHTS):
        return None
    is_plain = not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
    if not (is_plain and data.fact.shape and guess(data.fact.dims[0]) == 1):
        return None
    if bias and bias.fact.shape != node.outputs[0].fact.dims[1:]:
        return None
    build = Builder(graph, node.outputs[0], [node])
    if attributes.get("transB") and isinstance(weight.stored, TensorProto):  # its bytes can stay where they are
        kernel = Tensor(name := graph.context.fresh_name(f"{weight.name}_kernel"))
        kernel.stored = copy.deepcopy(weight.stored)
        kernel.stored.dims.extend([1, 1])
        kernel.fact = graph.context.inference.stored(kernel.stored)
        build.adopt(name, kernel)
    else:
        rows = weight.value() if attributes.get("transB") else weight.value().T
        name = build.constant("weight", rows[..., None, None])
    pixel = build.with_axes("Unsqueeze", data.name, [2, 3])
    return build.finish(build.node("Flatten", build.node("Conv", pixel, name, *([bias.name] if bias else []))))


ONE_PIXEL = Pass("Gemm as Conv", "", rewriters={"Gemm": _as_conv})
