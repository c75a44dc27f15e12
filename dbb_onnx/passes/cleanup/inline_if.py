"""An If whose condition is known is the nodes of one branch."""

from dbb_onnx.files import protos
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.control_flow import taken_branch
from dbb_onnx.passes.base import Pass


def inline(node: Node, graph: Graph) -> Rewrite | None:
    if (taken := taken_branch(node)) is None:
        return None
    branch, fresh_name = graph.bodies(node)[taken], graph.context.fresh_name
    proto = branch.proto
    own = [tensor for tensor in branch.tensors.values() if tensor.producer or tensor.stored is not None]
    # A tensor that is kept by name may occur in both branches, so it stays where it is.
    if (
        proto.sparse_initializer
        or len(proto.output) != len(node.outputs)
        or any(t.name in graph.context.keep for t in own)
    ):
        return None
    names = {tensor.name: fresh_name(tensor.name) for tensor in own}
    build = Builder(graph, node.outputs[0], [node])
    for tensor in (tensor for tensor in own if tensor.stored is not None):
        build.adopt(names[tensor.name], tensor)
    for inner in protos.renamed((each.current_proto() for each in branch.nodes), lambda name: names.get(name, name)):
        inner.name = inner.name and fresh_name(inner.name)
        build.add(inner, is_named=True)
    results = zip(node.outputs, proto.output, strict=True)
    return build.finish({old: names.get(new.name, new.name) for old, new in results if old.name})


PASS = Pass(
    "inline-if",
    "Replace an If whose condition is known by its branch",
    "Ifs decided",
    rewriters={"If": inline},
    tidies=True,
    beyond_blocks=True,
)
