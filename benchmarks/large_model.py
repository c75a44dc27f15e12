"""Optimize a generated model of 3 GB and print the peak memory. Run `python -m benchmarks.large_model` on Linux."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.processes import OPTIMIZE, usage
from dbb_onnx.files.storage import point_to

WIDTH, LAYERS = 4096, 48
BLOCK = """<ir_version: 8, opset_import: ["" : 17]>
g (float[1,64,8,8] x) => (float[1,4096] t48) {
  a = Conv<pads=[1,1,1,1]>(x, large)
  b = Conv(x, small)
  sum = Add(a, b)
  t0 = Flatten(sum)
}"""


def generate(path: Path) -> None:
    """One block, and then layers that have nothing to merge."""
    model, random = onnx.parser.parse_model(BLOCK), np.random.default_rng(0)
    for name, size in (("large", 3), ("small", 1)):
        weight = random.standard_normal((64, 64, size, size), np.float32) / 24
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    with path.with_name("weights.bin").open("wb") as file:
        for layer in range(LAYERS):
            tensor = model.graph.initializer.add(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            point_to(tensor, "weights.bin", file.tell(), 4 * WIDTH**2)
            file.write(((random.random((WIDTH, WIDTH), np.float32) - 0.5) / 16).tobytes())
            model.graph.node.append(helper.make_node("MatMul", [f"t{layer}", tensor.name], [f"m{layer}"]))
            model.graph.node.append(helper.make_node("Relu", [f"m{layer}"], [f"t{layer + 1}"]))
    path.write_bytes(model.SerializeToString())


def main() -> None:
    with TemporaryDirectory() as folder:
        source, output = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        generate(source)
        for option in ("--no-verify", "--strict"):
            print(f"{option}: {usage([*OPTIMIZE, source, output, option])}")


if __name__ == "__main__":
    main()
