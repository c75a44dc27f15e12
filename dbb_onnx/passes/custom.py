"""Users' own rewrites: a function that is shown each node, and may add other nodes to compute its first output."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.passes.base import Pass

UserRewrite: TypeAlias = Callable[[Node, Builder], object]
DEEPEST_REGION = 16  # nodes between a rewritten node and a tensor that its replacement reads


def as_pass(function: UserRewrite) -> Pass:
    name = getattr(function, "__name__", type(function).__name__)

    def propose(graph: Graph) -> Iterator[Rewrite]:
        for node in (node for node in graph.nodes if node.outputs and node.outputs[0].is_needed):
            build = Builder(graph, node.outputs[0], [node])
            try:
                function(node, build)
            except Exception as error:
                error.add_note(f"Raised by the rewrite '{name}' at node '{node.label}'.")
                raise
            if not build.is_empty:
                rewrite = build.finish()
                rewrite.replaced, rewrite.author = _region(graph, node, rewrite), f"'{name}'"
                yield rewrite

    return Pass(name, "A user's rewrite", propose=propose)


def _region(graph: Graph, node: Node, rewrite: Rewrite) -> list[Node]:
    """The node, and those between it and the tensors that its replacement reads."""
    made = {*rewrite.constants, *(proto.output[0] for proto in rewrite.nodes[:-1]), ""}
    read = {name for proto in rewrite.nodes for name in proto.input} - made
    seen: dict[Tensor, bool] = {}
    region: dict[Node, None] = {}

    def comes_from_read(tensor: Tensor, depth: int) -> bool:
        if tensor not in seen:
            maker = tensor.producer if tensor.name not in read and depth < DEEPEST_REGION else None
            is_between = maker is not None and sum(comes_from_read(each, depth + 1) for each in maker.inputs) > 0
            region.update({maker: None} if maker and is_between else {})
            seen[tensor] = is_between or tensor.name in read
        return seen[tensor]

    for tensor in node.inputs:
        comes_from_read(tensor, 0)
    for name in sorted(read):
        if name not in graph.tensors or (graph.tensors[name] not in seen and graph.tensors[name].producer):
            raise ValueError(f"The replacement for '{node.label}' reads '{name}', which does not lead to that node.")
    return [*region, node]
