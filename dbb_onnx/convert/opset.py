"""Convert to another opset with onnx's converter.

Only its nodes and new constants are taken. It loses functions and metadata, and cannot take a model over 2 GB.
"""

from copy import deepcopy

import onnx
from onnx import ModelProto, NodeProto, helper

from dbb_onnx.convert.freeze import frozen
from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage, is_external
from dbb_onnx.files.writing import is_bulky

OLDEST_OPSET = 7  # before it, operators broadcast by other rules


def with_opset(model: ModelProto, storage: Storage, opset: int) -> ModelProto:
    newest, old = onnx.defs.onnx_opset_version(), protos.opset(model)
    if not (isinstance(opset, int) and OLDEST_OPSET <= opset <= newest):
        raise InputError(f"Cannot convert to opset {opset}; choose one from {OLDEST_OPSET} to {newest}.")
    if old in (0, opset):
        return model
    ir_version = max(model.ir_version, 4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    light = _without_weights(model, storage)
    light.ir_version = ir_version
    converted, result = _converted(light, opset), deepcopy(model)
    if old < 11 <= opset:
        _mend_resizes(converted)
    _restore_notes(converted, model)

    graph, stored = result.graph, {tensor.name for tensor in model.graph.initializer}
    del graph.node[:], result.functions[:], result.opset_import[:]
    graph.node.extend(converted.graph.node)
    graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in stored)
    result.functions.extend(converted.functions)
    result.opset_import.extend(converted.opset_import)
    result.ir_version = ir_version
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
        converted = version_converter.convert_version(flat, opset)
    except Exception as error:  # its C++ raises several unrelated types
        problem = str(error).rpartition("failed: ")[2]
    else:
        problem = _invalidity(converted)
        if not problem or _invalidity(model):
            return converted
    problem = problem.strip().partition("\n")[0].rstrip(".")
    raise InputError(
        f"onnx cannot convert this model from opset {protos.opset(model)} to {opset}: {problem}; "
        "choose another opset, or export the model at this one."
    )


def _invalidity(model: ModelProto) -> str:
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        return str(error)
    return ""


def _nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in protos.graphs_in(model.graph) for node in graph.node]


def _mend_resizes(model: ModelProto) -> None:
    """The converter leaves them with opset 11's defaults, which sample other positions."""
    for node in (node for node in _nodes(model) if node.op_type == "Resize" and not node.domain):
        older = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        kept = [attribute for attribute in node.attribute if attribute.name not in older]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in older.items())])


def _restore_notes(converted: ModelProto, source: ModelProto) -> None:
    originals = {(node.op_type, *node.output): node for node in _nodes(source)}
    for node in _nodes(converted):
        if (original := originals.get((node.op_type, *node.output))) and not node.metadata_props:
            node.metadata_props.extend(original.metadata_props)
