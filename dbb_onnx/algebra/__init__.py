"""The mathematics of merging, in NumPy alone.

A `form.Form` describes a tensor as `bias + sum of terms`. A `term.Term` is one convolution of one source
tensor: a `window` in space, a `wiring` between channels and a weight. `kernel` holds the arithmetic on
weights, `lowering` turns a form back into operations, and `cost` prices them.
"""

# The words that the layers above use all the time.
from dbb_onnx.algebra.affine import Affine
from dbb_onnx.algebra.form import Form, Move
from dbb_onnx.algebra.lazy import Array, Lazy
from dbb_onnx.algebra.size import Dim, Shape, Size, guess, is_static, volume
from dbb_onnx.algebra.size_functions import END
from dbb_onnx.algebra.term import Filter, Kind, Layout, Term
from dbb_onnx.algebra.window import POINT, Axis, Window
from dbb_onnx.algebra.wiring import Wiring
