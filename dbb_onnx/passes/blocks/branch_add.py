"""Transform II: `conv(x; A) + conv(x; B) = conv(x; A + B)`. A bare `x` is a Conv whose weight is one."""

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Affine, Form
from dbb_onnx.algebra.kernel import widened
from dbb_onnx.graph import REALS, RESHAPES, Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.axes import reduced_axes
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def branches(node: Node, output: Tensor) -> LinearOp | None:
    data = [tensor for tensor in node.operands if tensor.fact.constant is None]
    if len(data) < 2:
        return None
    affines = [Affine.of(None, widened(tensor.value())) for tensor in node.operands if tensor.fact.constant]
    if node.op == "Mean":
        affines.append(Affine.of(np.array(1 / node.arity), None))
    return LinearOp(data, _minus if node.op == "Sub" else Form.plus, sweeps=node.arity - 1, afterwards=affines)


def _minus(left: Form, right: Form) -> Form:
    return left.plus(right.scaled(np.full(right.channels, -1.0)))


def unstack(node: Node, graph: Graph) -> Rewrite | None:
    """A sum or mean over a stack of tensors is their sum or mean."""
    stack, result = node.inputs[0].producer, node.outputs[0]
    if not (stack and stack.op == "Concat" and node.inputs[0].fact.shape and result.fact.dtype in REALS):
        return None
    axis = stack.attributes["axis"] % len(node.inputs[0].fact.dims)
    views = [view for tensor in stack.inputs if (view := tensor.producer) and view.op in RESHAPES]
    if (
        len(views) < stack.arity
        or reduced_axes(node) != {axis}
        or any(view.outputs[0].fact.shape is None for view in views)
    ):
        return None
    for view in views:
        dims = view.outputs[0].fact.dims
        if dims[axis] != 1 or view.inputs[0].fact.shape != dims[:axis] + dims[axis + 1 :]:
            return None
    build = Builder(graph, result, [*dict.fromkeys(views), stack, node])
    terms = [view.inputs[0].name for view in views]
    total = build.node("Sum", *terms) if node.op == "ReduceSum" else _mean(build, terms)
    return build.finish(build.with_axes("Unsqueeze", total, [axis]) if node.attributes.get("keepdims", 1) else total)


def _mean(build: Builder, terms: list[str]) -> str:
    """onnxruntime has no Mean on CUDA. In float16 the terms are scaled first, as their sum could overflow."""
    share = build.weight("share", np.array(1 / len(terms)))
    if build.tensor.fact.dtype == TensorProto.FLOAT16:
        return build.node("Sum", *(build.node("Mul", term, share) for term in terms))
    return build.node("Mul", build.node("Sum", *terms), share)


PASS = Pass(
    "branch-add",
    "Add the kernels of branches that meet in Add, Sub, Sum or Mean (transform II)",
    "branches added",
    transform="II",
    rules=dict.fromkeys(("Add", "Sub", "Sum", "Mean"), branches),
    rewriters=dict.fromkeys(("ReduceSum", "ReduceMean"), unstack),
)
