"""Count what a graph holds."""

from collections import Counter
from collections.abc import Set

from dbb_onnx.algebra import volume
from dbb_onnx.algebra.size import newest_unknown
from dbb_onnx.explain.captions import kernel_size
from dbb_onnx.graph import FILTER_OPS, REALS, Graph, Tensor
from dbb_onnx.graph.constants import is_random
from dbb_onnx.graph.work import multiply_adds
from dbb_onnx.report.record import Counts


def count(graph: Graph) -> Counts:
    """A graph and its subgraphs."""
    graphs = graph.with_subgraphs()
    nodes = [node for each in graphs for node in each.nodes]
    tensors = [tensor for each in graphs for tensor in each.tensors.values()]
    stored = [t for t in tensors if t.stored is not None or (t.producer and t.producer.op == "Constant")]
    facts = {tensor.fact for tensor in tensors if tensor.stored is None}
    # A mere guess at a size must not stop a check.
    shapes = [fact.shape or () for fact in facts if fact.constant is None and not newest_unknown(fact.shape or ())]
    filters = [node for node in nodes if node.op in FILTER_OPS and node.arity > 1]
    convs = [node for node in filters if node.op.startswith("Conv")]
    return Counts(
        nodes=len(nodes),
        convs=len(convs),
        parameters=sum(volume(tensor.fact.shape or ()) for tensor in stored if tensor.fact.dtype in REALS),
        multiply_adds=sum(map(multiply_adds, filters)),
        operators={node.kind for node in nodes},
        operator_counts=dict(sorted(Counter(node.kind for node in nodes).items())),
        kernels=set(map(kernel_size, convs)),
        random={node.kind for node in nodes if is_random(node)},
        types={fact.dtype for fact in facts},
        output_types=_output_types(graph, REALS & {fact.dtype for fact in facts}),
        fixed_outputs={value.name for value in graph.proto.output if not graph.tensors[value.name].is_data},
        largest_tensor=max(map(volume, shapes), default=0),
    )


def _output_types(graph: Graph, reals: Set[int]) -> dict[str, set[int]]:
    """The real types of the data on the way to each output."""
    if len(reals) < 2:
        return {value.name: set(reals) for value in graph.proto.output}
    found: dict[Tensor, set[int]] = {}

    def of(tensor: Tensor) -> set[int]:
        return found.get(tensor, set()) | (REALS & {tensor.fact.dtype} if tensor.is_data else set())

    for node in graph.nodes:
        inner = (types for body in graph.bodies(node) for types in _output_types(body, reals).values())
        types = set[int]().union(*map(of, node.inputs), *inner)
        found |= {tensor: types for tensor in node.outputs if tensor.is_data}
    return {value.name: of(graph.tensors[value.name]) for value in graph.proto.output}
