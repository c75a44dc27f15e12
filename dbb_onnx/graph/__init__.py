"""A view of a model's graphs that knows shapes and constants, and the means to match and rewrite it."""

from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph

__all__ = ["Builder", "Graph", "Node", "Rewrite", "Tensor"]
