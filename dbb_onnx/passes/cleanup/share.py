"""Equal constants are stored once, and a node that repeats an earlier one gives way to it."""

from collections.abc import Hashable

from dbb_onnx.graph import RESHAPES, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.constants import has_effects
from dbb_onnx.passes.base import ANY_NODE, INITIALIZER, Pass


def share_constant(node: Node, graph: Graph) -> Rewrite | None:
    (constant,) = node.outputs
    if not constant.fact.constant or constant.protected or (first := graph.first_equal(constant)) is constant:
        return None
    return Rewrite({constant: first}, [node]) if graph.can_hand_over(constant, first) else None


def _firsts(graph: Graph) -> dict[Hashable, Node]:
    return {}


def share_work(node: Node, graph: Graph) -> Rewrite | None:
    # Runtimes find a quantized layer by a DequantizeLinear that only it reads.
    if not node.inputs or node.op == "DequantizeLinear" or has_effects(node):
        return None
    firsts, key = graph.memo(_firsts), _key(node)
    first = firsts[key] = firsts[key] if key in firsts and firsts[key].is_attached else node
    if first is node:
        return None
    results = {old: new for old, new in zip(node.outputs, first.outputs, strict=True) if old.is_needed}
    if results and all(new.name and graph.can_hand_over(old, new) for old, new in results.items()):
        return Rewrite(results, [first, node])
    return None


def _key(node: Node) -> Hashable:
    """Equal for nodes whose results are."""
    result = node.outputs[0].fact
    if result.sizes is not None:
        return result.dtype, result.shape, *result.sizes.flat
    if node.op in RESHAPES and result.shape is not None:
        return node.inputs[0], result.shape
    operands = [_identity(tensor) for tensor in node.inputs]
    attributes = frozenset(attribute.SerializeToString() for attribute in node.proto.attribute)
    outputs = tuple(bool(tensor.name) for tensor in node.outputs)
    return node.op, attributes, outputs, frozenset(operands) if node.op in ("Add", "Mul") else tuple(operands)


def _identity(tensor: Tensor) -> Hashable:
    """Small constants count by their value, since they may be another graph's or a node's."""
    if tensor.stored is None and tensor.fact.constant and tensor.fact.elements <= 8:
        return tensor.fact.dtype, tensor.fact.shape, tensor.value().tobytes()
    return tensor if tensor.name else None


PASS = Pass(
    "share",
    "Store equal constants once, and do equal work once",
    "duplicates shared",
    rewriters={INITIALIZER: share_constant, ANY_NODE: share_work},
    tidies=True,
    beyond_blocks=True,
)
