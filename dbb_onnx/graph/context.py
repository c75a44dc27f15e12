"""What all the graphs of one model share."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from onnx import GraphProto, ModelProto

from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.facts import declared
from dbb_onnx.graph.functions import Functions
from dbb_onnx.graph.inference import Inference
from dbb_onnx.graph.target import Target

InputShapes = Mapping[str, Sequence[int]]


class Context:
    def __init__(
        self,
        model: ModelProto,
        storage: Storage,
        keep: Collection[str] = (),
        input_shapes: InputShapes | None = None,
        target: Target | None = None,
        has_zeros: bool = False,
    ) -> None:
        """Unless it `has_zeros`, an input's size of 0 is taken as unknown, which some exporters mean by it."""
        self.has_zeros = has_zeros
        self.model, self.storage, self.target = model, storage, target or Target()
        self.opset = protos.opset(model)
        self.inference = Inference(self.opset, storage)
        self.functions = Functions(model, self.fresh_name)
        self.input_shapes = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
        check_input_shapes(model.graph, self.input_shapes)

        graphs = [graph for graph in protos.graphs_in(model.graph) if isinstance(graph, GraphProto)]
        self._names = set().union(*map(protos.defined_names, graphs))
        read = [value.name for graph in graphs for value in graph.output]
        for name in (name for name in (*self._names, *read) if not isinstance(name, str)):
            raise InputError(f"The tensor name {name!r} is not UTF-8; export the model again.")
        for name in sorted(set(keep) - self._names):
            raise InputError(f"The model has no tensor named '{name}' to keep.")
        self._names.update(node.name for graph in graphs for node in graph.node)
        self._names.update(value.name for graph in graphs for value in graph.value_info)
        self._repeats: Counter[str] = Counter()
        self.unsteady: set[str] = set()  # values carried by a Loop whose rank may change from step to step

        # Tensors that training updates are no constants, and the training graphs may read any tensor.
        bindings = [b for info in model.training_info for b in (*info.initialization_binding, *info.update_binding)]
        self.trainable = {binding.key for binding in bindings}
        trained_on = {name for info in model.training_info for node in info.algorithm.node for name in node.input}
        self.keep = {*keep, *self.trainable, *trained_on}

    def fresh_name(self, wish: str) -> str:
        """A name that the model has never used, for a tensor or a node."""
        name = wish
        while name in self._names:
            self._repeats[wish] += 1
            name = f"{wish}_{self._repeats[wish]}"
        self._names.add(name)
        return name


def check_input_shapes(graph: GraphProto, shapes: InputShapes) -> None:
    inputs = {value.name: value for value in graph.input}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"The model has no input named '{name}'; its inputs are {', '.join(list(inputs)[:8])}.")
        if min(shape, default=0) < 0:
            raise InputError(f"The shape given for '{name}' has a negative size.")
        dims = declared(inputs[name].type)[1]
        if dims is not None and (
            len(dims) != len(shape) or any(a and a != b for a, b in zip(dims, shape, strict=True))
        ):
            expected = ",".join(str(dim or "?") for dim in dims)
            raise InputError(f"The shape {','.join(map(str, shape))} does not fit input '{name}', which is {expected}.")
