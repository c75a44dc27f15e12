"""From opset 6 to 7, where broadcasting changed. onnx's converter needs fixed sizes for that, and misplaces axes."""

from onnx import GraphProto, ModelProto, NodeProto, helper, shape_inference

from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Context
from dbb_onnx.graph.operators import BROADCASTING

GONE = ("broadcast", "is_test", "output_sequence", "consumed_inputs")


def to_seventh(model: ModelProto) -> ModelProto:
    result, ranks = shape_inference.infer_shapes(model), dict[str, int]()
    graphs = [graph for graph in protos.graphs_in(result.graph) if isinstance(graph, GraphProto)]
    for graph in graphs:
        declared = ((value.name, value.type.tensor_type) for value in (*graph.input, *graph.output, *graph.value_info))
        ranks |= {name: len(kind.shape.dim) for name, kind in declared if kind.HasField("shape")}
        ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    context = Context(result, Storage())
    for graph in reversed(graphs):
        nodes = [each for node in graph.node for each in _aligned(node, ranks, context)]
        del graph.node[:]
        graph.node.extend(nodes)
    next(each for each in result.opset_import if each.domain in protos.STANDARD_DOMAINS).version = 7
    return result


def _aligned(node: NodeProto, ranks: dict[str, int], context: Context) -> list[NodeProto]:
    """A second operand started at `axis`, and a PRelu's list of slopes at the channels. Now they end at the last."""
    if node.domain:
        return [node]
    axis = next((each.i for each in node.attribute if each.name == "axis" and node.op_type in BROADCASTING), None)
    kept = [each for each in node.attribute if each.name not in (*GONE, *["axis"] * (axis is not None))]
    del node.attribute[:]
    node.attribute.extend(kept)
    axis = 1 if node.op_type == "PRelu" and ranks.get(node.input[1]) == 1 else axis
    if axis is None:
        return [node]
    if not ranks.keys() >= set(node.input):
        raise InputError(f"Cannot convert '{node.output[0]}' from opset 6, as its rank is unknown; export it again.")
    whole, own = (ranks[name] for name in node.input)
    if not own or not (axes := list(range(own, whole - axis % whole))):
        return [node]
    source, node.input[1] = node.input[1], context.fresh_name(f"{node.input[1]}_aligned")
    return [helper.make_node("Unsqueeze", [source], [node.input[1]], axes=axes), node]
