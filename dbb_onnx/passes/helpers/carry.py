"""Carry a scale and shift across operators that it commutes with, and fold it into the Convs or Gemms beyond them."""

from collections.abc import Callable, Container

import numpy as np

from dbb_onnx.algebra import Affine, Form, guess
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import REALS, Builder, Graph, Node, Rewrite, Tensor, Way, match, walk
from dbb_onnx.graph.patches import Patch, Place
from dbb_onnx.linear.emit import emit
from dbb_onnx.linear.filters import filter_form, filter_op
from dbb_onnx.linear.fused import fused_nodes
from dbb_onnx.linear.op import source_form
from dbb_onnx.passes.blocks.conv_bn import read_affine

Check = Callable[[Node, Affine, Way], None]


class Carry:
    """For one node that scales or shifts. It may cross `ops`, as far as `check` does not refuse each node."""

    def __init__(self, node: Node, graph: Graph, ops: Container[str], check: Check = lambda *_: None) -> None:
        self.node, self.graph, self.ops, self.check = node, graph, ops, check
        self.data = _operand(node)

    def back(self) -> Rewrite | None:
        patch = walk(self.data, Way.UP, self._crosses) if self.data.only_reader else None
        if not (patch and patch.links and patch.exits == [self.data]):
            return None
        layers = {entry: _layer_before(entry) for entry in patch.entries}
        if not all(layers.values()) or not (affines := self._carried(patch, self.data, Way.UP)):
            return None
        replaced = [*(node for nodes in layers.values() for node in nodes), *patch.nodes, self.node]
        build, names = Builder(self.graph, self.node.outputs[0], replaced), {}
        for entry, (layer, *bias) in layers.items():
            if not (form := filter_form(layer)) or (not bias and affines[entry].scale is None and layer.op == "MatMul"):
                return None  # a shift would be an Add again
            names[entry.name] = emit(affines[entry].on(_biased(form, bias)), build)
        return build.finish(build.repeat(patch.nodes, names), channel_axis=1)

    def forward(self) -> Rewrite | None:
        start = self.node.outputs[0]
        patch = walk(start, Way.DOWN, self._crosses, is_closed=True)
        if not patch.links or len(patch.exits) != 1 or patch.entries != [start]:
            return None
        (end,) = patch.exits
        if not ((layer := end.only_reader) and layer.inputs[0] is end and (op := filter_op(layer)) and op.layout):
            return None
        if not (affines := self._carried(patch, start, Way.DOWN)):
            return None
        after = layer.outputs[0].only_reader
        bias = [after] if layer.op == "MatMul" and after and _is_bias(after) else []
        build = Builder(self.graph, [layer, *bias][-1].outputs[0], [self.node, *patch.nodes, layer, *bias])
        carried = build[build.repeat(patch.nodes, {start.name: self.data.name})]
        carried.fact = end.fact
        form = op.apply(affines[end].on(source_form(carried, op.layout, self.graph.context.target.costs)))
        return build.finish(emit(_biased(form, bias), build), channel_axis=form.layout[1])

    def _crosses(self, node: Node) -> bool:
        """Its values must all come from the data: a constant in a Concat would have to be scaled too."""
        count = node.arity if node.op == "Concat" else 1
        return node.op in self.ops and all(each.is_data == (at < count) for at, each in enumerate(node.operands))

    def _carried(self, patch: Patch, start: Tensor, way: Way) -> dict[Tensor, Affine]:
        """The affine as each tensor of the patch would take it. Empty if it is to stay."""
        if not (affine := self._affine()):
            return {}
        for node in patch.nodes:
            self.check(node, affine, way)
        if affine.axis is None:
            return dict.fromkeys(patch.places, affine)
        count = max(part.size for part in affine[:2] if part is not None)
        along = walk(start, way, patch.links.__contains__, Place(affine.axis + len(start.fact.dims), count))
        for node in (node for node in patch.nodes if node not in along.links):
            raise Refusal(f"a {node.op} on the way to the nearest layer mixes the channels that it treats differently")
        return {tensor: _placed(affine, tensor, place) for tensor, place in along.places.items() if place}

    def _affine(self) -> Affine | None:
        node, output = self.node, self.node.outputs[0]
        if output.fact.dtype not in REALS or node in self.graph.memo(fused_nodes) or not (found := read_affine(node)):
            return None
        if not found[0].is_data or found[0].fact.shape != output.fact.dims:
            return None
        if any(match(self.graph.context.target.fusions.scaled, reader.outputs[0]) for reader in output.readers):
            raise Refusal("it is kept on purpose, as the scale of an attention product that runtimes fuse")
        return found[1]


def _placed(affine: Affine, tensor: Tensor, place: Place) -> Affine:
    dims = tensor.fact.dims
    scale, shift = (
        part if part is None or part.size == 1 else np.resize(part.repeat(place.step), guess(dims[place.axis]))
        for part in affine[:2]
    )
    return Affine(scale, shift, place.axis - len(dims))


def _operand(affine: Node) -> Tensor:
    return next((tensor for tensor in affine.inputs if tensor.is_data), affine.inputs[0])


def _layer_before(tensor: Tensor) -> list[Node]:
    """The filter that makes a tensor, with any Add of its bias; or nothing."""
    last = tensor.producer
    has_bias = last and _is_bias(last) and _operand(last).only_reader
    first = _operand(last).producer if last and has_bias else last
    return list(dict.fromkeys((first, last))) if first and last and filter_op(first) else []


def _is_bias(node: Node) -> bool:
    """A MatMul has its bias in a node of its own."""
    shapes = [tensor.fact.dims for tensor in node.inputs if tensor.fact.constant] if node.op == "Add" else []
    return len(shapes) == 1 and len(shapes[0]) <= len(_operand(node).fact.shape or ()) and set(shapes[0][:-1]) <= {1}


def _biased(form: Form, adds: list[Node]) -> Form:
    for _, affine in filter(None, map(read_affine, adds)):
        form = affine.on(form)
    return form
