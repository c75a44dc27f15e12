"""`f(slice(m)) = slice(f(m))` for an elementwise `f`. So one `f` serves all the layers that crop a mask."""

from dbb_onnx.algebra import volume
from dbb_onnx.algebra.size import newest_unknown
from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Tensor
from dbb_onnx.passes.base import Pass


def share_mask(node: Node, graph: Graph) -> Rewrite | None:
    mask = node.inputs[0]
    if mask.fact.constant or not (recipe := _recipe(node)):
        return None
    crops = [each for each in dict.fromkeys(mask.readers) if each.inputs[0] is mask and _recipe(each) == recipe]
    # The guesses say whether they keep about all of it.
    if len(crops) < 2 or sum(volume(crop.outputs[0].fact.dims) for crop in crops) < 2 * volume(mask.fact.dims):
        return None
    steps = [crop.outputs[0].readers[0] for crop in crops]
    build = Builder(graph, steps[0].outputs[0], [*crops, *steps])
    whole = build.again(steps[0], {crops[0].outputs[0].name: mask.name})
    pairs = zip(crops, steps, strict=True)
    return build.finish({step.outputs[0]: build.again_at(crop, {0: whole}) for crop, step in pairs})


def _recipe(crop: Node) -> tuple[object, ...] | None:
    """What is done to a Slice's result, if that is one elementwise node whose other operands are numbers."""
    part = crop.outputs[0]
    step = part.only_reader if crop.op == "Slice" and part.fact.shape and crop.inputs[0].fact.shape else None
    if (
        not step
        or step.op not in ELEMENTWISE
        or step.op in ("Div", "Mod")
        or step.outputs[0].fact.shape != part.fact.shape
    ):
        return None
    if newest_unknown(part.fact.dims) > newest_unknown(crop.inputs[0].fact.dims):
        return None  # the data decide how much it keeps, which may be little
    if not all(each is part or each.scalar is not None for each in step.inputs):
        return None
    return step.op, step.attributes, [_number(each) for each in step.inputs]


def _number(tensor: Tensor) -> tuple[int, bytes] | None:
    return (tensor.fact.dtype, tensor.value().tobytes()) if tensor.fact.constant else None


PASS = Pass(
    "share-masks",
    "Convert a mask once, where each layer crops it and then converts it",
    "masks built once",
    rewriters={"Slice": share_mask},
    tidies=True,
    beyond_blocks=True,
)
