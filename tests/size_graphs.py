"""Seeded graphs full of arithmetic on sizes. Steps are drawn blindly, and kept if onnxruntime can run them."""

import random

import numpy as np
import onnx
from helpers import run
from onnx import TensorProto, helper, numpy_helper

SIZES = [(2, 6, 3), (3, 4, 7), (1, 1, 1), (2, 2, 0), (1, 9, 2)]  # batch, new, past
LAST = 2**63 - 1


def inputs_at(sizes):
    batch, new, past = sizes
    noise = np.random.default_rng(0).normal
    return {"x": np.float32(noise(size=(batch, new, 4))), "past": np.float32(noise(size=(batch, past, 4)))}


def exposing(nodes, names):
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", length, 4])
        for name, length in (("x", "new"), ("past", "past"))
    ]
    graph = helper.make_graph(nodes, "sizes", inputs, list(map(helper.make_empty_tensor_value_info, names)))
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def attempt(model, sizes):
    """None where onnxruntime refuses, which it does with exceptions that have no common base."""
    try:
        return run(model, inputs_at(sizes))
    except Exception:
        return None


class Sketch:
    def __init__(self, seed):
        self.random, self.nodes, self.count = random.Random(seed), [], 0
        self.ranks = {"x": 3, "past": 3}

    def node(self, op, *inputs, **attributes):
        self.count += 1
        self.nodes.append(helper.make_node(op, inputs, [f"t{self.count}"], **attributes))
        return f"t{self.count}"

    def constant(self, values, dtype=np.int64):
        return self.node("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def pick(self, *options):
        return self.random.choice(options)

    def tensor(self):
        return self.pick(*self.ranks, *[list(self.ranks)[-1]] * 2)

    def size(self, depth=2):
        """A list of one integer, which may be zero or negative."""
        kind = self.random.random()
        if kind < 0.25:
            return self.constant([self.pick(-3, -1, 0, 1, 1, 2, 4)])
        if kind < 0.7 or not depth:
            tensor = self.tensor()
            return self.node("Gather", self.node("Shape", tensor), self.constant([self.axis(tensor)]))
        op = self.pick("Add", "Add", "Sub", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Neg")
        others = [self.constant([self.pick(2, 3, -2)])] if op in ("Div", "Mod") else [self.size(depth - 1)]
        return self.node(op, self.size(depth - 1), *others[: op != "Neg"])

    def axis(self, tensor):
        return self.random.randrange(-self.ranks[tensor], self.ranks[tensor] or 1)

    def sizes(self, count):
        return self.node("Concat", *(self.size() for _ in range(count)), axis=0)

    def scalar(self):
        return self.node("Squeeze", self.size(), self.constant([0]))

    def branch(self, tensor):
        outer, self.nodes = self.nodes, []
        result = self.step(tensor)
        body, self.nodes = self.nodes, outer
        return helper.make_graph(body, "branch", [], [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)])

    def step(self, x):
        node, axis = self.node, self.axis(x)
        return self.pick(
            lambda: node("Reshape", x, node("Concat", self.sizes(self.pick(1, 2)), self.constant([-1]), axis=0)),
            lambda: node("Reshape", node("Flatten", x, axis=axis), node("Shape", x), allowzero=self.pick(0, 1)),
            lambda: node("Slice", x, self.size(), self.pick(self.size(), self.constant([LAST])), self.constant([axis])),
            lambda: node(
                "Slice", x, self.size(), self.size(), self.constant([axis]), self.constant([self.pick(2, -1)])
            ),
            lambda: node("Concat", x, self.tensor(), axis=axis),
            lambda: node(self.pick("Add", "Mul", "Max"), x, self.tensor()),
            lambda: node("Add", x, node("ConstantOfShape", node("Shape", self.tensor()))),
            lambda: node("Cast", node("Range", self.scalar(), self.scalar(), self.constant(self.pick(1, 2, -1))), to=1),
            lambda: node("Cast", self.sizes(2), to=1),
            lambda: node("Cast", node(self.pick("Equal", "Less"), self.size(), self.size()), to=1),
            lambda: node("Expand", x, self.sizes(self.pick(1, 3))),
            lambda: node("Tile", x, self.sizes(self.ranks[x] or 1)),
            lambda: node("Unsqueeze", x, self.constant([axis])),
            lambda: node("Squeeze", x, *self.pick([], [self.constant([axis])])),
            lambda: node("Transpose", x),
            lambda: node("MatMul", x, self.constant(np.arange(16).reshape(4, 4) / 9 - 1, np.float32)),
            lambda: node(
                "If", node("Less", self.size(), self.size()), then_branch=self.branch(x), else_branch=self.branch(x)
            ),
        )()


def size_graph(seed, steps=12):
    sketch = Sketch(seed)
    for _ in range(steps):
        kept = list(sketch.nodes)
        name = sketch.step(sketch.tensor())
        values = attempt(exposing(sketch.nodes, [name]), SIZES[0])
        if values and 0 < values[0].size < 2000 and values[0].ndim < 6:
            sketch.ranks[name] = values[0].ndim
        else:
            sketch.nodes = kept
    last = sketch.node("Tanh", sketch.tensor())
    model = exposing(sketch.nodes, [last, *list(sketch.ranks)[2::2]])
    return onnx.shape_inference.infer_shapes(model) if seed % 3 == 0 else model
