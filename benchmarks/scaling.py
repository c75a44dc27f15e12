"""How the command's time and memory grow with nodes, weights and depth. Run `python -m benchmarks.scaling`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, compose, helper, numpy_helper

from benchmarks import networks
from benchmarks.close_calls import Conv, stack
from benchmarks.processes import OPTIMIZE, usage


def side_by_side(model: ModelProto, copies: int) -> ModelProto:
    parts = [compose.add_prefix_graph(model.graph, f"{index}/") for index in range(copies)]
    result = helper.make_model(parts[0], ir_version=model.ir_version, opset_imports=model.opset_import)
    for part in parts[1:]:
        result.graph.MergeFrom(part)
    return result


def chain(layers: int) -> ModelProto:
    """Linear from end to end, so that it is one region and becomes one Conv."""
    model = stack([[Conv(8, 8)] * layers], side=8, layers=1)
    for tensor in model.graph.initializer:  # rotations, so that nothing fades away
        rotation = np.linalg.qr(numpy_helper.to_array(tensor).reshape(8, 8))[0]
        tensor.raw_data = rotation.tobytes()
    return model


def random_chain(layers: int) -> ModelProto:
    """Its product leaves the range of float32 again and again."""
    model = stack([[Conv(8, 8)] * layers], side=8, layers=1)
    for tensor in model.graph.initializer:
        tensor.raw_data = (2 * numpy_helper.to_array(tensor)).tobytes()
    return model


def residual_steps(steps: int) -> ModelProto:
    model = stack([[Conv(8, 8)] * steps], side=8, layers=1)
    *convs, last = model.graph.node
    nodes = []
    for conv in convs:
        result, conv.output[0] = conv.output[0], f"{conv.output[0]}_branch"
        nodes += [conv, helper.make_node("Add", [conv.input[0], conv.output[0]], [result])]
    return _with_nodes(model, [*nodes, last])


def wide_concat(convs: int) -> ModelProto:
    model = stack([[Conv(8, 8)] * convs], side=8, layers=1)
    *nodes, last = model.graph.node
    for node in nodes:
        node.input[0] = "x"
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 8 * convs
    return _with_nodes(
        model, [*nodes, helper.make_node("Concat", [node.output[0] for node in nodes], last.output, axis=1)]
    )


def _with_nodes(model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    graph = helper.make_graph(nodes, "steps", model.graph.input, model.graph.output, model.graph.initializer)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        resnet = onnx.load(networks.exported("dbb_resnet18", folder)[0])
        block = [[Conv(512, 512, (3, 3))], [Conv(512, 512), Conv(512, 512, (3, 3))]]
        jobs = {
            "DBB ResNet-18": lambda: resnet,
            "Ten of it side by side": lambda: side_by_side(resnet, 10),
            "4 wide blocks": lambda: stack(block, side=7, layers=4),
            "40 wide blocks": lambda: stack(block, side=7, layers=40),
            "A chain of 500 Convs": lambda: chain(500),
            "A chain of 5,000 Convs": lambda: chain(5000),
            "300 random 1x1s": lambda: random_chain(300),
            "3,000 random 1x1s": lambda: random_chain(3000),
            "200 residual steps": lambda: residual_steps(200),
            "2,000 residual steps": lambda: residual_steps(2000),
            "A Concat of 600 Convs": lambda: wide_concat(600),
            "A Concat of 6,000 Convs": lambda: wide_concat(6000),
        }
        print("| Model | Nodes | MB | `--no-verify` | Verified |\n| --- | ---: | ---: | ---: | ---: |")
        for label, make in jobs.items():
            model, path = make(), folder / "in.onnx"
            onnx.save(model, path)
            used = [usage([*OPTIMIZE, path, folder / "out.onnx", option]) for option in ("--no-verify", "--verify")]
            print(f"| {label} | {len(model.graph.node):,} | {path.stat().st_size / 1e6:,.1f} | {used[0]} | {used[1]} |")


if __name__ == "__main__":
    main()
