"""Write a form as ONNX nodes. This is the only place where merged weights are computed."""

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from dbb_onnx.algebra import Array, Form, Layout, Term, Window, guess, is_static, kernel
from dbb_onnx.algebra.lazy import force
from dbb_onnx.algebra.lowering import Step, lower
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import Builder, Tensor

_WEIGHTED = ("scale", "conv", "matmul", "border")


def emit(form: Form, build: Builder) -> str:
    """Returns the name of the result."""
    root = lower(form)
    if root is None:
        raise Refusal("the merged result could not be written as a Conv")
    return _Emitter(form, root, build).step(root)


class _Emitter:
    def __init__(self, form: Form, root: Step, build: Builder) -> None:
        self.build = build
        steps = [root]
        for step in steps:
            steps += step.inputs
        weights = [step.term.filter.weight for step in steps if step.term and step.operation in _WEIGHTED]
        bias, *values = force(form.bias, *weights)
        self.bias: Array = bias.value
        self.weights = dict(zip(weights, values, strict=True))

    def step(self, step: Step) -> str:
        build, inputs, term = self.build, [self.step(part) for part in step.inputs], step.term
        match step.operation:
            case "add":
                return build.node("Add", *inputs)
            case "concat":
                return build.node("Concat", *inputs, axis=step.layout[1])
            case "transpose":
                perm = [source for _, source in sorted(zip(step.layout, step.inputs[0].layout, strict=True))]
                return build.node("Transpose", *inputs, perm=perm)
        assert term is not None
        bias = None if step.bias is None else self.bias[step.bias.start : step.bias.stop]
        match step.operation:
            case "source":
                return _tensor(term).name
            case "slice":
                reads = term.filter.wiring.reads
                return build.slice(inputs[0], {step.layout[1]: (reads.start, reads.stop, 1)})
            case "shift":
                assert bias is not None
                return build.node("Add", *inputs, build.weight("bias", _along_channels(bias, step.layout)))
        weight = self.weights[term.filter.weight]
        match step.operation:
            case "scale":
                return self._scale(inputs[0], weight.ravel(), bias, step.layout)
            case "matmul":
                return self._matmul(inputs[0], weight, bias, is_turned=step.inputs[0].layout != step.layout)
            case "border":
                return self._border(term, weight)
        return self._conv(inputs[0], term, weight, bias)

    def _scale(self, data: str, scale: Array, bias: Array | None, layout: Layout) -> str:
        build = self.build
        if bias is None:
            return build.node("Mul", data, build.weight("scale", _along_channels(scale, layout), is_kernel=True))
        if build.tensor.fact.dtype == TensorProto.BFLOAT16 and all(
            n.op != "BatchNormalization" for n in build.replaced
        ):
            raise Refusal("it would become a BatchNormalization, which onnxruntime cannot run in bfloat16")
        rest = {"bias": bias, "mean": np.zeros_like(bias), "variance": np.ones_like(bias)}
        names = [build.weight("scale", scale, is_kernel=True), *(build.weight(*part) for part in rest.items())]
        return build.node("BatchNormalization", data, *names, epsilon=0.0)

    def _matmul(self, data: str, weight: Array, bias: Array | None, is_turned: bool) -> str:
        build = self.build
        matrix = kernel.rounded(weight.reshape(weight.shape[:2]), build.tensor.fact.numpy_type)
        if (
            bias is None
            and not is_turned
            and not (weight.ndim == 2 and any(node.op == "Gemm" for node in build.replaced))
        ):
            return build.node("MatMul", data, build.constant("weight", matrix.T))
        if bias is None and build.opset < 11:  # where a Gemm must have one
            bias = np.zeros(len(matrix))
        biases = [] if bias is None else [build.weight("bias", bias)]
        return build.node("Gemm", data, build.constant("weight", matrix), *biases, transA=is_turned or None, transB=1)

    def _conv(self, data: str, term: Term, weight: Array, bias: Array | None) -> str:
        build, window, groups = self.build, term.filter.window, term.filter.wiring.groups
        weight, op = kernel.rounded(weight, build.tensor.fact.numpy_type), "Conv"
        if window[0].mode == "transposed":
            weight, op = kernel.swap_sides(weight, groups), "ConvTranspose"
        biases = [] if bias is None else [build.weight("bias", bias)]
        return build.node(op, data, build.constant("weight", weight), *biases, group=groups, **_attributes(window))

    def _border(self, term: Term, weight: Array) -> str:
        build, window, source = self.build, term.filter.window, term.source
        if is_static(source.lengths) and window[0].mode == "forward":
            return self._border_from_table(term, weight)
        if build.opset < 8:
            raise Refusal("a border term at a symbolic size needs opset 8", "use --opset 8 or --fix-shape")
        sizes = build.node("Gather", build.node("Shape", _tensor(term).name), build.indices("axes", source.layout[2:]))
        ones = build.node("Expand", build.weight("one", np.ones((1,) * len(source.layout))), sizes)
        return self._conv(ones, term, weight, None)

    def _border_from_table(self, term: Term, weight: Array) -> str:
        """Positions whose taps fall alike have one value, so a few values and a Gather for each axis give them all."""
        table, lookups = weight[:, 0], []
        for axis, length, count in zip(term.filter.window, term.source.lengths, term.lengths, strict=True):
            taps = np.arange(guess(count))[:, None] * axis.stride + axis.start + np.arange(axis.taps) * axis.dilation
            patterns, lookup = np.unique((taps >= 0) & (taps < guess(length)), axis=0, return_inverse=True)
            table = np.tensordot(table, patterns, (1, 1))
            lookups.append(lookup.ravel())
        name = self.build.weight("border", table[None])
        for index, lookup in enumerate(lookups, 2):
            name = self.build.node("Gather", name, self.build.indices("border_index", lookup), axis=index)
        return name


def _tensor(term: Term) -> Tensor:
    assert isinstance(term.source.tensor, Tensor)
    return term.source.tensor


def _along_channels(vector: Array, layout: Layout) -> Array:
    return vector.reshape(-1, *(1,) * (len(layout) - 1 - layout[1]))


def _attributes(window: Window) -> dict[str, Any]:
    if window[0].verbatim:
        protos = map(AttributeProto.FromString, window[0].verbatim.attributes)
        return {proto.name: helper.get_attribute_value(proto) for proto in protos}
    attributes: dict[str, Any] = {
        "kernel_shape": [axis.taps for axis in window],
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
    }
    if window[0].mode.startswith("SAME"):
        return attributes | {"auto_pad": window[0].mode}
    grown = [axis.output_padding if axis.mode == "transposed" else 0 for axis in window]
    after = [axis.pads[1] + more for axis, more in zip(window, grown, strict=True)]
    pads = [*(axis.pads[0] for axis in window), *after]
    return attributes | {"pads": pads, "output_padding": grown if any(grown) else None}
