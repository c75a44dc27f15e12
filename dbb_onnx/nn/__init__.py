"""The training side, in PyTorch: `convert` a model, train it, `export` it. Needs the `torch` extra."""

from dbb_onnx.nn.block import PRESETS, DiverseBranchBlock
from dbb_onnx.nn.conversion import convert
from dbb_onnx.nn.exporting import export

__all__ = ["PRESETS", "DiverseBranchBlock", "convert", "export"]
