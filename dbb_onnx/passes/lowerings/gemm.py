"""MatMul and Add as one Gemm on a matrix of rows, which spares a pass over the result.

onnxruntime does this by itself only where all sizes are fixed.
"""

from onnx import TensorProto

from dbb_onnx.algebra.size import Size
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.operators import POINTWISE
from dbb_onnx.graph.shapes import RESHAPES
from dbb_onnx.passes.base import Pass

MOST_NODES = 32


def as_gemm(node: Node, graph: Graph) -> Rewrite | None:
    data = node.inputs[0]
    if not _bias_of(node) or len(data.fact.shape or ()) < 3 or _symbolic_sizes(data) != 1 or graph.memo(_has_qkv):
        return None
    nodes = _on_the_same_rows(node)
    before = [data.producer] if data.producer and _is_view(data.producer) else []
    made = [each.outputs[0] for each in nodes]
    ends = [tensor for tensor in made if tensor.protected or not set(nodes).issuperset(tensor.readers)]
    after = {end: view for end in ends if (view := end.only_reader) and _is_view(view) and view.inputs[0] is end}
    if not ends or any(_symbolic_sizes(end) != 1 for end in ends):
        return None

    build = Builder(graph, ends[-1], [*before, *nodes, *after.values()])
    source = before[0].inputs[0] if before else data
    rows = {data.name: build.node("Reshape", source.name, build.indices("shape", [-1, node.inputs[1].fact.dims[0]]))}
    for each in nodes:
        first, result = each.inputs[0], each.outputs[0]
        if each.op == "MatMul" and (bias := _bias_of(each)):
            rows[result.readers[0].outputs[0].name] = build.node(
                "Gemm", rows[first.name], each.inputs[1].name, bias.name
            )
        elif result.name not in rows:
            rows[result.name] = build.again(each, rows)
    results = {}
    for end in ends:
        result = after[end].outputs[0] if end in after else end
        shape = [-1 if isinstance(dim, Size) else dim for dim in result.fact.dims]
        results[result] = build.node("Reshape", rows[end.name], build.indices("shape", shape))
    return build.finish(results, channel_axis=None)


def _bias_of(product: Node) -> Tensor | None:
    """Of a MatMul by a stored matrix, whose result goes to an Add of a vector and nowhere else."""
    weight, result = product.inputs[1].fact, product.outputs[0]
    is_real = weight.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
    if not (weight.constant and is_real and len(weight.dims) == 2 and weight.elements and result.is_data):
        return None
    operands = add.inputs if (add := result.only_reader) and add.op == "Add" and _is_plain(add) else ()
    return next((each for each in operands if each.fact.constant and each.fact.shape == weight.dims[1:]), None)


def _on_the_same_rows(first: Node) -> list[Node]:
    """With the activations and layers that follow, as in a transformer's MLP, so that they share two Reshapes."""
    nodes, made = [first], {first.outputs[0]}
    for node in nodes:
        for reader in node.outputs[0].readers if len(nodes) < MOST_NODES or node.op == "MatMul" else ():
            others = [tensor for tensor in reader.inputs if tensor.name and tensor not in made]
            if reader.op == "MatMul":
                fits = bool(_bias_of(reader))
            else:
                fits = reader.op in POINTWISE and all(t.fact.constant and len(t.fact.dims) < 2 for t in others)
            if fits and _is_plain(reader) and reader.outputs[0] not in made:
                nodes.append(reader)
                made.add(reader.outputs[0])
    return nodes


def _is_plain(node: Node) -> bool:
    return not (node.obstacle or node.in_call)


def _is_view(node: Node) -> bool:
    return node.op in RESHAPES and _is_plain(node) and _symbolic_sizes(node.outputs[0]) == 1


def _symbolic_sizes(tensor: Tensor) -> int | None:
    """A Reshape can work out one of them, unless another size is zero."""
    shape = tensor.fact.shape
    return None if shape is None or 0 in shape else sum(isinstance(dim, Size) for dim in shape)


def _has_qkv(graph: Graph) -> bool:
    """onnxruntime fuses attention with three separate projections, but only if its layers are MatMuls."""
    inputs = {node.inputs[0] for node in graph.nodes if node.op == "MatMul"}
    return any(sum(reader.op == "MatMul" for reader in tensor.readers) >= 3 for tensor in inputs)


PASS = Pass(
    "gemm",
    "Write MatMul and Add as one Gemm, where that takes no more nodes",
    rewriters={"MatMul": as_gemm},
    tidies=True,
    beyond_blocks=True,
)
