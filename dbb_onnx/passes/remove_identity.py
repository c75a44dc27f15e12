"""Remove nodes that pass their input on unchanged, such as a Cast to the same type or Dropout outside training."""

from dbb_onnx.algebra.size import Shape
from dbb_onnx.graph.constants import is_random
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
    if node.op == "CastLike":
        return node.inputs[0].fact.dtype == node.inputs[1].fact.dtype != 0
    if node.op == "Cast":
        return bool(node.inputs[0].fact.dtype == node.attributes.get("to"))
    if node.op == "Dropout":
        return not is_random(node) and not any(mask.is_needed for mask in node.outputs[1:])
    return node.op == "Identity" or (node.op in ("Concat", "Sum") and node.arity == 1)


def identity(node: Node, output: Tensor) -> Link | None:
    return Link(node.inputs[:1], lambda form: form, sweeps=0) if _unchanged(node) is node.inputs[0] else None


def remove_identities(graph: Graph) -> int:
    unread = []
    views: dict[tuple[Tensor, Shape | None], Tensor] = {}
    for node in graph.nodes:
        if node.in_call or not node.inputs or not node.outputs:
            continue
        source, result = _unchanged(node), node.outputs[0]
        if not source and node.op in RESHAPES and result.fact.shape:  # the same Reshape twice
            source = views.setdefault((node.inputs[0], result.fact.shape), result)
        if source is None or source is result:
            continue
        if not result.protected and result.readers and _can_rename(result):
            graph.reroute(result, source)
            unread.append(result)
        elif result.protected and _can_give_up_name(source) and result.name not in graph.inner_names:
            # The name of the result has to stay, so the node before takes it over.
            graph.swap_producers(source, result)
            graph.reroute(source, result)
            unread.append(source)
            views.clear()
    graph.prune(unread)
    return len(unread)


def _can_give_up_name(tensor: Tensor) -> bool:
    is_free = tensor.is_data and not tensor.protected and _can_rename(tensor)
    return is_free and tensor.producer is not None and not tensor.producer.in_call


def _can_rename(tensor: Tensor) -> bool:
    """Subgraphs and function calls refer to it by name."""
    return not any(node.in_call or tensor in node.inputs[node.arity :] for node in tensor.readers)


PASS = Pass(
    "remove-identity",
    "Remove nodes that change nothing",
    rules=dict.fromkeys(("Identity", "Cast", "CastLike", "Dropout", "Reshape", "Expand", "Concat", "Sum"), identity),
    tidy=remove_identities,
)
