"""A slice of channels picks rows or columns of a kernel. A slice in space is a window: a crop and a stride."""

from dbb_onnx.algebra import END, POINT, Axis, Dim, Form, Size
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Node, Tensor
from dbb_onnx.graph.axes import slice_bounds
from dbb_onnx.linear.op import LinearOp
from dbb_onnx.passes.base import Pass


def slice_(node: Node, output: Tensor, strided: bool = False) -> LinearOp | None:
    bounds = {axis: slice(*bound) for axis, bound in slice_bounds(node).items()}
    return _cut(node.inputs[0], bounds) if strided or all(bound.step == 1 for bound in bounds.values()) else None


def split(node: Node, output: Tensor) -> LinearOp | None:
    axis = node.attributes.get("axis", 0) % len(output.fact.dims)
    sizes = [tensor.fact.dims[axis] for tensor in node.outputs[: node.outputs.index(output) + 1]]
    end = sum(sizes)
    if isinstance(end, Size) or isinstance(sizes[-1], Size):
        return None
    return _cut(node.inputs[0], {axis: slice(end - sizes[-1], end, 1)})


def _cut(data: Tensor, bounds: dict[int, slice]) -> LinearOp:
    if any(bound.step < 1 for bound in bounds.values()):
        raise Refusal("it reverses an axis, which no Conv can do")
    dims = data.fact.dims
    axes = {axis: _as_window(bound, dims[axis]) for axis, bound in bounds.items()}

    def apply(form: Form) -> Form:
        batch, channels, *sides = form.layout
        if axes.get(batch, POINT) != POINT or axes.get(channels, POINT).stride > 1:
            raise Refusal("it slices the batch or steps over channels, which is not folded into a Conv")
        if channels in bounds:
            form = form.sliced(range(form.channels)[bounds[channels]])
        return form.padded(tuple(axes.get(side, POINT) for side in sides))

    return LinearOp([data], apply)


def _as_window(bound: slice, length: Dim) -> Axis:
    if isinstance(length, int):
        kept = range(length)[bound]
        if not kept:
            raise Refusal("its result is empty, so there is nothing to merge")
        return Axis.padded(-kept.start, kept.stop - length, stride=kept.step)
    if bound.start < 0 or 0 <= bound.stop < END:
        raise Refusal("how much it crops depends on the input size, and a Conv's pads are fixed")
    return Axis.padded(-bound.start, min(bound.stop, 0), stride=bound.step)


PASS = Pass(
    "slicing",
    "Move a Slice or Split, of channels or as a crop, into the kernels",
    "Slices absorbed",
    rules={"Slice": slice_, "Split": split},
)
