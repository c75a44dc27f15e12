"""Convert to a newer opset with onnx's converter.

Only its nodes and new constants are taken. It loses functions and metadata, and cannot take a model over 2 GB.
"""

from copy import deepcopy

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dbb_onnx.convert.freeze import frozen
from dbb_onnx.convert.opsets.seventh import to_seventh
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage, is_external
from dbb_onnx.files.writing import is_bulky
from dbb_onnx.graph import Graph, Node
from dbb_onnx.graph.flat import all_nodes, flattened

OLDEST_OPSET = 7  # before it, operators broadcast by other rules
SPACER, MOST_ADDED = "dbb-onnx spacer ", 8  # tensors that the converter adds for a node


def check_opset(opset: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not (isinstance(opset, int) and OLDEST_OPSET <= opset <= newest):
        raise InputError(f"Cannot convert to opset {opset}; choose one from {OLDEST_OPSET} to {newest}.")


def least_ir_version(model: ModelProto) -> int:
    """From version 4, an initializer need not be an input."""
    return max(8 if model.functions else 4, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))


def raised(model: ModelProto, storage: Storage, opset: int) -> ModelProto:
    if not 0 < (old := protos.opset(model)) < opset:
        return model
    model = flattened(model, storage) if model.functions else model  # onnx's inliner drops attributes' defaults
    ir_version = max(model.ir_version, least_ir_version(ModelProto(opset_import=[helper.make_opsetid("", opset)])))
    light = _without_weights(model, storage)
    light.ir_version = ir_version
    if old < OLDEST_OPSET:
        light = to_seventh(_converted(light, OLDEST_OPSET - 1))
    converted = _past_tenth(light, opset, Graph.of(model, storage)) if old < 11 <= opset else _converted(light, opset)
    result = deepcopy(model)
    _restore_notes(converted, model)

    graph, stored = result.graph, {tensor.name for tensor in model.graph.initializer}
    del graph.node[:], result.functions[:], result.opset_import[:]
    graph.node.extend(converted.graph.node)
    graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in stored)
    result.functions.extend(converted.functions)
    result.opset_import.extend(converted.opset_import)
    result.ir_version = ir_version
    check_valid(result, model, storage)
    return frozen(result) if model.ir_version <= 3 else result  # or its constants could now be overridden


def _without_weights(model: ModelProto, storage: Storage) -> ModelProto:
    """Large weights become inputs."""
    light = ModelProto()
    protos.copy_fields(model, light, {"graph", "training_info"})
    protos.copy_fields(model.graph, light.graph, {"initializer"})
    inputs = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if not is_bulky(tensor):
            light.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            light.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for tensor in filter(is_external, protos.tensors(light)):
        storage.load(tensor)
    return light


def _converted(model: ModelProto, opset: int) -> ModelProto:
    from onnx import inliner, version_converter

    try:
        flat = inliner.inline_local_functions(model) if model.functions else model
        _add_spacers(flat.graph)
        converted = version_converter.convert_version(flat, opset)
    except Exception as error:  # its C++ raises several unrelated types
        raise _failure(model, opset, str(error).rpartition("failed: ")[2]) from error
    for graph in (graph for graph in protos.graphs_in(converted.graph) if isinstance(graph, GraphProto)):
        for entries in (graph.initializer, graph.value_info):
            for at in reversed([at for at, each in enumerate(entries) if each.name.startswith(SPACER)]):  # type: ignore[attr-defined]
                del entries[at]
    return converted


def _add_spacers(graph: GraphProto, depth: int = 0) -> int:
    """The converter names a new tensor by the number of those in its graph, which can clash with an outer graph's.

    So each graph gets more tensors than any within it will have. Returns that number for this one.
    """
    inner = max((_add_spacers(body, depth + 1) for node in graph.node for body in protos.bodies(node)), default=0)
    graph.initializer.extend(helper.make_tensor(f"{SPACER}{depth} {at}", 1, [0], []) for at in range(inner))
    return len(protos.defined_names(graph)) + len(protos.free_names(graph)) + MOST_ADDED * len(graph.node)


def check_valid(converted: ModelProto, source: ModelProto, storage: Storage) -> None:
    """Unless the source was not valid either."""
    if (problem := _invalidity(converted, storage)) and not _invalidity(source, storage):
        raise _failure(source, protos.opset(converted), problem)


def _failure(model: ModelProto, opset: int, problem: str) -> InputError:
    problem = problem.strip().partition("\n")[0].rstrip(".")
    return InputError(
        f"Cannot convert this model from opset {protos.opset(model)} to {opset}: {problem}; "
        "choose another opset, or export the model at this one."
    )


def _invalidity(model: ModelProto, storage: Storage) -> str:
    light = _without_weights(model, storage)
    light.ir_version = max(light.ir_version, 4)
    try:
        onnx.checker.check_model(light)
    except onnx.checker.ValidationError as error:
        return str(error)
    return ""


def _nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in protos.graphs_in(model.graph) for node in graph.node]


def _past_tenth(model: ModelProto, opset: int, source: Graph) -> ModelProto:
    """On the way to opset 11, the converter changes where a Resize samples, and writes all bounds as float32."""
    olds = {node.outputs[0].name: node for node in all_nodes(source) if node.outputs}
    bounded = {name: node for name, node in olds.items() if _has_bounds_of_another_type(node)}
    for node in (node for node in _nodes(model) if node.output and node.output[0] in bounded):
        pads = [each for each in node.attribute if each.name == "pads"]
        del node.attribute[:]  # so that the converter finds no bound to write
        node.attribute.extend([*pads, helper.make_attribute("mode", "edge")] if pads else [])
    converted = _converted(model, opset)
    for body in reversed(list(protos.graphs_in(converted.graph))):
        constants = []
        for node in (node for node in body.node if node.output and not node.domain):
            if node.op_type == "Resize":
                _sample_as_before(node, olds.get(node.output[0]))
            elif old := bounded.get(node.output[0]):
                constants += _give_bounds(node, old)
        for constant in constants:
            body.node.insert(0, constant)
    return converted


def _has_bounds_of_another_type(node: Node) -> bool:
    is_bounded = node.op == "Clip" or (node.op == "Pad" and node.attributes.get("mode", "constant") == "constant")
    return is_bounded and node.inputs[0].fact.dtype not in (0, TensorProto.FLOAT)


def _give_bounds(node: NodeProto, old: Node) -> list[NodeProto]:
    """Returns the Constants that hold them."""
    constants = []
    del node.attribute[:], node.input[1 + (old.op == "Pad") :]
    for bound in ("value",) if old.op == "Pad" else ("min", "max"):
        node.input.append(old.context.fresh_name(bound) if bound in old.attributes else "")
        if node.input[-1]:
            with np.errstate(over="ignore"):
                value = numpy_helper.from_array(np.array(old.attributes[bound], old.inputs[0].fact.numpy_type))
            constants.append(helper.make_node("Constant", [], node.input[-1:], value=value))
    return constants


def _sample_as_before(resize: NodeProto, old: Node | None) -> None:
    shrinks = old and old.op == "Resize" and old.inputs[1].fact.constant and old.inputs[1].value().max() <= 1
    older = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil" if shrinks else "floor"}
    kept = [attribute for attribute in resize.attribute if attribute.name not in older]
    del resize.attribute[:]
    resize.attribute.extend([*kept, *(helper.make_attribute(*item) for item in older.items())])


def _restore_notes(converted: ModelProto, source: ModelProto) -> None:
    originals = {(node.op_type, *node.output): node for node in _nodes(source)}
    for node in _nodes(converted):
        if (original := originals.get((node.op_type, *node.output))) and not node.metadata_props:
            node.metadata_props.extend(original.metadata_props)
