"""Find the nodes of patterns that runtimes replace by one kernel: GELU, SiLU, HardSwish, LayerNorm and their kin.

Folding one of their constants into a Conv would save a node and hide the pattern, which is slower.
"""

import math
from contextlib import suppress

from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph

POINTWISE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Cast", "Clip", "Erf", "Tanh", "Softplus", "Sigmoid", "HardSigmoid"),
        *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "HardSwish", "Swish"),
        *("Softsign", "ThresholdedRelu", "Abs", "Exp", "Max", "Min"),
    }
)
LARGEST_GATE = 12  # nodes; GELU through Tanh has nine
CLOSING_FACTORS = (1 / 2, 1 / 6)  # GELU's and HardSwish's


def fused_nodes(graph: Graph) -> set[Node]:
    order = {node: index for index, node in enumerate(graph.nodes)}
    fused: set[Node] = set()
    for node in graph.nodes:
        if node.op in ("Mul", "Div") and node.arity == 2 and all(tensor.is_data for tensor in node.inputs):
            fused.update(_gate(node, order) or _norm_affine(node))
    return fused


def scalar(tensor: Tensor) -> float | None:
    with suppress(Refusal):
        if tensor.fact.constant and tensor.fact.elements == 1:
            return float(tensor.value().item())
    return None


def _gate(product: Node, order: dict[Node, int]) -> list[Node]:
    """The nodes of `f(x) * g(x)`, where f and g are made of pointwise operators and scalars."""
    nodes, frontier = [product], set(product.inputs)
    while len(frontier) > 1:
        latest = max(frontier, key=lambda tensor: order.get(tensor.producer, -1))  # type: ignore[arg-type]
        node = latest.producer
        if node is None or node.op not in POINTWISE or len(nodes) > LARGEST_GATE:
            return []
        if any(tensor.fact.constant and tensor.fact.elements > 1 for tensor in node.inputs):
            return []
        nodes.append(node)
        frontier = frontier - {latest} | {tensor for tensor in node.inputs if tensor.is_data}
    closing = product.outputs[0].only_reader
    if closing and closing.op in ("Mul", "Div"):
        for value in filter(None, map(scalar, closing.inputs)):
            factor = value if closing.op == "Mul" else 1 / value
            if any(math.isclose(factor, known, rel_tol=5e-3) for known in CLOSING_FACTORS):
                nodes.append(closing)
    return nodes


def _norm_affine(node: Node) -> list[Node]:
    """The scale and shift that follow a division by a standard deviation."""
    makers = [tensor.producer for tensor in node.inputs if tensor.producer]
    makers += [
        maker.inputs[-1].producer for maker in makers if maker.op in ("Reciprocal", "Div") and maker.inputs[-1].producer
    ]
    nodes = [node]
    if any(maker.op == "Sqrt" for maker in makers):
        for op in ("Cast", "Mul", "Add"):
            reader = nodes[-1].outputs[0].only_reader
            if reader and reader.op == op and sum(tensor.is_data for tensor in reader.inputs) == 1:
                nodes.append(reader)
    return nodes[1:]
