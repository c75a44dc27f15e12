"""Count what a graph holds."""

from collections import Counter

from dbb_onnx.algebra import guess, volume
from dbb_onnx.algebra.size import newest_unknown
from dbb_onnx.explain.captions import kernel_size
from dbb_onnx.graph import FILTER_OPS, REALS, Graph, Node
from dbb_onnx.graph.constants import is_random
from dbb_onnx.report.record import Counts


def count(graph: Graph, counts: Counts | None = None) -> Counts:
    """A graph and its subgraphs."""
    counts = counts or Counts()
    if graph.outer is None:
        counts.fixed_outputs = {value.name for value in graph.proto.output if not graph.tensors[value.name].is_data}
    counts.nodes += len(graph.nodes)
    counts.operators.update(node.kind for node in graph.nodes)
    by_operator = Counter(counts.operator_counts) + Counter(node.kind for node in graph.nodes)
    counts.operator_counts = dict(sorted(by_operator.items()))
    counts.random.update(node.kind for node in graph.nodes if is_random(node))
    stored = [tensor for tensor in graph.tensors.values() if tensor.stored is not None]
    for fact in {tensor.fact for tensor in graph.tensors.values() if tensor.stored is None}:
        counts.types.add(fact.dtype)
        if fact.constant is None and not newest_unknown(fact.shape or ()):  # a mere guess must not stop a check
            counts.largest_tensor = max(counts.largest_tensor, volume(fact.shape or ()))
    for node in graph.nodes:
        if node.op == "Constant":
            stored += node.outputs
        elif node.op in FILTER_OPS and node.arity > 1:
            counts.multiply_adds += multiply_adds(node)
            if node.op.startswith("Conv"):
                counts.convs += 1
                counts.kernels.add(kernel_size(node))
    counts.parameters += sum(volume(tensor.fact.shape or ()) for tensor in stored if tensor.fact.dtype in REALS)
    for node in graph.nodes:
        for body in graph.bodies(node):
            count(body, counts)
    return counts


def multiply_adds(node: Node) -> int:
    if node.op not in FILTER_OPS:
        return 0
    data, weight, result = (tensor.fact.shape for tensor in (*node.inputs[:2], node.outputs[0]))
    if not (data and weight and result):
        return 0
    if node.op.startswith("Conv"):
        return volume(result if node.op == "Conv" else data) * volume(weight[1:])
    return volume(result) * guess(data[0 if node.attributes.get("transA") else -1])
