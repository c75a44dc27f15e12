"""Make constants of the initializers that are also inputs."""

from copy import deepcopy

from onnx import ModelProto

from dbb_onnx.checks.given import required_inputs


def overridable(model: ModelProto) -> int:
    """How many there are. Up to IR 3 every initializer is listed as an input, and is a constant all the same."""
    return len(model.graph.input) - len(required_inputs(model)) if model.ir_version > 3 else 0


def with_plain_constants(model: ModelProto) -> ModelProto:
    """In place: at an IR version at which a constant need not be listed as an input."""
    if model.ir_version > 3:
        return model
    model.ir_version = 4
    return frozen(model)


def frozen(model: ModelProto) -> ModelProto:
    if not overridable(model):
        return model
    copy = deepcopy(model)
    del copy.graph.input[:]
    copy.graph.input.extend(required_inputs(model))
    return copy
