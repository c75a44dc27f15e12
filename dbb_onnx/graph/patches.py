"""The one walk through a graph: from a tensor, across the nodes that a pass allows, and along an axis if it has one."""

from collections.abc import Callable, Iterable, Mapping
from enum import Flag, auto
from typing import NamedTuple

from dbb_onnx.algebra import guess, is_static, volume
from dbb_onnx.algebra.size import product, quotient
from dbb_onnx.graph.axes import roles
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.operators import RESHAPES
from dbb_onnx.graph.ordering import producers_first


class Way(Flag):
    UP = auto()
    DOWN = auto()
    BOTH = UP | DOWN
    SIDEWAYS = auto()  # also to the other readers of what the patch reads


class Place(NamedTuple):
    """Where a tensor has some channels: position `i` along `axis` holds channel `i // step % channels`."""

    axis: int
    channels: int
    step: int = 1  # more only behind a Reshape that has joined the channels with the axes after them


class Patch(NamedTuple):
    """Connected nodes. Without an axis, they are linked by their data. With one, by all the tensors that have it."""

    links: dict[Node, list[Tensor]]  # each node with its linked operands, producers first
    places: dict[Tensor, Place | None]  # all the linked tensors

    @property
    def nodes(self) -> list[Node]:
        return list(self.links)

    @property
    def entries(self) -> list[Tensor]:
        """The tensors that are made elsewhere."""
        return [tensor for tensor in self.places if tensor.producer not in self.links]

    @property
    def exits(self) -> list[Tensor]:
        """The tensors that something else needs, be they made here or not."""
        return [
            tensor
            for tensor in self.places
            if tensor.protected or any(tensor not in self.links.get(reader, ()) for reader in tensor.readers)
        ]


def walk(
    start: Tensor, way: Way, crosses: Callable[[Node], object], place: Place | None = None, is_closed: bool = False
) -> Patch:
    """A walk that `is_closed` takes in a node only once all its data comes from `start` or from the patch."""
    links: dict[Node, list[Tensor]] = {}
    places, pending = {start: place}, [start]
    for tensor in pending:
        goes_down = Way.SIDEWAYS in way or (Way.DOWN in way and (tensor is start or tensor.producer in links))
        for node in (tensor.producer if Way.UP in way else None, *(tensor.readers if goes_down else ())):
            if not node or node in links or len(node.outputs) != 1 or not crosses(node):
                continue
            if is_closed and any(each.is_data and each not in places for each in node.inputs):
                continue
            linked = _linked(node, tensor, places[tensor])
            if linked and all(places.get(each, own) == own for each, own in linked.items()):
                links[node] = [each for each in node.inputs if each in linked]
                pending += [each for each in linked if each not in places]
                places |= linked
    return Patch({node: links[node] for node in producers_first(links)}, places)


def patches(starts: Iterable[Tensor], way: Way, crosses: Callable[[Node], object]) -> dict[Tensor, Patch]:
    """For each of these tensors, and each that is linked with them, its patch."""
    found: dict[Tensor, Patch] = {}
    for start in starts:
        if start not in found:
            patch = walk(start, way, crosses)
            found |= dict.fromkeys(patch.places, patch)
    return found


def _linked(node: Node, tensor: Tensor, place: Place | None) -> Mapping[Tensor, Place | None]:
    """The places in a node's result and operands, given that in one of them. Empty if the node mixes the channels."""
    result = node.outputs[0]
    if place is None:
        return dict.fromkeys([*(each for each in node.inputs if each.is_data), result])
    operands = list(zip(node.operands, roles(node), strict=True))
    axis = place.axis if tensor is result else next((own[place.axis] for each, own in operands if each is tensor), -1)
    carriers = [(each, place._replace(axis=own.index(axis))) for each, own in operands if axis >= 0 and axis in own]
    if not carriers and node.op in RESHAPES and tensor in (node.inputs[0], result):
        return _reshaped(tensor, place, node.inputs[0] if tensor is result else result)
    linked = dict(carriers)
    has_one_role = len({*carriers}) == len(linked) and len(carriers) == sum(each in linked for each, _ in operands)
    return linked | {result: place._replace(axis=axis)} if linked and has_one_role else {}


def _reshaped(tensor: Tensor, place: Place, other: Tensor) -> dict[Tensor, Place]:
    """The channels repeat in memory at a fixed distance, which may still fall within one axis."""
    inner, dims = tensor.fact.dims[place.axis + 1 :], other.fact.shape or ()
    for axis in range(len(dims)) if is_static(inner) else ():
        step = quotient(place.step * volume(inner), product(dims[axis + 1 :]))
        if isinstance(step, int) and is_static(dims[axis:]) and guess(dims[axis]) % (step * place.channels) == 0:
            return {tensor: place, other: Place(axis, place.channels, step)}
    return {}
