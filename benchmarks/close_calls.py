"""Time small blocks apart and merged, and set the cost model's choice beside the winner.

Run `python -m benchmarks.close_calls`.
"""

from math import prod
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dbb_onnx import apply_passes, bench

LAYERS = 4  # so that the layout changes at each end weigh little


class Conv(NamedTuple):
    reads: int
    writes: int
    kernel: tuple[int, int] = (1, 1)
    groups: int = 1


class Call(NamedTuple):
    name: str
    side: int
    branches: list[list[Conv]]
    merged: Conv


def calls(c: int, side: int) -> list[Call]:
    def depthwise(*kernel: int) -> Conv:
        return Conv(c, c, (kernel[0], kernel[-1]), c)

    def dense(*kernel: int, groups: int = 1) -> Conv:
        return Conv(c, c, (kernel[0], kernel[-1]), groups)

    shapes = {
        "1x3 + 3x1": ([[dense(1, 3)], [dense(3, 1)]], dense(3)),
        "1x3 then 3x1": ([[dense(1, 3), dense(3, 1)]], dense(3)),
        "depthwise 1x3 + 3x1": ([[depthwise(1, 3)], [depthwise(3, 1)]], depthwise(3)),
        "depthwise 1x5 + 5x1": ([[depthwise(1, 5)], [depthwise(5, 1)]], depthwise(5)),
        "depthwise 1x5 then 5x1": ([[depthwise(1, 5), depthwise(5, 1)]], depthwise(5)),
        "depthwise 3x3 then 1x1": ([[depthwise(3), dense(1)]], dense(3)),
        "depthwise 3x3 + 1x1 in pairs": ([[depthwise(3)], [dense(1, groups=c // 2)]], dense(3, groups=c // 2)),
        "3x3 in two groups + 1x1": ([[dense(3, groups=2)], [dense(1)]], dense(3)),
        "3x3 in pairs + 1x1": ([[dense(3, groups=c // 2)], [dense(1)]], dense(3)),
        "1x1 to a half and back": ([[Conv(c, c // 2), Conv(c // 2, c)]], dense(1)),
        "1x1 to a quarter and back": ([[Conv(c, c // 4), Conv(c // 4, c)]], dense(1)),
        "1x1 to three quarters, then 3x3": ([[Conv(c, c * 3 // 4), Conv(c * 3 // 4, c, (3, 3))]], dense(3)),
    }
    return [Call(f"{name}, {c} channels", side, *shape) for name, shape in shapes.items()]


def stack(branches: list[list[Conv]], side: int, layers: int = LAYERS) -> ModelProto:
    nodes, weights, random = [], [], np.random.default_rng(0)

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def branch(data: str, convs: list[Conv]) -> str:
        for reads, writes, kernel, groups in convs:
            shape = (writes, reads // groups, *kernel)
            weight = random.normal(0, prod(shape[1:]) ** -0.5, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(weight, f"w{len(weights)}"))
            data = add("Conv", data, weights[-1].name, group=groups, pads=[size // 2 for size in kernel] * 2)
        return data

    data = "x"
    for _ in range(layers):
        ends = [branch(data, convs) for convs in branches]
        data = add("Relu", add("Add", *ends) if len(ends) > 1 else ends[0])
    shape = [1, branches[0][0].reads, side, side]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("x", data))
    graph = helper.make_graph(nodes, "call", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    losses = []
    for call in (call for size in ((8, 56), (16, 56), (32, 56), (64, 28), (256, 14)) for call in calls(*size)):
        apart, merged = stack(call.branches, call.side), stack([[call.merged]], call.side)
        merges = len(apply_passes(apart).graph.node) == len(merged.graph.node)
        before, after = (each.median for each in bench(apart, merged, threads=1, seconds=0.4))
        losses.append((merges, (after if merges else before) / min(before, after)))
        verdict = "  <- the slower choice" if losses[-1][1] > 1.03 else ""
        print(f"{call.name:48} merged takes {after / before:5.2f}x  {'merges' if merges else 'stays'}{verdict}")
    for merges, label in ((True, "merged"), (False, "left")):
        own = [loss for choice, loss in losses if choice == merges]
        behind = sum(loss > 1.03 for loss in own)
        print(f"{len(own)} {label}: {behind} over 3% behind the other choice, at worst {max(own):.2f}x")


if __name__ == "__main__":
    main()
