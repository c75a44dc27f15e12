"""`(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias = LayerNormalization(x, scale, bias)`."""

import numpy as np

from dbb_onnx.algebra import guess, is_static
from dbb_onnx.graph import COMMON_REALS, Builder, Graph, Node, Number, Op, Pattern, Rewrite, match, matched_nodes
from dbb_onnx.graph.axes import reduced_axes
from dbb_onnx.passes.base import Pass

x, epsilon = Pattern(), Number()
mean = Op("ReduceMean", x, ...)
centred = Op("Sub", x, mean)
variance = Op("ReduceMean", Op("Pow", centred, 2) | centred * centred, ...)
deviation = Op("Sqrt", variance + epsilon)
NORMAL = centred / deviation | centred * Op("Div", 1, deviation)


def layer_norm(node: Node, graph: Graph) -> Rewrite | None:
    result = node.outputs[0]
    found = match(NORMAL, result) if graph.context.opset >= 17 and result.fact.dtype in COMMON_REALS else None
    if not found or not (axes := reduced_axes(found[mean])):
        return None
    dims, nodes = result.fact.dims, matched_nodes(found)
    shape, is_trailing = dims[min(axes) :], axes == set(range(min(axes), len(dims)))
    agree = all(
        reduced_axes(found[each]) == axes and found[each].attributes.get("keepdims", 1) for each in (mean, variance)
    )
    if not (agree and is_trailing and is_static(shape)):
        return None
    affine = {"Mul": np.ones((), result.fact.numpy_type)}
    for op in ("Mul", "Add"):
        if (last := nodes[-1].outputs[0].only_reader) and last.op == op and last.outputs[0].fact.shape == dims:
            other = next(tensor for tensor in last.inputs if tensor is not nodes[-1].outputs[0])
            if other.fact.constant and set(other.fact.dims[: -len(shape)]) <= {1}:
                affine[op] = other.value().reshape(other.value().shape[-len(shape) :])
                nodes.append(last)
    build = Builder(graph, nodes[-1].outputs[0], nodes)
    weights = [build.constant("weight", np.broadcast_to(each, [*map(guess, shape)])) for each in affine.values()]
    settings = {"axis": -len(shape), "epsilon": found[epsilon]}
    return build.finish(build.node("LayerNormalization", found[x].name, *weights, **settings))


PASS = Pass(
    "layer-norm",
    "Write a spelled-out LayerNorm as LayerNormalization, from opset 17",
    "LayerNorm written as one node",
    rewriters=dict.fromkeys(("Div", "Mul"), layer_norm),
    beyond_blocks=True,
)
