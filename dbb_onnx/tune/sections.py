"""Sections: the nodes that an alternative rewrites together. How they are found, and how a pass rewrites them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Way, walk
from dbb_onnx.passes.base import ANY_NODE, Pass

Section: TypeAlias = list[Node]  # producers first


class Local(NamedTuple):
    """Another way to compute some sections of a graph. Each is timed by itself, in each variant."""

    name: str
    sections: Callable[[Graph], Iterable[Section]]
    variants: Callable[[Section], Sequence[Any]]  # those worth timing, the likeliest first
    write: Callable[[Builder, Any], Rewrite]  # for the nodes that the builder replaces

    def as_pass(self, choose: Callable[[Section], Any]) -> Pass:
        """`choose` gives a section's variant, or None to leave it."""

        def write(build: Builder) -> Rewrite | None:
            variant = choose([*build.replaced])
            return None if variant is None else self.write(build, variant)

        return by_section(self.name, self.sections, write)


def by_section(
    name: str, sections: Callable[[Graph], Iterable[Section]], write: Callable[[Builder], Rewrite | None]
) -> Pass:
    def by_last_node(graph: Graph) -> dict[Node, Section]:
        return {section[-1]: section for section in sections(graph)}

    def rewriter(node: Node, graph: Graph) -> Rewrite | None:
        section = graph.memo(by_last_node).get(node)
        return write(Builder(graph, node.outputs[0], section)) if section else None

    return Pass(name, "", rewriters={ANY_NODE: rewriter})


def connected(graph: Graph, is_core: Callable[[Node], bool], can_follow: Callable[[Node], bool]) -> Iterable[Section]:
    """Convs that work on tensors in another form, with the nodes between them that take any form."""
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if is_core(node) or (any(tensor.producer in members for tensor in node.inputs) and can_follow(node)):
            members[node] = None
    found: set[Node] = set()
    for node in (node for node in members if node not in found):
        found.update(section := walk(node.outputs[0], Way.BOTH, members.__contains__).nodes)
        yield section


def is_elementwise(node: Node) -> bool:
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    return node.op in ELEMENTWISE - {"Cast"} and all(tensor.fact.shape is not None for tensor in tensors)
