"""Cut a model with large external weights into stages that run one after another.

A session gets its own copy of the weights and keeps every page that it has read, so only this bounds memory and disk.
"""

from collections.abc import Iterator

from onnx import ModelProto, TensorProto, helper

from dbb_onnx.graph import protos
from dbb_onnx.graph.facts import READABLE
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.scope import ModelScope
from dbb_onnx.graph.storage import Storage, byte_size, is_external
from dbb_onnx.graph.view import Graph

STAGE_BYTES = 1 << 28
PASSABLE = READABLE - {TensorProto.BFLOAT16}  # between sessions, as NumPy arrays


def stages(model: ModelProto, storage: Storage) -> list[ModelProto]:
    """Each reads inputs of the model and outputs of earlier stages. Together they give all the model's outputs."""
    if sum(byte_size(tensor) for tensor in model.graph.initializer if is_external(tensor)) <= STAGE_BYTES:
        return [model]
    graph = Graph(model.graph, ModelScope(model, storage))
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
    source, inside, stage = graph.proto, set(nodes), ModelProto()
    protos.copy_fields(graph.scope.model, stage, {"graph", "training_info"})
    read: dict[str, Tensor] = {t.name: t for node in nodes for t in node.inputs if t.name and t.producer not in inside}
    made = [
        tensor for node in nodes for tensor in node.outputs if tensor.protected or not inside.issuperset(tensor.readers)
    ]
    if is_first:  # an output may be an input or a weight
        unmade = [graph.tensors[value.name] for value in source.output if not graph.tensors[value.name].producer]
        read, made = read | {tensor.name: tensor for tensor in unmade}, made + unmade
    stage.graph.name = source.name
    stage.graph.node.extend(node.proto for node in nodes)
    stage.graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in read)
    stage.graph.sparse_initializer.extend(tensor for tensor in source.sparse_initializer if tensor.values.name in read)
    stage.graph.input.extend(value for value in source.input if value.name in read)
    stage.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.fact.dtype, None) for t in read.values() if t.producer
    )
    stage.graph.output.extend(helper.make_empty_tensor_value_info(tensor.name) for tensor in made)
    return stage
