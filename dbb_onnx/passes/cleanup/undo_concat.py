"""`split(concat(a, b)) = a, b`, even with a Transpose between. Detectors do that to their boxes and scores."""

from dbb_onnx.algebra import guess
from dbb_onnx.graph import Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.graph.axes import permutation
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.helpers.parts import sliced_part, spans, split_parts


def undo_concat(concat: Node, graph: Graph) -> Rewrite | None:
    reader = concat.outputs[0].only_reader
    turn = reader if reader and reader.op == "Transpose" else None
    whole = (turn or concat).outputs[0]
    if whole.protected or not whole.fact.shape or any(each.op not in ("Split", "Slice") for each in whole.readers):
        return None
    axis = concat.attributes["axis"] % len(whole.fact.dims)
    turned = permutation(turn).index(axis) if turn else axis
    operands = dict(zip(spans(concat.inputs, axis), concat.inputs, strict=False))
    cuts = [_parts(each, whole, turned) for each in whole.readers if operands]
    if not (cuts and all(cut and operands.keys() >= set(cut.values()) for cut in cuts)):
        return None
    parts = {part: operands[span].name for cut in cuts for part, span in cut.items() if part.is_needed}
    if not parts:
        return None
    build = Builder(graph, next(iter(parts)), [concat, *filter(None, [turn]), *whole.readers])
    if turn:
        parts = {part: build.again_at(turn, {0: name}) for part, name in parts.items()}
    return build.finish(parts)


def _parts(cut: Node, whole: Tensor, axis: int) -> dict[Tensor, range]:
    """Where each of its results lies along the axis. Empty unless it cuts that axis alone."""
    if cut.inputs[0] is not whole or not cut.is_plain:
        return {}
    if cut.op == "Split":
        return split_parts(cut, axis)
    span = sliced_part(cut, axis, guess(whole.fact.dims[axis]))
    return {} if span is None else {cut.outputs[0]: span}


PASS = Pass(
    "undo-concat",
    "Drop a Concat that is only cut into its operands again",
    "Concats undone",
    rewriters={"Concat": undo_concat},
    tidies=True,
    beyond_blocks=True,
)
