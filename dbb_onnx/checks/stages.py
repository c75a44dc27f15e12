"""Cut a model with large external weights into stages that run one after another.

A session gets its own copy of the weights and keeps every page that it has read, so only this bounds memory and disk.
"""

from collections.abc import Iterator

from onnx import ModelProto, TensorProto

from dbb_onnx.files.storage import Storage, byte_size, is_external
from dbb_onnx.graph import Graph, Node
from dbb_onnx.graph.excerpt import Excerpt
from dbb_onnx.graph.facts import READABLE

STAGE_BYTES = 1 << 28
WHOLE_BYTES = 3 * STAGE_BYTES  # stages are loaded anew for each run, which a model of a few is not worth
PASSABLE = READABLE - {TensorProto.BFLOAT16}  # between sessions, as NumPy arrays


def stages(model: ModelProto, storage: Storage, room: int = 1) -> list[ModelProto]:
    """Each reads inputs of the model and outputs of earlier stages. Together they give all the model's outputs."""
    if sum(byte_size(tensor) for tensor in model.graph.initializer if is_external(tensor)) <= room * WHOLE_BYTES:
        return [model]
    graph = Graph.of(model, storage)
    given = [graph.tensors[value.name] for value in model.graph.input]
    if model.graph.sparse_initializer or any(tensor.is_overridable or not tensor.fact.dtype for tensor in given):
        return [model]  # a stage takes only plain tensors
    return [_stage(graph, nodes, is_first=nodes[0] is graph.nodes[0]) for nodes in _runs(graph)] or [model]


def _runs(graph: Graph) -> Iterator[list[Node]]:
    run: list[Node] = []
    size, stuck_until = 0, -1  # no cut may cross a tensor that cannot be passed on
    position = {node: index for index, node in enumerate(graph.nodes)}
    for index, node in enumerate(graph.nodes):
        own = sum(byte_size(tensor.stored) for tensor in node.inputs if isinstance(tensor.stored, TensorProto))
        if size and size + own > STAGE_BYTES and index > stuck_until:
            yield run
            run, size = [], 0
        run.append(node)
        size += own
        for tensor in (tensor for tensor in node.outputs if tensor.fact.dtype not in PASSABLE):
            stuck_until = max([stuck_until, *(position[reader] for reader in tensor.readers)])
    if run:
        yield run


def _stage(graph: Graph, nodes: list[Node], is_first: bool) -> ModelProto:
    source, inside = graph.context.model, set(nodes)
    made = [t for node in nodes for t in node.outputs if t.protected or not inside.issuperset(t.readers)]
    if is_first:  # an output may be an input or a weight
        made += [tensor for value in source.graph.output if not (tensor := graph.tensors[value.name]).producer]
    stage = Excerpt.of(nodes, made).model(
        source.opset_import, {tensor.name: tensor for tensor in source.graph.initializer}
    )
    stage.functions.extend(source.functions)
    return stage
