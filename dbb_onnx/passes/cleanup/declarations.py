"""How a file states its constants and shapes. Neither changes what is computed."""

from onnx import TensorProto

from dbb_onnx.graph import Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import Pass


def store(node: Node, graph: Graph) -> Rewrite | None:
    (constant,) = node.outputs
    # Up to IR 3, an initializer has to be an input too.
    if constant.protected or constant.name in graph.inner_names or graph.context.model.ir_version <= 3:
        return None
    stored, value = Tensor("", constant.fact), node.attributes.get("value")
    stored.stored = value if isinstance(value, TensorProto) else constant.value() if constant.fact.constant else None
    return None if stored.stored is None else Rewrite({constant: stored}, [node])


STORE = Pass(
    "store-constants",
    "Turn Constant nodes into initializers",
    "Constants stored as initializers",
    rewriters={"Constant": store},
    tidies=True,
    beyond_blocks=True,
)
ANNOTATE = Pass("annotate-shapes", "Write the known shapes as value_info, for viewers", tidies=True, beyond_blocks=True)
