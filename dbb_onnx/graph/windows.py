"""The window of a Conv, ConvTranspose or pool, read from its attributes."""

from collections.abc import Sequence
from typing import Any

from dbb_onnx.algebra import Axis, Dim, Shape, Size, Window, guess, is_static
from dbb_onnx.algebra.window import Mode, Verbatim
from dbb_onnx.errors import Refusal
from dbb_onnx.graph.nodes import Node


def read_window(node: Node, honour_ceil_mode: bool = True, lengths: Shape = ()) -> Window:
    """Automatic padding is made explicit wherever the size or a stride of one allows it."""
    lengths, attributes = lengths or node.inputs[0].fact.dims[2:], node.attributes
    count = len(lengths)
    taps: Any = node.inputs[1].fact.dims[2:] if node.op.startswith("Conv") else attributes["kernel_shape"]
    dilations, strides = (attributes.get(name) or [1] * count for name in ("dilations", "strides"))
    mode = attributes.get("auto_pad") or "NOTSET"
    pads = (mode == "NOTSET" and attributes.get("pads")) or [0] * 2 * count
    if not is_static(taps) or {len(taps), len(dilations), len(strides), len(pads) / 2} != {count}:
        raise Refusal("its attributes do not fit its input")
    if min([*taps, *dilations, *strides], default=0) < 1:
        raise Refusal("its attributes are out of range")
    window = tuple(map(Axis.padded, pads[:count], pads[count:], taps, dilations, strides))

    if node.op == "ConvTranspose":
        if mode.startswith("SAME") or attributes.get("output_shape"):
            raise Refusal("its padding follows from an output size, which opsets define differently")
        grown = attributes.get("output_padding") or [0] * count
        return tuple(a._replace(extra=more - a.extra, mode="transposed") for a, more in zip(window, grown, strict=True))
    if mode.startswith("SAME"):
        return _same(window, lengths, mode == "SAME_UPPER")
    if honour_ceil_mode and attributes.get("ceil_mode"):
        # A last window may hang over the end, but must start before the padding there.
        return tuple(a._replace(extra=min(a.extra, -a.start) + a.stride - 1) for a in window)
    return window


def _same(window: Sequence[Axis], lengths: Shape, upper: bool) -> Window:
    symbolic = [axis for axis, length in zip(window, lengths, strict=True) if isinstance(length, Size)]
    if any(axis.stride > 1 + (axis.taps == 1) for axis in symbolic):  # one tap at stride 2 is never padded
        mode = "SAME_UPPER" if upper else "SAME_LOWER"
        return tuple(a._replace(start=-((a.span - 1) // 2), extra=a.stride - 1, mode=mode) for a in window)  # type: ignore[arg-type]
    return tuple(_same_axis(axis, length, upper) for axis, length in zip(window, lengths, strict=True))


def _same_axis(axis: Axis, length: Dim, upper: bool) -> Axis:
    total = axis.span - 1 - (0 if isinstance(length, Size) else (length - 1) % axis.stride)
    if total < -1:
        raise Refusal("runtimes differ on SAME padding where the stride is far wider than the kernel")
    total = max(total, 0)
    before = total // 2 if upper else total - total // 2
    return Axis.padded(before, total - before, axis.taps, axis.dilation, axis.stride)


def verbatim_window(node: Node) -> Window:
    """For a Conv or ConvTranspose whose window `read_window` refuses to place."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute if attribute.name != "group")
    mode: Mode = "SAME_UPPER" if node.op == "Conv" else "transposed"
    sizes = zip(node.inputs[1].fact.dims[2:], node.outputs[0].fact.dims[2:], strict=True)
    return tuple(Axis(taps=guess(taps), mode=mode, verbatim=Verbatim(attributes, length)) for taps, length in sizes)
