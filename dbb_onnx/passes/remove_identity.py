"""Remove nodes that pass their input on unchanged, such as a Cast to the same type or Dropout outside training."""

from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.graph.view import Graph
from dbb_onnx.passes.base import Link, Pass


def _unchanged(node: Node) -> Tensor | None:
    """The earlier tensor that a node's result is equal to."""
    if node.op in (*RESHAPES, "Expand"):
        source, shape = node.inputs[0], node.outputs[0].fact.shape
        maker = source.producer
        if (
            node.op != "Expand"
            and maker
            and maker.op in RESHAPES
            and source.fact.shape != shape
            and not source.protected
        ):
            source = maker.inputs[0]  # there and back
        return source if shape is not None and source.fact.shape == shape else None
    return node.inputs[0] if _passes_on(node) else None


def _passes_on(node: Node) -> bool:
    if node.op == "Cast":
        return bool(node.inputs[0].fact.dtype == node.attributes.get("to"))
    if node.op == "Dropout":
        training = node.operand(2)
        is_off = training is None or (training.fact.constant is not None and not training.value().any())
        return is_off and not any(mask.is_needed for mask in node.outputs[1:])
    return node.op == "Identity" or (node.op in ("Concat", "Sum") and node.arity == 1)


def identity(node: Node, output: Tensor) -> Link | None:
    return Link(node.inputs[:1], lambda form: form, sweeps=0) if _unchanged(node) is node.inputs[0] else None


def remove_identities(graph: Graph) -> int:
    unread = []
    for node in graph.nodes:
        if node.in_call or not node.inputs or not (source := _unchanged(node)):
            continue
        result = node.outputs[0]
        if not result.protected and result.readers and _can_rename(result):
            graph.reroute(result, source)
            unread.append(result)
        elif (
            result.protected
            and not source.protected
            and _can_rename(source)
            and source.is_data
            and source.producer
            and not source.producer.in_call
        ):
            # The name of the result has to stay, so the node before takes it over.
            graph.swap_producers(source, result)
            graph.reroute(source, result)
            unread.append(source)
    graph.prune(unread)
    return len(unread)


def _can_rename(tensor: Tensor) -> bool:
    """Subgraphs and function calls refer to it by name."""
    return not any(node.in_call or tensor in node.inputs[node.arity :] for node in tensor.readers)


PASS = Pass(
    "remove-identity",
    "Remove nodes that change nothing",
    rules=dict.fromkeys(("Identity", "Cast", "Dropout", "Reshape", "Expand", "Concat", "Sum"), identity),
    tidy=remove_identities,
)
