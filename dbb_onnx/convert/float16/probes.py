"""Make a model give out the largest magnitude in its tensors, so that they need not all be kept."""

from collections.abc import Container
from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from dbb_onnx.files import protos

PEAK = " at its peak"  # ends the name of each new output


def with_probes(flat: ModelProto, names: Container[str]) -> ModelProto:
    """For float32 tensors that are inputs or are computed, in an If or a Loop too. One that is skipped gives zero."""
    model = deepcopy(flat)
    model.graph.output.extend(_scalar(name + PEAK) for name in _probe(model.graph, names, ""))
    return model


def _probe(graph: GraphProto, names: Container[str], place: str) -> list[str]:
    """Returns the tensors whose peaks are then in this graph, under their names plus `PEAK` and `place`."""
    found = [value.name for value in graph.input if value.name in names]
    nodes = [node for name in found for node in _peak(name, name + PEAK + place)]
    for node in graph.node:
        own = [name for name in node.output if name in names]
        inner, after = _hand_out(node, names, place) if node.op_type in ("If", "Loop") and not node.domain else ([], [])
        nodes += [node, *after, *(each for name in own for each in _peak(name, name + PEAK + place))]
        found += own + inner
    del graph.node[:]
    graph.node.extend(nodes)
    return found


def _hand_out(owner: NodeProto, names: Container[str], place: str) -> tuple[list[str], list[NodeProto]]:
    """Gives it an output for each peak within. A Loop's has one for each step, which the returned nodes reduce."""
    bodies = {f"{place} in {index}": body for index, body in enumerate(protos.bodies(owner))}
    found = {inside: _probe(body, names, inside) for inside, body in bodies.items()}
    every = [name for own in found.values() for name in own]
    for inside, body in bodies.items():
        for name in sorted(set(every) - set(found[inside])):
            zero = helper.make_tensor("", TensorProto.FLOAT, [], [0])
            body.node.append(helper.make_node("Constant", [], [name + PEAK + inside], value=zero))
        body.output.extend(_scalar(name + PEAK + inside) for name in every)
    owner.output.extend(f"{name}{PEAK}s{place}" for name in every)
    return every, [node for name in every for node in _peak(f"{name}{PEAK}s{place}", name + PEAK + place)]


def _peak(source: str, result: str) -> list[NodeProto]:
    return [
        helper.make_node("Abs", [source], [f"{result}, unreduced"]),
        helper.make_node("ReduceMax", [f"{result}, unreduced"], [result], keepdims=0),
    ]


def _scalar(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [])
