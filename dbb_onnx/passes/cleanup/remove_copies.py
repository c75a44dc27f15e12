"""Remove nodes that pass their input on unchanged, such as a Cast to the same type or Dropout outside training."""

from dataclasses import replace

from dbb_onnx.algebra import Move
from dbb_onnx.graph import RESHAPES, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.constants import is_random
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.cleanup.remove_neutral import passed_on, passes_finite_values


def _is_identity(node: Node) -> bool:
    data, result = node.inputs[0].fact, node.outputs[0].fact
    match node.op:
        case "Cast" | "CastLike":
            return data.dtype == (node.attributes.get("to") or node.inputs[-1].fact.dtype) != 0
        case "Dropout":
            return not is_random(node) and not any(mask.is_needed for mask in node.outputs[1:])
        case "Identity" | "Concat" | "Sum":
            return node.arity == 1
    return result.shape is not None and data.shape == result.shape


def identity(node: Node, output: Tensor) -> LinearOp | None:
    return LinearOp(node.inputs[:1], lambda form: form, sweeps=0) if _is_identity(node) else None


def neutral(node: Node, output: Tensor) -> LinearOp | None:
    """An operator that does nothing for its constants, such as a LeakyRelu of slope one."""
    if source := passed_on(node):
        return LinearOp([source], lambda form: form)
    if output.only_reader and passes_finite_values(node):  # so it goes only with a branch that merges
        return LinearOp(node.inputs[:1], lambda form: replace(form, moves=form.moves | {Move.ASSUME_FINITE}))
    return None


def remove(node: Node, graph: Graph) -> Rewrite | None:
    nodes, result = [node], node.outputs[0]
    if not _is_identity(node):
        maker = node.inputs[0].producer
        if not (node.op in RESHAPES and maker and maker.op in RESHAPES and result.fact.shape is not None):
            return None
        if maker.inputs[0].fact.shape != result.fact.shape:
            return None
        nodes = [maker, node]  # there and back
    source = nodes[0].inputs[0]
    return Rewrite({result: source}, nodes) if graph.can_hand_over(result, source) else None


OPS = ("Identity", "Cast", "CastLike", "Dropout", "Expand", "Concat", "Sum", *RESHAPES)
PASS = Pass(
    "remove-identity",
    "Remove nodes that change nothing",
    "nodes that do nothing removed",
    rules=dict.fromkeys(OPS, identity)
    | dict.fromkeys(("LeakyRelu", "PRelu", "Clip", "Pow", "Max", "Min", "MaxPool", "Tile", "Resize"), neutral),
    rewriters=dict.fromkeys(OPS, remove),
    tidies=True,
)
