"""A 1x1 Conv mixes channels and resampling mixes pixels, so they commute, and the Conv can run on the smaller map.

Its bias needs the resampling to turn a constant into the same constant.
"""

import numpy as np
from onnx import TensorProto

from dbb_onnx.algebra import Form, Term, cost, guess, volume
from dbb_onnx.algebra import window as windows
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.axes import roles
from dbb_onnx.graph.operators import RESIZES
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.passes.base import Pass

AVERAGE_POOLS = ("AveragePool", "GlobalAveragePool")


def keeps_constants(node: Node) -> bool:
    """Whether a pool or resize gives a constant channel back as it was."""
    attributes = node.attributes
    if node.op in RESIZES:
        return attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    overhangs = any(attributes.get("pads", ())) or attributes.get("auto_pad", "").startswith("SAME")
    if overhangs and max(attributes.get("dilations", ()), default=1) > 1:  # a window may miss the input altogether
        return False
    return not (attributes.get("count_include_pad") and (overhangs or attributes.get("ceil_mode")))


def pool_first(pool: Node, graph: Graph) -> Rewrite | None:
    conv = pool.inputs[0].producer if pool.inputs[0].only_reader else None
    if not (conv and (form := _gains_by_swapping(conv, pool, conv_first=False))):
        return None
    if form.biased and not keeps_constants(pool):
        raise Refusal("it averages in zero padding, so moving it before the 1x1 Conv's bias would change the border")
    build = Builder(graph, pool.outputs[0], [conv, pool])
    pooled = build.again(pool, {pool.inputs[0].name: conv.inputs[0].name})
    return build.finish(build.again(conv, {conv.inputs[0].name: pooled}), channel_axis=1)


def upsample_last(resize: Node, graph: Graph) -> Rewrite | None:
    conv = resize.outputs[0].only_reader
    if not (conv and (form := _gains_by_swapping(conv, resize, conv_first=True))):
        return None
    if conv.outputs[0].fact.dtype == TensorProto.FLOAT16 and resize.attributes.get("mode", "nearest") != "nearest":
        raise Refusal("moving the 1x1 Conv before it could overflow float16")
    build = Builder(graph, conv.outputs[0], [resize, conv])
    small = build.again(conv, {conv.inputs[0].name: resize.inputs[0].name})
    build.again(resize, {resize.inputs[0].name: small} | with_channels(build, resize, form.channels))
    return build.finish(channel_axis=1)


def _gains_by_swapping(conv: Node, resample: Node, conv_first: bool) -> Form | None:
    """The form of a 1x1 Conv, if the two nodes commute and are cheaper in this order."""
    form, attributes = filter_form(conv) if conv.op == "Conv" else None, resample.attributes
    if not (form and windows.is_pointwise(form.terms[0].filter.window) and roles(resample)[0][:2] == [0, 1]):
        return None
    is_plain = attributes.get("keepdims", 1) and attributes.get("mode") != "cubic"
    return form if is_plain and _cost(form, resample, conv_first) < _cost(form, resample, not conv_first) else None


def _cost(conv: Form, resample: Node, conv_first: bool) -> float:
    """Of the two nodes in one order."""
    ((source, part),) = conv.terms
    before, after = (
        tensor.fact.shape or (source.batch, 1, *source.lengths) for tensor in (resample.inputs[0], resample.outputs[0])
    )
    mixing = cost.term(Term(source._replace(lengths=(before if conv_first else after)[2:]), part))
    pixels = volume((source.batch, *before[2:])) + volume((source.batch, *after[2:]))
    return mixing + cost.sweep(pixels * (conv.channels if conv_first else source.channels))


def with_channels(build: Builder, resize: Node, channels: int) -> dict[str, str]:
    """A Resize that is given sizes names the number of channels too, which the Conv has now changed."""
    sizes = resize.operand(3)
    axes = [
        axis % len(resize.inputs[0].fact.dims)
        for axis in resize.attributes.get("axes", range(len(resize.inputs[0].fact.dims)))
    ]
    if sizes is None or 1 not in axes:
        return {}
    is_channels = np.equal(axes, 1)
    if sizes.fact.constant:
        return {sizes.name: build.indices("sizes", np.where(is_channels, channels, sizes.value()))}
    more = channels - guess(resize.inputs[0].fact.dims[1])
    return {sizes.name: build.node("Add", sizes.name, build.indices("more_channels", is_channels * more))}


POOL_FIRST = Pass(
    "pool-first",
    "Pool before a 1x1 Conv instead of after it",
    "pool moved before its 1x1 Conv",
    rewriters=dict.fromkeys((*AVERAGE_POOLS, "ReduceMean"), pool_first),
    beyond_blocks=True,
)
UPSAMPLE_LAST = Pass(
    "upsample-last",
    "Upsample after a 1x1 Conv instead of before it",
    "upsampling moved after its 1x1 Conv",
    rewriters=dict.fromkeys(RESIZES, upsample_last),
    beyond_blocks=True,
)
