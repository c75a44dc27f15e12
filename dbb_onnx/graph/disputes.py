"""Where folding could stop a model from loading.

A runtime infers shapes with ONNX's rules as it loads a model, in every branch, and refuses what does not fit. Sizes
that are computed hide from it a node that is invalid, or whose shape those rules get wrong. They must stay hidden.
"""

from collections.abc import Iterator

from dbb_onnx.files import protos
from dbb_onnx.graph.control_flow import may_run
from dbb_onnx.graph.facts import REALS
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph


def would_reveal(graph: Graph, rewrite: Rewrite) -> bool:
    """Whether a rewrite could tell ONNX's inference something that it must not learn."""
    if graph.memo(held).isdisjoint(rewrite.results):
        return False
    return any(
        node.has_bodies or any(map(_is_computed_size, (*node.inputs, *node.outputs))) for node in rewrite.replaced
    )


def _is_computed_size(tensor: Tensor) -> bool:
    is_weight = tensor.fact.dtype in REALS and len(tensor.fact.shape or ()) > 1
    return tensor.is_computed and not tensor.is_data and not is_weight


def held(graph: Graph) -> set[Tensor]:
    """The tensors that follow from a disputed node, and all that those are computed from."""
    if graph.outer and graph.owner and not graph.outer.memo(held).isdisjoint(graph.owner.outputs):
        return set(graph.tensors.values())
    found: set[Tensor] = set()
    read_in_vain: list[Tensor] = []
    for node in graph.nodes:
        bodies = graph.bodies(node)
        follows = found and not found.isdisjoint(node.inputs)
        if follows or node.is_disputed or (bodies and any(map(_has_dispute, may_run(node, bodies)))):
            found.update(node.outputs)
        elif any(map(_has_dispute, bodies)):  # the If itself may go, and takes the trouble with it
            read_in_vain += node.inputs
        read_in_vain += (
            [graph.tensors[name] for name in _stored_within(node) if name in graph.tensors] if bodies else ()
        )
    found.update(read_in_vain)
    for node in reversed(graph.nodes) if found else ():
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _stored_within(node: Node) -> Iterator[str]:
    """If an outer tensor has such a name too, ONNX holds the two shapes against each other."""
    graphs = (graph for body in protos.bodies(node.proto) for graph in protos.graphs_in(body))
    return (tensor.name for graph in graphs for tensor in getattr(graph, "initializer", ()))


def _has_dispute(graph: Graph) -> bool:
    return any(node.is_disputed or any(map(_has_dispute, graph.bodies(node))) for node in graph.nodes)
