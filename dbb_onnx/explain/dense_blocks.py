"""The DenseNet paper's view of a dense block: how strongly each layer reads each earlier one."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from dbb_onnx.algebra import guess
from dbb_onnx.errors import Refusal
from dbb_onnx.explain.branches import way_back
from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.graph.axes import roles
from dbb_onnx.linear.filters import filter_form
from dbb_onnx.report.record import DenseBlock

FEWEST_LAYERS, MOST_LAYERS, LONGEST_WAY = 3, 256, 6


def dense_blocks(graph: Graph) -> list[DenseBlock]:
    features: dict[Tensor, list[Tensor]] = {}  # of each Concat on channels, flattened
    readers: dict[Tensor, dict[int, tuple[Node, list[Tensor]]]] = defaultdict(dict)  # by first feature, and by number
    for node in graph.nodes:
        if node.op == "Concat" and node.attributes.get("axis") == 1 and all(t.fact.shape for t in node.inputs):
            parts = [part for tensor in node.inputs for part in features.get(tensor, [tensor])]
            features[node.outputs[0]] = parts if len(parts) <= MOST_LAYERS else node.outputs[:1]
        elif node.op in ("Conv", "Gemm"):
            for tensor in (node.inputs[0], *way_back(node.inputs[0], LONGEST_WAY, _keeps_channels)):
                parts = features.get(tensor, [tensor])
                readers[parts[0]].setdefault(len(parts), (node, parts))
    blocks = []
    for layers in (layers for layers in readers.values() if len(layers) >= FEWEST_LAYERS):
        sources = layers[max(layers)][1]
        with suppress(Refusal):
            columns = {
                node.label: _strengths(node, parts) for node, parts in layers.values() if parts == sources[: len(parts)]
            }
            blocks.append(DenseBlock([source.name for source in sources], list(columns), list(columns.values())))
    return blocks


def _keeps_channels(node: Node) -> bool:
    return node.op != "Conv" and roles(node)[0][1:2] == [1]


def _strengths(layer: Node, sources: list[Tensor]) -> list[float]:
    form, ends = filter_form(layer), np.cumsum([guess(source.fact.dims[1]) for source in sources])
    if form is None or form.terms[0].filter.wiring.fan_in != ends[-1]:
        raise Refusal("the layer does not read the Concat channel for channel")
    return [float(np.abs(part).mean()) for part in np.split(form.terms[0].filter.weight.get(), ends[:-1], axis=1)]
