"""Store what follows from constants and fixed sizes alone, unless that would make the file larger."""

from contextlib import suppress

import numpy as np

from dbb_onnx.algebra.lazy import Array
from dbb_onnx.algebra.size import Dim, Size, is_static
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.facts import SMALL
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.view import Graph, Rewrite
from dbb_onnx.passes.base import Pass


def fold_constants(graph: Graph) -> int:
    targets = []
    for node in (node for node in graph.nodes if node.op == "Reshape" and not node.in_call):
        if (target := _constant_target(node)) is not None:
            targets.append(node.inputs[1])
            graph.store_operand(node, 1, target)
    graph.prune(targets)
    released = _released_bytes(graph)
    needed = {tensor for tensor in graph.tensors.values() if tensor.protected}
    rewrites = []
    for node in reversed(graph.nodes):  # so that only the last node of a constant subgraph is computed
        if needed.isdisjoint(node.outputs):
            continue
        tensor = node.outputs[0]
        is_movable = node in released and not tensor.protected and tensor.name not in graph.inner_names
        if is_movable and (tensor.fact.elements <= SMALL or _bytes(tensor) <= released[node]):
            with suppress(Refusal):
                rewrites.append(Rewrite(tensor, [node], constants={tensor.name: tensor.value()}))
                continue
        needed.update(node.inputs)
    graph.apply(rewrites[::-1])
    return len(targets) + len(rewrites)


def _constant_target(reshape: Node) -> Array | None:
    """A Reshape's symbolic sizes as 0, "the input's", or -1, "the rest". The Shape that gave them then pins nothing."""
    sizes, dims = reshape.inputs[1].fact.sizes, reshape.inputs[0].fact.shape or ()
    if sizes is None or sizes.ndim != 1:
        return None
    target: list[Dim] = sizes.tolist()
    fixed = [size for size in target if isinstance(size, int)]
    if len(fixed) == len(target) - 1 and min(fixed, default=1) > 0:
        target = [size if isinstance(size, int) else -1 for size in target]
    elif not reshape.attributes.get("allowzero"):
        target = [
            0 if isinstance(size, Size) and dims[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(target)
        ]
    return np.array(target, np.int64) if is_static(target) else None


def _bytes(tensor: Tensor) -> int:
    return tensor.fact.elements * tensor.fact.numpy_type.itemsize


def _released_bytes(graph: Graph) -> dict[Node, int]:
    """For each node that computes a constant, the stored bytes that only it needs."""
    released: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op != "Constant" and len(node.outputs) == 1 and node.outputs[0].fact.constant and not node.in_call:
            private = [t for t in node.inputs if t.fact.constant and len(t.readers) == 1 and not t.protected]
            released[node] = sum(released[t.producer] if t.producer in released else _stored(t) for t in private)
    return released


def _stored(tensor: Tensor) -> int:
    return _bytes(tensor) if tensor.stored is not None or (tensor.producer and tensor.producer.op == "Constant") else 0


PASS = Pass("fold-constants", "Compute constants and fixed shapes, without storing a large tensor", tidy=fold_constants)
