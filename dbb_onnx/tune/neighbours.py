"""A Conv with few output channels fills little of each vector. So compute neighbouring pixels as further channels."""

from collections.abc import Iterable

import numpy as np

from dbb_onnx.algebra import guess, is_static
from dbb_onnx.graph import Builder, Graph, Node, Rewrite
from dbb_onnx.graph.windows import read_window
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.tune.sections import Local, Section

FEW = 12  # output channels
MOST_CHANNELS = 64  # four vectors of AVX-512, which onnxruntime's kernel fills at once


def _has_few_channels(node: Node) -> bool:
    form = filter_form(node) if node.op == "Conv" else None
    if form is None or len(form.lengths) != 2 or not is_static([node.inputs[0].fact.dims[3]]):
        return False
    _, wiring, window, _ = form.terms[0].filter
    is_plain = all(axis.mode == "forward" for axis in window) and window[1].dilation == 1
    return is_plain and wiring.groups == 1 and window[1].taps > 1 and wiring.fan_out <= FEW and bool(_counts([node]))


def _sections(graph: Graph) -> Iterable[Section]:
    return ([node] for node in graph.nodes if _has_few_channels(node))


def _counts(section: Section) -> list[int]:
    _, channels, _, width = map(guess, section[0].outputs[0].fact.dims)
    return [count for count in (4, 8, 2, 16) if count * channels <= MOST_CHANNELS and 4 * count <= width]


def _write(build: Builder, count: int) -> Rewrite:
    (node,) = build.replaced
    data, weight, bias = node.inputs[0], node.inputs[1].value(), node.operand(2)
    (down, across), width = read_window(node), guess(node.outputs[0].fact.dims[3])
    reach, tiles = (count - 1) * across.stride, -(-width // count)
    shifted = [np.pad(weight, [(0, 0)] * 3 + [(at, reach - at)]) for at in range(0, reach + 1, across.stride)]
    last_read = across.start + (tiles * count - 1) * across.stride + across.taps
    name = build.node(
        "Conv",
        data.name,
        build.constant("weight", np.concatenate(shifted)),
        *([build.constant("bias", np.tile(bias.value(), count))] if bias else []),
        pads=[down.pads[0], -across.start, down.pads[1], max(0, last_read - guess(data.fact.dims[3]))],
        strides=[down.stride, count * across.stride],
        dilations=[down.dilation, 1],
    )
    # With channels last, the pixels are in order as they lie.
    name = build.node("Transpose", name, perm=[0, 2, 3, 1])
    name = build.node("Reshape", name, build.indices("shape", [0, 0, tiles * count, len(weight)]))
    name = build.slice(name, {2: (0, width, 1)}) if width % count else name
    return build.finish(build.node("Transpose", name, perm=[0, 3, 1, 2]), channel_axis=1)


NEIGHBOURS = Local("neighbouring pixels as channels", _sections, _counts, _write)
