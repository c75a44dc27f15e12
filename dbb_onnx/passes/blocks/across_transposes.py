"""A Transpose changes where the channels are and nothing else, so blocks merge through it."""

from dbb_onnx.graph import Node, Tensor
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def permutation(node: Node) -> list[int]:
    return node.attributes.get("perm") or list(range(len(node.inputs[0].fact.dims)))[::-1]


def transpose(node: Node, output: Tensor) -> LinearOp | None:
    axes = list(range(len(output.fact.dims)))
    perm = node.attributes.get("perm") or axes[::-1]
    return LinearOp(node.operands, lambda form: form.transposed(perm), perm=perm) if sorted(perm) == axes else None


PASS = Pass("transpose", "Merge through the Transposes of a channels-last graph", rules={"Transpose": transpose})
