"""Seeded generators of linear graphs: free-form ones, and blocks that are known to be one Conv."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1


class Sketch:
    """A graph under construction. Each tensor has a shape at each of the sizes that it will be run at."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.axes = self.pick([1, 2, 2, 2, 3])
        self.opset = self.pick([7, 9, 11, 13, 17, 19, 22])
        self.symbolic = self.chance(0.5)
        self.nodes, self.weights, self.shapes = [], [], {}
        channels = self.pick([2, 4, 4, 6, 8])
        sizes = self.random.integers(6, 13, (3 if self.symbolic else 1, self.axes))
        self.shapes["x"] = np.array([[1 + index % 2, channels, *size] for index, size in enumerate(sizes)])

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def each_axis(self, options):
        return np.array(
            [self.pick(options) for _ in range(self.axes)] if self.chance(0.4) else [self.pick(options)] * self.axes
        )

    def channels(self, name):
        return int(self.shapes[name][0, 1])

    def constant(self, array, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(array, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.random.normal(0, 1, shape) / np.sqrt(np.prod(shape[1:])))

    def node(self, op, inputs, shape=None, **attributes):
        """None if the result would be empty at some size."""
        shape = self.shapes[next(name for name in inputs if name in self.shapes)] if shape is None else shape
        if shape.min() < 1 or shape.prod(1).max() > 500_000:
            return None
        name = f"t{len(self.nodes)}"
        attributes = {
            key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in attributes.items()
        }
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        self.shapes[name] = shape
        return name

    def resized(self, data, channels=None, lengths=None):
        shape = self.shapes[data].copy()
        shape[:, 1] = channels or shape[:, 1]
        shape[:, 2:] = shape[:, 2:] if lengths is None else lengths
        return shape

    def conv(self, data, out, taps, before, after, stride=1, dilation=1, groups=1, bias=None, same=None):
        taps, before, after, stride, dilation = (
            np.broadcast_to(v, self.axes) for v in (taps, before, after, stride, dilation)
        )
        lengths = (self.shapes[data][:, 2:] + before + after - (taps - 1) * dilation - 1) // stride + 1
        padding = {"pads": np.concatenate([before, after]), "dilations": dilation}
        if same:
            lengths, padding = -(-self.shapes[data][:, 2:] // stride), {"auto_pad": same}
        inputs = [data, self.weight(out, self.channels(data) // groups, *taps)]
        inputs += [self.weight(out)] if (self.chance(0.5) if bias is None else bias) else []
        return self.node("Conv", inputs, self.resized(data, out, lengths), strides=stride, group=groups, **padding)

    def conv_transpose(self, data, out, taps, before, after, stride, groups):
        grown = self.random.integers(0, stride)
        lengths = (self.shapes[data][:, 2:] - 1) * stride + taps - before - after + grown
        inputs = [data, self.weight(self.channels(data), out // groups, *taps), *[self.weight(out)] * self.pick([0, 1])]
        attributes = {
            "pads": np.concatenate([before, after]),
            "strides": stride,
            "output_padding": grown,
            "group": groups,
        }
        return self.node("ConvTranspose", inputs, self.resized(data, out, lengths), **attributes)

    def pool(self, data, taps, pad, stride, counts_padding=1):
        taps, pad, stride = (np.broadcast_to(value, self.axes) for value in (taps, pad, stride))
        lengths = (self.shapes[data][:, 2:] + 2 * pad - taps) // stride + 1
        attributes = {
            "kernel_shape": taps,
            "pads": np.tile(pad, 2),
            "strides": stride,
            "count_include_pad": counts_padding,
        }
        return self.node("AveragePool", [data], self.resized(data, lengths=lengths), **attributes)

    def pad(self, data, before, after, fill=0.0):
        before, after = (np.broadcast_to(side, self.axes) for side in (before, after))
        if (self.shapes[data][:, 2:] + np.minimum(before, 0) + np.minimum(after, 0)).min() < 1:
            return None
        pads, shape = (
            np.array([0, 0, *before, 0, 0, *after]),
            self.resized(data, lengths=self.shapes[data][:, 2:] + before + after),
        )
        if self.opset < 11:
            return self.node("Pad", [data], shape, pads=pads, value=fill)
        return self.node("Pad", [data, self.constant(pads, np.int64), self.constant(fill)], shape)

    def slice(self, data, axis, start, end, step=1):
        shape = self.shapes[data].copy()
        step = step if self.opset >= 10 else 1
        shape[:, axis] = [len(range(size)[start:end:step]) for size in shape[:, axis]]
        if self.opset < 10:
            return self.node("Slice", [data], shape, starts=[start], ends=[end], axes=[axis])
        return self.node("Slice", [data, *(self.constant([v], np.int64) for v in (start, end, axis, step))], shape)

    def affine(self, data):
        channels, op = self.channels(data), self.pick(["BatchNormalization"] * 3 + ["Mul", "Div", "Add", "Sub", "Neg"])
        if op == "Neg":
            return self.node(op, [data])
        if op == "BatchNormalization":
            variance = self.constant(self.random.uniform(0.5, 2, channels))
            return self.node(op, [data, *(self.weight(channels) for _ in range(3)), variance])
        shape = self.pick([(), (channels, *[1] * self.axes), (1, channels, *[1] * self.axes)])
        operands = [data, self.constant(self.random.uniform(0.5, 2, shape) * self.pick([1, -1]))]
        return self.node(op, operands[::-1] if op != "Div" and self.chance(0.5) else operands)

    def concat(self, parts):
        return self.node("Concat", parts, self.resized(parts[0], sum(map(self.channels, parts))), axis=1)

    def model(self, outputs):
        def declare(name):
            dims = [int(size) for size in self.shapes[name][0]]
            return helper.make_tensor_value_info(
                name, TensorProto.FLOAT, [None, dims[1], *[None] * self.axes] if self.symbolic else dims
            )

        graph = helper.make_graph(
            self.nodes, "random", [declare("x")], list(map(declare, dict.fromkeys(outputs))), self.weights
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        return model, [{"x": self.random.normal(0, 1, shape).astype(np.float32)} for shape in self.shapes["x"]]


def any_graph(seed, beyond=False):
    """Linear operators wired at random, with shared tensors, extra outputs and the odd Relu."""
    sketch = Sketch(seed)
    for _ in range(sketch.random.integers(3, 18)):
        names = list(sketch.shapes)
        (_node_beyond_blocks if beyond and sketch.chance(0.45) else _any_node)(
            sketch, sketch.pick(names[-2:] if sketch.chance(0.55) else names[:2] if sketch.chance(0.5) else names)
        )
    read = {name for node in sketch.nodes for name in node.input}
    made = list(sketch.shapes)[1:] or [sketch.affine("x")]
    return sketch.model(
        [name for name in made if (name not in read and sketch.chance(0.8)) or sketch.chance(0.05)] + made[-1:]
    )


def _any_node(sketch, data):
    kind = sketch.pick(
        ["conv"] * 7 + ["affine"] * 3 + ["add"] * 7 + ["concat"] * 2 + ["pad", "pool", "crop", "channels", "up", "relu"]
    )
    channels, shape = sketch.channels(data), sketch.shapes[data]
    out = channels if sketch.chance(0.7) else sketch.pick([2, 4, 6, 12])
    groups = sketch.pick([1] + [g for g in range(1, channels + 1) if channels % g == out % g == 0])
    taps, stride = sketch.each_axis([1, 1, 1, 2, 3, 3, 4]), sketch.each_axis([1] * 6 + [2, 2, 3])
    if kind == "conv":
        dilation = sketch.each_axis([1, 1, 1, 2, 3])
        reach = (taps - 1) * dilation
        before = sketch.random.integers(0, reach + 1) if sketch.chance(0.3) else reach // 2
        after = reach - before
        if sketch.chance(0.25):
            before, after = sketch.each_axis([0, 0, 1, 2]), sketch.each_axis([0, 0, 1, 2])
        same = sketch.pick(["SAME_UPPER", "SAME_LOWER"]) if sketch.chance(0.15) else None
        sketch.conv(data, out, taps, before, after, stride, dilation, groups, same=same)
    elif kind == "up":
        for _ in range(sketch.pick([1, 2])):
            wider = sketch.each_axis([0, 1])
            sketch.conv_transpose(data, out, taps + 2 * wider, wider + (taps - 1) // 2, wider, stride, groups)
    elif kind == "add":
        fits = [n for n, other in sketch.shapes.items() if (other == shape).all() and (n != data or sketch.chance(0.1))]
        if fits:
            op = sketch.pick(["Add", "Add", "Sub", "Sum"]) if data not in fits else "Add"
            sketch.node(op, [data, *(sketch.pick(fits[-3:]) for _ in range(2 if op == "Sum" else 1))])
    elif kind == "concat":
        fits = [name for name, other in sketch.shapes.items() if (other[:, 2:] == shape[:, 2:]).all()]
        sketch.concat([data, *(sketch.pick(fits[-3:]) for _ in range(sketch.pick([1, 1, 2])))])
    elif kind == "pad":
        sketch.pad(
            data, sketch.each_axis([0, 1, 1, 2, -1]), sketch.each_axis([0, 1, 1, 2, -1]), sketch.pick([0.0, 0.0, 0.5])
        )
    elif kind == "pool":
        sketch.pool(data, taps, taps // 2 * sketch.pick([0, 1, 1]) * (taps > 1), stride, sketch.pick([0, 1, 1]))
    elif kind == "crop":
        sketch.slice(
            data,
            2 + int(sketch.random.integers(sketch.axes)),
            sketch.pick([0, 1, -3]),
            sketch.pick([END, -1, 8]),
            sketch.pick([1, 1, 2]),
        )
    elif kind == "channels":
        start = int(sketch.random.integers(channels))
        sketch.slice(data, 1, start, int(sketch.random.integers(start + 1, channels + 1)))
    elif kind == "relu":
        sketch.node("Relu", [data])
    else:
        sketch.affine(data)


def spelled_sum(seed):
    """Branches that are one Conv, behind Pads of one kind and operators that do nothing, summed in any spelling."""
    sketch = Sketch(seed)
    sketch.opset = sketch.pick([13, 17, 19])
    channels, mode = (
        sketch.channels("x"),
        sketch.pick(["constant", "reflect", "edge", "wrap"][: 3 + sketch.opset // 19]),
    )

    def whole(*values):
        return sketch.constant(values, np.int64)

    def branch(reach):
        sides = [0, 0, *[reach] * sketch.axes] * 2
        larger = sketch.resized("x", lengths=sketch.shapes["x"][:, 2:] + 2 * reach)
        wide = sketch.node("Pad", ["x", whole(*sides)], larger, mode=mode) if reach else "x"
        result = sketch.conv(wide, channels, 2 * reach + 1, 0, 0)
        return sketch.pick(
            [
                lambda: result,
                lambda: sketch.node("LeakyRelu", [result], alpha=1.0),
                lambda: sketch.node("PRelu", [result, sketch.constant(np.ones((channels, *[1] * sketch.axes)))]),
                lambda: sketch.node("Clip", [result]),
            ]
        )()

    def narrow_shortcut():
        sides = [0, 1, *[0] * sketch.axes, 0, 0, *[0] * sketch.axes]
        return sketch.node("Pad", [sketch.conv("x", channels - 1, 1, 0, 0), whole(*sides)], sketch.shapes["x"])

    makers = [lambda: branch(0), lambda: branch(1), lambda: "x", narrow_shortcut]
    branches = [branch(sketch.pick([1, 2])), *(sketch.pick(makers)() for _ in range(sketch.pick([1, 2, 3])))]
    if sketch.chance(0.5):
        axis = sketch.pick([0, -1])
        stack = sketch.node("Concat", [sketch.node("Unsqueeze", [each, whole(axis)]) for each in branches], axis=axis)
        return sketch.model([sketch.node("ReduceSum", [stack, whole(axis)], keepdims=0)])
    total = sketch.node("ConstantOfShape", [sketch.node("Shape", ["x"])])
    for each in branches:
        total = sketch.node("Add", [total, each])
    return sketch.model([total])


def _node_beyond_blocks(sketch, data):
    channels, shape, axes = sketch.channels(data), sketch.shapes[data], sketch.axes
    kind = sketch.pick(
        ["relu", "relu", "gain", "1x1", "1x1", "max", "mean", "resize", "gather", "shuffle", "siblings", "turn"]
    )
    if kind == "relu":
        sketch.node(sketch.pick(["Relu", "LeakyRelu", "Tanh"]), [data])
    elif kind == "gain":
        sketch.node(
            "Mul",
            [data, sketch.constant(sketch.random.uniform(sketch.pick([-1, 0.2, 0.2]), 2, (channels, *[1] * axes)))],
        )
    elif kind == "1x1":
        sketch.conv(data, sketch.pick([2, 8, 16]), 1, 0, 0)
    elif kind == "max":
        sketch.node("MaxPool", [data], kernel_shape=[3] * axes, pads=[1] * 2 * axes)
    elif kind == "mean":
        sketch.node("GlobalAveragePool", [data], sketch.resized(data, lengths=1))
    elif kind == "resize" and sketch.opset >= 13:
        by_size = not sketch.symbolic and sketch.chance(0.5)
        larger = sketch.resized(data, lengths=shape[:, 2:] * 2)
        target = ["", sketch.constant(larger[0], np.int64)] if by_size else [sketch.constant([1, 1, *[2] * axes])]
        sketch.node(
            "Resize", [data, "", *target], larger, mode=sketch.pick(["nearest", "linear"] if axes > 1 else ["nearest"])
        )
    elif kind == "gather":
        order = sketch.random.integers(-channels, channels, sketch.pick([2, channels]))
        sketch.node("Gather", [data, sketch.constant(order, np.int64)], sketch.resized(data, len(order)), axis=1)
    elif kind == "shuffle" and channels % 2 == 0 and not sketch.symbolic:
        apart = sketch.node("Reshape", [data, sketch.constant([1, 2, channels // 2, -1], np.int64)])
        turned = sketch.node("Transpose", [apart], perm=[0, 2, 1, 3])
        sketch.node("Reshape", [turned, sketch.constant(shape[0], np.int64)])
        del sketch.shapes[apart], sketch.shapes[turned]
    elif kind == "siblings":
        convs = [sketch.conv(data, 4, 1 + 2 * pad, pad, pad) for pad in sketch.random.integers(0, 2, 3)]
        sketch.concat([sketch.node(sketch.pick(["Relu", "Relu", "Tanh"]), [conv]) for conv in convs])
    elif kind == "turn":  # a residual with channels last
        last, first = [0, *range(2, axes + 2), 1], [0, axes + 1, *range(1, axes + 1)]
        a, b = (sketch.node("Transpose", [name], perm=last) for name in (data, sketch.conv(data, channels, 3, 1, 1)))
        scaled = sketch.node("Mul", [a, sketch.weight(channels)])
        total = sketch.node("Add", [scaled, b])
        sketch.node("Transpose", [total], perm=first)
        for name in (a, b, scaled, total):
            del sketch.shapes[name]


def one_block(seed):
    """A KxK Conv and branches that all fit inside it, in any order."""
    sketch = Sketch(seed)
    channels, ring, stride = sketch.channels("x"), sketch.each_axis([1, 1, 2]), sketch.each_axis([1, 1, 2])
    groups = sketch.pick([1, 1, 2, channels])
    out = channels * sketch.pick([1, 1, 2])

    def normalised(name):
        for _ in range(sketch.pick([0, 1, 1, 2])):
            name = sketch.affine(name)
        return name

    def window(data, reach, dilation=1, pad=None):
        pad = reach * dilation if pad is None else pad
        return sketch.conv(data, out, 2 * reach + 1, pad, pad, stride, dilation, groups)

    def widened(width):
        if sketch.chance(0.5):
            return normalised(sketch.conv("x", width, 1, ring, ring, groups=groups))
        return normalised(sketch.conv(sketch.pad("x", ring, ring), width, 1, 0, 0, groups=groups))

    makers = [
        lambda: window("x", sketch.random.integers(0, ring + 1)),
        lambda: window("x", 1, ring),
        lambda: window(widened(channels * sketch.pick([1, 2])), ring, pad=0),
        lambda: window(sketch.conv("x", channels, 1, 0, 0, groups=groups, bias=False), ring),
        lambda: sketch.pool(widened(out), 2 * ring + 1, 0, stride),
        lambda: sketch.conv(normalised(window("x", ring)), out, 1, 0, 0, groups=groups),
    ]
    if out == channels:
        makers.append(lambda: sketch.pool("x", 2 * ring + 1, ring, stride))
        makers += [lambda: "x"] * bool((stride == 1).all())
    branches = [window("x", ring), *(sketch.pick(makers)() for _ in range(sketch.random.integers(1, 7)))]
    branches = [normalised(branch) for branch in branches]
    while len(branches) > 1:
        sketch.random.shuffle(branches)
        op, count = sketch.pick([("Add", 2), ("Add", 2), ("Sub", 2), ("Sum", 2), ("Sum", len(branches))])
        total = sketch.node(op, branches[:count])
        branches = [normalised(total) if sketch.chance(0.2) else total, *branches[count:]]
    return sketch.model(branches)
