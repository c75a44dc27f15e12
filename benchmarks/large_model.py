"""Optimize generated models of 1 GB and 4 GB, and print the peak memory. Run `python -m benchmarks.large_model`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import GraphProto, TensorProto, helper

from benchmarks.processes import OPTIMIZE, usage
from dbb_onnx.files.storage import point_to

WIDTH, RANK = 4096, 16


def generate(path: Path, layers: int) -> None:
    """Fully connected layers of 64 MiB, each with a LoRA adapter beside it."""
    ends = [helper.make_tensor_value_info(f"t{at}", TensorProto.FLOAT, ["tokens", WIDTH]) for at in (0, layers)]
    graph, random = GraphProto(name="adapted", input=ends[:1], output=ends[1:]), np.random.default_rng(0)
    with path.with_name("weights.bin").open("wb") as file:

        def product(operand: str, result: str, rows: int, columns: int) -> None:
            weight = graph.initializer.add(name=f"{result}_weight", data_type=TensorProto.FLOAT, dims=[rows, columns])
            point_to(weight, "weights.bin", file.tell(), 4 * rows * columns)
            file.write(((random.random((rows, columns), np.float32) - 0.5) * (12 / rows) ** 0.5).tobytes())
            graph.node.append(helper.make_node("MatMul", [operand, weight.name], [result]))

        for at in range(layers):
            product(f"t{at}", f"base{at}", WIDTH, WIDTH)
            product(f"t{at}", f"down{at}", WIDTH, RANK)
            product(f"down{at}", f"up{at}", RANK, WIDTH)
            graph.node.append(helper.make_node("Add", [f"base{at}", f"up{at}"], [f"sum{at}"]))
            graph.node.append(helper.make_node("Relu", [f"sum{at}"], [f"t{at + 1}"]))
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())


def main() -> None:
    print("| Model | `--no-verify` | `--strict` |\n| --- | ---: | ---: |")
    for layers in (16, 64):
        with TemporaryDirectory() as folder:
            generate(source := Path(folder, "in.onnx"), layers)
            used = []
            for option in ("--no-verify", "--strict"):
                with TemporaryDirectory() as outputs:
                    used.append(usage([*OPTIMIZE, source, Path(outputs, "out.onnx"), option]))
            print(f"| {layers // 16} GiB | {used[0]} | {used[1]} |")


if __name__ == "__main__":
    main()
