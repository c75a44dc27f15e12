"""A sequence that is read only at constant positions need not be made: its items are a Split, or its own operands."""

import numpy as np

from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.sequences import has_plain_parts
from dbb_onnx.passes.base import Pass

MOST_PARTS = 1024


def open_sequence(node: Node, graph: Graph) -> Rewrite | None:
    sequence = node.outputs[0]
    picks = {each: each.inputs[1].scalar if each.op == "SequenceAt" else None for each in sequence.readers}
    positions = {pick: int(at) for pick, at in picks.items() if at is not None}
    if sequence.protected or not picks or len(positions) < len(picks):
        return None
    build = Builder(graph, next(iter(picks)).outputs[0], [node, *picks])
    items = _items(node, set(positions.values()), build)
    if not items.keys() >= set(positions.values()):
        return None
    return build.finish({pick.outputs[0]: items[at] for pick, at in positions.items()})


def _items(node: Node, wanted: set[int], build: Builder) -> dict[int, str]:
    """By position, as far as they can be told."""
    if node.op == "SequenceConstruct":
        return _from_both_ends([tensor.name for tensor in node.inputs])
    data, axis, given = node.inputs[0], node.attributes.get("axis", 0), node.operand(1)
    if given and not (given.fact.constant and has_plain_parts(node)):
        return {}
    if not given:
        is_kept = node.attributes.get("keepdims", 1)
        return {
            at: build.node("Gather", data.name, build.indices("index", [at] if is_kept else at), axis=axis)
            for at in sorted(wanted)
        }
    sizes, length = given.value(), data.fact.dims[axis]
    if sizes.ndim == 0 and (step := int(sizes)) > 0:
        if not isinstance(length, int) or length > MOST_PARTS * step:
            forward = (at for at in sorted(wanted) if at >= 0)
            return {at: build.slice(data.name, {axis: (at * step, (at + 1) * step, 1)}) for at in forward}
        sizes = np.diff([*range(0, length, step), length])
    return _from_both_ends(build.split(data.name, axis, sizes.tolist())) if sizes.ndim == 1 and len(sizes) else {}


def _from_both_ends(names: list[str]) -> dict[int, str]:
    return dict(enumerate(names * 2, -len(names)))


PASS = Pass(
    "open-sequences",
    "Replace a sequence that is read at constant positions by a Split, or by its items",
    "sequences opened",
    rewriters=dict.fromkeys(("SplitToSequence", "SequenceConstruct"), open_sequence),
    tidies=True,
    beyond_blocks=True,
)
