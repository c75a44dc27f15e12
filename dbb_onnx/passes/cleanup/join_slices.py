"""A Slice of a Slice is one Slice, and a Slice of one position that is then squeezed away is a Gather."""

from typing import TypeAlias

from dbb_onnx.algebra import END, Dim
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.axes import slice_bounds
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.parts import sliced_part, split_parts

Bound: TypeAlias = tuple[int, int, int]
LAST = 2**63 - 1
MOST_READERS = 32  # among which a Split is sought


def _bounds(node: Node | None) -> dict[int, Bound] | None:
    return slice_bounds(node) if node and node.op == "Slice" and node.is_plain else None


def join(node: Node, graph: Graph) -> Rewrite | None:
    return _part_of_a_split(node, graph) or _joined(node, graph)


def _joined(node: Node, graph: Graph) -> Rewrite | None:
    maker = node.inputs[0].producer if node.inputs[0].only_reader else None
    if not (maker and (bounds := _bounds(maker)) and (second := _bounds(node))):
        return None
    dims = maker.inputs[0].fact.shape
    for axis, bound in second.items():
        both = _composed(bounds[axis], bound, dims[axis] if dims else None) if axis in bounds else bound
        if both is None:
            return None
        start, end, step = (max(-LAST, min(number, LAST)) for number in both)
        bounds[axis] = start, end, step
    build = Builder(graph, node.outputs[0], [maker, node])
    return build.finish(build.slice(maker.inputs[0].name, bounds))


def _composed(first: Bound, second: Bound, length: Dim | None) -> Bound | None:
    if isinstance(length, int) and min(first[0], second[0]) >= 0:
        kept = range(length)[slice(*first)][slice(*second)]
        return (kept.start, kept.stop if kept.stop >= 0 else -LAST, kept.step) if kept else None
    (start, end, step), (skip, stop, stride) = first, second
    if step < 1 or stride < 1 or not 0 <= start < END or not 0 <= skip < END:
        return None
    if stop >= END:
        return start + skip * step, end, step * stride
    if stop >= 0 and end >= 0:
        return start + skip * step, min(end, start + stop * step), step * stride
    is_from_the_end = step == 1 and stop < 0 and not 0 <= end < END
    return (start + skip, stop + min(end, 0), stride) if is_from_the_end else None


def _part_of_a_split(node: Node, graph: Graph) -> Rewrite | None:
    """A Slice gives way to a Split that makes the same part anyway."""
    data, result = node.inputs[0], node.outputs[0]
    splits = [each for each in data.readers[:MOST_READERS] if each.op == "Split" and each.inputs[0] is data]
    if not splits or data.fact.shape is None or len(bounds := _bounds(node) or {}) != 1:
        return None
    (axis,) = bounds
    for split in splits:
        parts = split_parts(split, axis)
        wanted = sliced_part(node, axis, sum(map(len, parts.values())))
        for part, span in parts.items():
            if span == wanted and graph.can_hand_over(result, part):
                return Rewrite({result: part}, [split, node])
    return None


def as_gather(squeeze: Node, graph: Graph) -> Rewrite | None:
    maker = squeeze.inputs[0].producer if squeeze.inputs[0].only_reader else None
    dims, given = squeeze.inputs[0].fact.shape, squeeze.operand(1)
    axes = given.value().tolist() if given and given.fact.constant else squeeze.attributes.get("axes", [])
    if not (maker and dims and len(axes) == 1 and (bounds := _bounds(maker)) and list(bounds) == [axes[0] % len(dims)]):
        return None
    ((axis, (start, end, step)),) = bounds.items()
    is_one = step == 1 and ((end == start + 1 != 0 and start >= 0) or (start == -1 and end >= END))
    if not is_one or (axis == len(dims) - 1 > 0):  # a Gather along the last axis copies each number by itself
        return None
    build = Builder(graph, squeeze.outputs[0], [maker, squeeze])
    build.node("Gather", maker.inputs[0].name, build.indices("index", start), axis=axis)
    return build.finish()


PASS = Pass(
    "join-slices",
    "Join Slices that follow one another",
    "Slices joined",
    rewriters={"Slice": join, "Squeeze": as_gather},
    tidies=True,
    beyond_blocks=True,
)
