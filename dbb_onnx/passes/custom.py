"""Users' own rewrites: a function that is shown each node, and may add other nodes to compute its first output."""

from collections.abc import Callable
from typing import TypeAlias

from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import ANY_NODE, Pass

UserRewrite: TypeAlias = Callable[[Node, Builder], object]
DEEPEST_REGION = 16  # nodes between a rewritten node and a tensor that its replacement reads


def as_pass(function: UserRewrite) -> Pass:
    name = getattr(function, "__name__", type(function).__name__)

    def rewriter(node: Node, graph: Graph) -> Rewrite | None:
        if not (node.outputs and node.outputs[0].is_needed):
            return None
        build = Builder(graph, node.outputs[0], [node])
        function(node, build)
        if not build.nodes:
            return None
        rewrite = build.finish(channel_axis=1)
        rewrite.replaced, rewrite.author = _region(node, rewrite), f"'{name}'"
        return rewrite

    return Pass(name, "A user's rewrite", rewriters={ANY_NODE: rewriter})


def _region(node: Node, rewrite: Rewrite) -> list[Node]:
    """The node, and those between it and the tensors that its replacement reads."""
    read = dict.fromkeys(rewrite.reads)
    seen: dict[Tensor, bool] = {}
    region: dict[Node, None] = {}

    def comes_from_read(tensor: Tensor, depth: int) -> bool:
        if tensor not in seen:
            maker = tensor.producer if tensor not in read and depth < DEEPEST_REGION else None
            is_between = maker is not None and sum(comes_from_read(each, depth + 1) for each in maker.inputs) > 0
            region.update({maker: None} if maker and is_between else {})
            seen[tensor] = is_between or tensor in read
        return seen[tensor]

    for tensor in node.inputs:
        comes_from_read(tensor, 0)
    for tensor in (tensor for tensor in read if tensor.producer and tensor not in seen):
        raise ValueError(f"The replacement for '{node.label}' reads '{tensor.name}', which does not lead to that node.")
    return [*region, node]
