"""The training side, in PyTorch: `convert` a model, train it, `export` or `merge` it. Needs the `torch` extra."""

from dbb_onnx.nn.block import PRESETS, DiverseBranchBlock
from dbb_onnx.nn.conversion import convert
from dbb_onnx.nn.exporting import export
from dbb_onnx.nn.merging import merge

__all__ = ["PRESETS", "DiverseBranchBlock", "convert", "export", "merge"]
