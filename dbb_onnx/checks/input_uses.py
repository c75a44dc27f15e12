"""What a graph does with each input, which tells the values that are worth feeding it."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dbb_onnx.algebra import Array
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Graph, Node, Tensor
from dbb_onnx.graph.operators import COMPARISONS, REARRANGING
from dbb_onnx.passes.blocks.conv_bn import AFFINE_OPS, read_affine

# Their results hold values of their first operand.
KEEP_VALUES = REARRANGING | {"Cast", "Pad", "Resize"}
MOST_STEPS = 64


@dataclass
class Uses:
    tables: dict[str, Tensor] = field(default_factory=dict)  # whose rows it picks, by name
    rows: int = 0  # of the shortest of them
    compared: list[float] = field(default_factory=list)  # the numbers that it is compared with
    divides: bool = False  # as a divisor does, or the step or frame of an STFT
    grows_into: str = ""  # for a cache, the output that is this input with more positions
    mean: Array | float = 0.0  # of data that its first shift and scale would normalise
    spread: Array | float = 1.0


def uses_of(graph: Graph, name: str) -> Uses:
    uses, pending = Uses(), [(graph, graph.tensors[name])]
    uses.grows_into = _grown_output(graph, graph.tensors[name])
    for index, (where, tensor) in enumerate(pending):
        for node in dict.fromkeys(tensor.readers) if index < MOST_STEPS else ():
            if node.has_bodies:
                pending += [
                    (body, body.tensors[tensor.name]) for body in where.bodies(node) if tensor.name in body.tensors
                ]
            elif node.op == "Gather" and node.inputs[1] is tensor:
                _note_table(uses, node)
            elif node.op in ("Div", "Mod", "STFT") and tensor in node.inputs[1:]:
                uses.divides = True
            elif node.op in COMPARISONS:
                uses.compared += [each.scalar for each in node.inputs if each.scalar is not None]
            elif node.op in KEEP_VALUES and (node.inputs[0] is tensor or node.op == "Concat"):
                pending += [(where, output) for output in node.outputs]
            elif node.op in AFFINE_OPS and np.ndim(uses.mean) == 0 and (uses.mean, uses.spread) == (0, 1):
                _note_normalisation(uses, node, graph.tensors[name])
    return uses


def _grown_output(graph: Graph, cache: Tensor) -> str:
    """The output of this graph that is a Concat which starts with a tensor, here or in a branch."""
    results: list[Tensor] = []
    for node in cache.readers[:MOST_STEPS]:
        results += node.outputs if node.op == "Concat" and node.inputs[0] is cache else ()
        for body in (body for body in graph.bodies(node) if node.op == "If" and cache.name in body.tensors):
            inner = _grown_output(body, body.tensors[cache.name])
            results += [own for own, value in zip(node.outputs, body.proto.output, strict=False) if value.name == inner]
    return next((tensor.name for tensor in results if tensor.protected), "")


def _note_table(uses: Uses, gather: Node) -> None:
    table, axis = gather.inputs[0], gather.attributes.get("axis", 0)
    if table.fact.shape and isinstance(rows := table.fact.shape[axis], int):
        uses.rows = min(rows, uses.rows or rows)
        uses.tables |= {table.name: table} if axis == 0 and table.fact.constant else {}


def _note_normalisation(uses: Uses, node: Node | None, given: Tensor) -> None:
    scale, shift = np.ones(()), np.zeros(())
    with suppress(Refusal):
        while node and node.op in AFFINE_OPS and (found := read_affine(node)):
            data, affine = found
            # After a Transpose or Reshape, which value belongs to which channel is not known.
            gain, offset = (
                default if part is None else affine.shaped(part) if data.fact.shape == given.fact.shape else part.mean()
                for part, default in ((affine.scale, 1.0), (affine.shift, 0.0))
            )
            scale, shift = scale * gain, shift * gain + offset
            node = next(iter(node.outputs[0].readers), None) if node.outputs[0].fact.shape == data.fact.shape else None
    if np.all(scale):
        uses.mean, uses.spread = -shift / scale, 1 / np.abs(scale)
