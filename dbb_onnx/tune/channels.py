"""Pad channel counts to whole blocks, so that a runtime can keep its blocked layout through Concats and odd widths.

An added channel is a copy of its neighbour, so any operator may run on it, and a dense Conv gives it zero weight.
Tensors that share their channels form a space. A Concat cuts its space where its parts meet, and each piece is padded.
"""

from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np

from dbb_onnx.algebra import Array, is_static
from dbb_onnx.graph import ELEMENTWISE, Builder, Graph, Node, Rewrite, Tensor, Way
from dbb_onnx.graph.axes import reduced_axes, roles
from dbb_onnx.graph.operators import POOLS, RESIZES
from dbb_onnx.graph.patches import patches
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.passes.base import Pass
from dbb_onnx.passes.folds.resample import with_channels

REWRITTEN = ELEMENTWISE | {*POOLS, *RESIZES, "BatchNormalization", "Conv", "ReduceMean"}  # for more channels


def _channels(tensor: Tensor) -> int:
    """Of an image, or zero."""
    shape = tensor.fact.shape or ()
    return shape[1] if len(shape) == 4 and isinstance(shape[1], int) else 0


def _role(node: Node) -> str | None:
    """Whether a node is a "dense" Conv, a "concat" of channels, or treats "each" channel by itself."""
    data = [tensor for tensor in node.inputs if tensor.is_data]
    if len(node.outputs) != 1 or not data or not all(map(_channels, (*data, *node.outputs))):
        return None
    if node.op == "Concat":
        return "concat" if node.attributes["axis"] in (1, -3) and data == list(node.inputs) else None
    if node.op not in REWRITTEN or (node.op == "Conv" and not filter_form(node)):
        return None
    if node.op == "Conv" and node.attributes.get("group", 1) == 1:
        return "dense"
    if node.op == "ReduceMean" and reduced_axes(node) != {2, 3}:
        return None
    operands = zip(node.operands, roles(node), strict=True)
    is_known = node.op in RESIZES or all(each.is_data or each.fact.constant or not each.name for each in node.inputs)
    return "each" if is_known and all(own[1] == 1 for each, own in operands if each.is_data) else None


def _orders(graph: Graph, role_of: dict[Node, str], block: int) -> dict[Tensor, Array]:
    """For each tensor to be padded, the old channel that each new one holds."""
    images = [tensor for tensor in graph.tensors.values() if tensor.is_data and _channels(tensor)]

    def leaders(*kinds: str) -> dict[Tensor, Tensor]:
        found = patches(images, Way.UP | Way.SIDEWAYS, lambda node: role_of.get(node) in kinds)
        return {tensor: next(iter(patch.places)) for tensor, patch in found.items()}

    spaces, families = leaders("each"), leaders("each", "concat")  # a family is the spaces that Concats tie together
    cuts = {spaces[tensor]: {0, _channels(tensor)} for tensor in images}
    parts = [
        (cuts[spaces[node.outputs[0]]], cuts[spaces[tensor]], start, start + _channels(tensor))
        for node in role_of
        if role_of[node] == "concat"
        for tensor, start in zip(node.inputs, accumulate(map(_channels, node.inputs), initial=0), strict=False)
    ]
    count = 0
    while count != (count := sum(map(len, cuts.values()))):
        for whole, part, start, stop in parts:
            whole |= {start + cut for cut in part}
            part |= {cut - start for cut in whole if start < cut < stop}

    padded: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in (tensor for tensor in images if any(cut % block for cut in cuts[spaces[tensor]])):
        padded[families[tensor]].append(tensor)
    return {
        tensor: np.concatenate(
            [np.arange(a, b + (a - b) % block).clip(max=b - 1) for a, b in pairwise(sorted(cuts[spaces[tensor]]))]
        )
        for family in padded.values()
        if not any(t.protected or t.producer not in role_of or not role_of.keys() >= set(t.readers) for t in family)
        for tensor in family
    }


def pad_channels(block: int) -> Pass:
    def rewriter(node: Node, graph: Graph) -> Rewrite | None:
        return _pad(graph, block) if node is graph.memo(_first_conv) else None

    return Pass(f"pad channels to blocks of {block}", "", rewriters={"Conv": rewriter})


def _first_conv(graph: Graph) -> Node:
    return next(node for node in graph.nodes if node.op == "Conv")


def _pad(graph: Graph, block: int) -> Rewrite | None:
    """One rewrite for the whole graph, whose results are the tensors at which the padding ends."""
    role_of = {node: role for node in graph.nodes if (role := _role(node))}
    orders = _orders(graph, role_of, block)
    gates = {node: gate for node in role_of if graph.context.opset >= 13 and (gate := _gate(node))}
    nodes = [
        n for n in role_of if n.outputs[0] in orders or n.inputs[0] in orders or n.op == "ReduceMean" or n in gates
    ]
    if not nodes:
        return None
    build, padded, results = Builder(graph, nodes[-1].outputs[0], nodes), dict[str, str](), {}
    for node in nodes:
        data, result = node.inputs[0], node.outputs[0]
        order = orders.get(result, np.arange(_channels(result)))
        names = {tensor.name: padded.get(tensor.name, tensor.name) for tensor in node.inputs}
        if gate := gates.get(node):
            scales = build.constant("scales", np.array([1, 1, *result.fact.dims[2:]], np.float32))
            modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            names[gate.name] = build.node("Resize", names[gate.name], "", scales, **modes)
        if node.op == "Conv":
            name = _conv(build, node, names[data.name], orders.get(data) if role_of[node] == "dense" else None, order)
        elif node.op == "ReduceMean":  # which the blocked layout has no kernel for
            name = build.node("GlobalAveragePool", names[data.name])
        else:
            names |= with_channels(build, node, len(order)) if node.op in RESIZES else _constants(build, node, order)
            name = build.again(node, names)
        if result in orders:
            padded[result.name] = name
        else:
            results[result] = name
    return build.finish(results) if results else None


def _gate(node: Node) -> Tensor | None:
    """The single pixel that a squeeze-and-excite Mul broadcasts, which the blocked layout cannot do."""
    lengths = node.outputs[0].fact.dims[2:]
    if node.op != "Mul" or lengths == (1, 1) or not is_static(lengths):
        return None
    return next((tensor for tensor in node.inputs if tensor.is_data and tensor.fact.dims[2:] == (1, 1)), None)


def _conv(build: Builder, node: Node, data: str, reads: Array | None, writes: Array) -> str:
    weight, *bias = (tensor.value()[writes] for tensor in node.operands[1:] if tensor.name)
    if reads is not None:
        weight = weight[:, reads]
        weight[:, np.diff(reads, prepend=-1) == 0] = 0
    attributes = node.attributes | ({"group": len(writes)} if node.attributes.get("group", 1) > 1 else {})
    operands = build.constant("weight", weight), *(build.constant("bias", each) for each in bias)
    return build.node("Conv", data, *operands, **attributes)


def _constants(build: Builder, node: Node, order: Array) -> dict[str, str]:
    """New names for those of a node's constants that have a value for each channel."""
    axes = {t: own.index(1) for t, own in zip(node.operands, roles(node), strict=True) if t.fact.constant and 1 in own}
    spread = {tensor: tensor.value().take(order, axis) for tensor, axis in axes.items() if tensor.fact.dims[axis] != 1}
    return {tensor.name: build.constant("values", values) for tensor, values in spread.items()}
