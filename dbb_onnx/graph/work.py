"""The arithmetic of one node, at the likely sizes."""

from dbb_onnx.algebra import guess, volume
from dbb_onnx.graph.nodes import Node
from dbb_onnx.graph.operators import FILTER_OPS


def multiply_adds(node: Node) -> int:
    if node.op not in FILTER_OPS:
        return 0
    data, weight, result = (tensor.fact.shape for tensor in (*node.inputs[:2], node.outputs[0]))
    if not (data and weight and result):
        return 0
    if node.op.startswith("Conv"):
        return volume(result if node.op == "Conv" else data) * volume(weight[1:])
    return volume(result) * guess(data[0 if node.attributes.get("transA") else -1])
