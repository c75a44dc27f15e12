"""A view of a model's graphs that knows shapes and constants, and the means to match and rewrite it."""

# The words that the layers above use all the time.
from dbb_onnx.graph.builder import Builder
from dbb_onnx.graph.context import Context, InputShapes
from dbb_onnx.graph.facts import COMMON_REALS, INDICES, REALS, Fact
from dbb_onnx.graph.matching import Number, Op, Pattern, match, matched_nodes
from dbb_onnx.graph.nodes import Node, Tensor
from dbb_onnx.graph.operators import ELEMENTWISE, FILTER_OPS, RESHAPES, VIEWS
from dbb_onnx.graph.patches import Way, walk
from dbb_onnx.graph.rewrite import Rewrite
from dbb_onnx.graph.view import Graph
