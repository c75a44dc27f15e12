"""What an alternative is made of."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.passes.base import ANY_NODE, Pass

Site: TypeAlias = list[Node]  # nodes that are rewritten together, in order


class Local(NamedTuple):
    """Another way to compute some places in a graph. Each is timed by itself, in each variant."""

    name: str
    sites: Callable[[Graph], Iterable[Site]]
    variants: Callable[[Site], Sequence[Any]]  # those worth timing, the likeliest first
    write: Callable[[Builder, Any], Rewrite]  # for the nodes that the builder replaces

    def as_pass(self, choose: Callable[[Site], Any]) -> Pass:
        """`choose` gives a site's variant, or None to leave it."""

        def write(build: Builder) -> Rewrite | None:
            variant = choose([*build.replaced])
            return None if variant is None else self.write(build, variant)

        return by_site(self.name, self.sites, write)


def by_site(name: str, sites: Callable[[Graph], Iterable[Site]], write: Callable[[Builder], Rewrite | None]) -> Pass:
    def by_last_node(graph: Graph) -> dict[Node, Site]:
        return {site[-1]: site for site in sites(graph)}

    def rewriter(node: Node, graph: Graph) -> Rewrite | None:
        site = graph.memo(by_last_node).get(node)
        return write(Builder(graph, node.outputs[0], site)) if site else None

    return Pass(name, "", rewriters={ANY_NODE: rewriter})
