"""Keep only a part of an output, written as NumPy would index it: `logits[:, -1:]`."""

import re
from collections.abc import Sequence
from copy import deepcopy

from onnx import ModelProto, ValueInfoProto, helper

from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph import Builder, Graph
from dbb_onnx.graph.facts import Fact, input_fact

LAST = 2**63 - 1
NUMBER = r"\s*([-+]?\d{1,18})?\s*"

Index = list[int | slice]  # one for each axis


def with_sliced_outputs(model: ModelProto, storage: Storage, wanted: Sequence[str]) -> ModelProto:
    """Each keeps its name."""
    seen = set()
    for text in wanted:
        name, bracket, inside = text.strip().rpartition("[")
        if not (bracket and inside.endswith("]")):
            raise InputError(f"{text!r} is not of the form logits[:, -1:].")
        outputs = [value.name for value in model.graph.output]
        if name not in outputs:
            raise InputError(f"The model has no output named '{name}' to slice; it has {', '.join(outputs[:8])}.")
        if name in seen:
            raise InputError(f"Two parts of '{name}' are asked for; give one.")
        seen.add(name)
        model = _with_sliced(deepcopy(model), storage, outputs.index(name), inside[:-1])
    return model


def _with_sliced(model: ModelProto, storage: Storage, position: int, text: str) -> ModelProto:
    graph, value = Graph.of(model, storage), model.graph.output[position]
    name, tensor = value.name, graph.tensors[value.name]
    fact = tensor.fact if tensor.fact.shape is not None else input_fact(value.type)
    if not tensor.producer or fact.shape is None:
        raise InputError(f"Output '{name}' cannot be sliced, as it is not computed or its rank is unknown.")
    index, whole = _index(text, name, fact), graph.context.fresh_name(f"{name}_whole")
    protos.rename(model.graph, {name: whole})
    model.graph.node.append(helper.make_node("Identity", [whole], [name]))
    for value in (each for each in model.graph.output if each.name == whole):
        value.name = name
        _declare(value, index)

    graph = Graph.of(model, storage)
    build = Builder(graph, graph.tensors[name], graph.nodes[-1:])
    bounds = {axis: _bounds(entry) for axis, entry in enumerate(index) if entry != slice(None)}
    if build.opset < 10 and any(step != 1 for _, _, step in bounds.values()):
        raise InputError("A step needs opset 10; add --opset 10, or drop the step.")
    part = build.slice(whole, bounds) if bounds else whole
    dropped = [axis for axis, entry in enumerate(index) if isinstance(entry, int)]
    graph.apply([build.finish(build.with_axes("Squeeze", part, dropped) if dropped else part)])
    return graph.to_model()


def _bounds(entry: int | slice) -> tuple[int, int, int]:
    if isinstance(entry, int):
        return entry, entry + 1 or LAST, 1
    first, last = (0, LAST) if (entry.step or 1) > 0 else (-1, -LAST)
    return first if entry.start is None else entry.start, last if entry.stop is None else entry.stop, entry.step or 1


def _declare(value: ValueInfoProto, index: Index) -> None:
    dims = value.type.tensor_type.shape.dim
    for axis, entry in reversed(list(enumerate(index if len(dims) == len(index) else ()))):
        if isinstance(entry, int):
            del dims[axis]
        elif entry != slice(None):
            dims[axis].Clear()


def _index(text: str, name: str, fact: Fact) -> Index:
    words = [word.strip() for word in text.strip().removesuffix(",").split(",")]
    if words.count("...") > 1 or (spare := len(fact.dims) - len(words) + words.count("...")) < 0:
        raise InputError(f"[{text}] does not fit output '{name}', which has {len(fact.dims)} axes.")
    at = words.index("...") if "..." in words else len(words)
    index: Index = []
    for word, size in zip([*words[:at], *[":"] * spare, *words[at + 1 :]], fact.dims, strict=True):
        if not (word and (found := re.fullmatch(f"{NUMBER}(?::{NUMBER}(?::{NUMBER})?)?", word))):
            raise InputError(f"'{word}' in [{text}] is neither a number nor a range such as -1: or 0:8:2.")
        start, end, step = (None if each is None else int(each) for each in found.groups())
        index.append(slice(start, end, step) if ":" in word else start or 0)
        if step == 0 or (isinstance(size, int) and not _picks_some(index[-1], size)):
            raise InputError(f"'{word}' in [{text}] keeps nothing of output '{name}'.")
        if (step or 1) < 0 and (start or 0) < -1 and not isinstance(size, int):  # ONNX differs from NumPy on short ones
            raise InputError(f"'{word}' in [{text}] could start before output '{name}' does; fix that size first.")
    return index


def _picks_some(entry: int | slice, size: int) -> bool:
    return bool(range(size)[entry]) if isinstance(entry, slice) else -size <= entry < size
