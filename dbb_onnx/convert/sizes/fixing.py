"""Give the inputs other sizes, and declare the shapes that follow."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from numbers import Integral
from typing import TypeAlias

from onnx import ModelProto, TensorShapeProto, ValueInfoProto

from dbb_onnx.checks.given import named, required_inputs
from dbb_onnx.errors import InputError
from dbb_onnx.graph import Graph
from dbb_onnx.graph.validity import Invalid

Wish: TypeAlias = int | str  # a size, or a name for one that is to be open
FixedShapes: TypeAlias = Mapping[str, Sequence[Wish | None] | Wish]  # for an input, or for a named size
Wishes: TypeAlias = dict[tuple[str, int], Wish]  # by input and axis
AS_IT_IS, UNNAMED = -1, "?"


def wishes_for(model: ModelProto, wanted: FixedShapes) -> Wishes:
    """A wish for a named size holds in every input that has it."""
    inputs = {value.name: value.type for value in required_inputs(model) if value.type.HasField("tensor_type")}
    labels = {place: dim.dim_param for place, dim in _dims(model) if dim.dim_param.strip(UNNAMED)}
    own, by_label = Wishes(), dict[str, Wish]()
    for name, given in named(wanted, model).items():
        sizes = _checked(name, given)
        if name in inputs:
            _check_rank(name, inputs[name].tensor_type.shape, sizes, inputs[name].tensor_type.HasField("shape"))
            own |= {
                (name, axis): size
                for axis, size in enumerate(sizes)
                if size != AS_IT_IS or not labels.get((name, axis))
            }
            pairs = {(labels[name, axis], size) for axis, size in enumerate(sizes) if (name, axis) in labels}
            # Some exporters give one name to several sizes of an input.
            pairs = {pair for pair in pairs if sum(label == pair[0] for label, _ in pairs) == 1}
        elif name in labels.values() and len(sizes) == 1:
            pairs = {(name, sizes[0])}
        elif name in labels.values():
            raise InputError(f"'{name}' is one size, so give it one number, as in {name}={sizes[0]}.")
        else:
            raise InputError(
                f"The model has no tensor input or size named '{name}' to fix; its inputs are "
                f"{', '.join(list(inputs)[:8])}, and its named sizes are "
                f"{', '.join(sorted(set(labels.values()))[:8]) or 'none'}."
            )
        for label, size in sorted(pair for pair in pairs if pair[1] != AS_IT_IS):
            _check_agree(label, by_label.setdefault(label, size), size)
    wishes = {place: by_label[label] for place, label in labels.items() if label in by_label}
    for place in wishes.keys() & own.keys():
        _check_agree(labels[place], wishes[place], own[place])
    return wishes | own


def _dims(model: ModelProto) -> Iterator[tuple[tuple[str, int], TensorShapeProto.Dimension]]:
    for value in required_inputs(model):
        yield from (((value.name, axis), dim) for axis, dim in enumerate(value.type.tensor_type.shape.dim))


def _checked(name: str, given: Sequence[Wish | None] | Wish) -> list[Wish]:
    sizes = list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    wishes: list[Wish] = []
    for size in sizes or [""]:
        if isinstance(size, Integral) and AS_IT_IS <= int(size) < 2**63:
            wishes.append(int(size))
        elif size is None or size == UNNAMED or (isinstance(size, str) and size.isidentifier()):
            wishes.append(size or UNNAMED)
        else:
            raise InputError(
                f"The sizes to fix for '{name}' must be whole numbers from 0 up, names, or -1 for as it is."
            )
    return wishes


def _check_rank(name: str, declared: TensorShapeProto, sizes: Sequence[Wish], has_rank: bool) -> None:
    if has_rank and len(sizes) != len(declared.dim):
        raise InputError(
            f"The shape {','.join(map(str, sizes))} does not fit input '{name}', which has {len(declared.dim)} axes."
        )


def _check_agree(label: str, first: Wish, second: Wish) -> None:
    if first != second:
        raise InputError(f"The size '{label}' is given two values, {first} and {second}; give it one.")


def changed_sizes(model: ModelProto, wishes: Wishes) -> Wishes:
    """The wishes for another size where the model has a fixed one."""
    fixed = {place: dim.dim_value for place, dim in _dims(model) if dim.dim_value > 0}
    return {place: wish for place, wish in wishes.items() if place in fixed and wish not in (fixed[place], AS_IT_IS)}


def with_sizes(model: ModelProto, wishes: Wishes) -> ModelProto:
    if not wishes:
        return model
    model = deepcopy(model)
    shapes = {value.name: value.type.tensor_type.shape for value in required_inputs(model)}
    for (name, axis), wish in sorted(wishes.items()):
        dim = shapes[name].dim[axis] if axis < len(shapes[name].dim) else shapes[name].dim.add()
        if wish == UNNAMED:
            dim.Clear()
        elif isinstance(wish, str):
            dim.dim_param = wish
        elif wish != AS_IT_IS:
            dim.dim_value = wish
    return model


def check_fits(before: Graph, after: Graph) -> None:
    """Name the first node that the new sizes have made invalid."""
    for old, new in zip(before.nodes, after.nodes, strict=True):
        if isinstance(new.obstacle, Invalid) and not old.obstacle:
            raise misfit(new.kind, new.label, new.obstacle.reason.partition(": ")[2])


def misfit(op: str, label: str, why: str) -> InputError:
    return InputError(
        f"The model does not run at the sizes to fix, because of {op} '{label}': {why.rstrip('.')}; "
        "give --fix-shape others, or export the model at these."
    )


def declare_outputs(model: ModelProto, graph: Graph) -> None:
    """In place. A size that `graph` does not know stays as it was declared."""
    names = {graph.tensors[name].fact.dims[axis]: dim.dim_param for (name, axis), dim in _dims(model) if dim.dim_param}
    for value in model.graph.output:
        shape = graph.tensors[value.name].fact.shape
        if shape is None or not value.type.HasField("tensor_type"):
            continue
        declared = value.type.tensor_type.shape
        if len(declared.dim) != len(shape):
            declared.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension() for _ in shape]))
        declared.SetInParent()
        for dim, size in zip(declared.dim, shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size
            elif size in names:
                dim.dim_param = names[size]


def spelled(values: Sequence[ValueInfoProto]) -> str:
    """Such as "x=1,3,height,width"."""
    words = []
    for value in values[:4]:
        dims = value.type.tensor_type.shape.dim
        sizes = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or UNNAMED for d in dims]
        words.append(f"{value.name}={','.join(map(str, sizes))}" if sizes else value.name)
    return " ".join(words) + (f" and {len(values) - 4} more" if len(values) > 4 else "")
