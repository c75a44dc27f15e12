"""Conv, ConvTranspose, Gemm and MatMul as filters."""

from contextlib import suppress

import numpy as np

from dbb_onnx.algebra import POINT, Array, Filter, Form, Kind, Lazy, Wiring, kernel
from dbb_onnx.algebra.term import channels_first, channels_last
from dbb_onnx.errors import Refusal
from dbb_onnx.graph import REALS, Node, Tensor
from dbb_onnx.graph.windows import read_window, verbatim_window
from dbb_onnx.linear.op import LinearOp, Rule, source_form


def conv(node: Node, output: Tensor) -> LinearOp | None:
    weight, shape = _weight(node.inputs[1])
    if not len(shape) == len(node.inputs[0].fact.dims) == len(output.fact.dims) > 2:
        raise Refusal("its weight's shape does not fit its input's")
    rows, columns = shape[:2]
    groups = node.attributes.get("group", 1)
    try:
        window = read_window(node)
    except Refusal:
        window = verbatim_window(node)
    if groups < 1 or rows % groups:
        raise Refusal("its number of groups does not divide its channels")
    reads, writes = columns * groups, rows
    if node.op == "ConvTranspose":
        weight, reads, writes = Lazy(kernel.swap_sides, weight, groups), writes, reads
    part = Filter(Kind.CONV, Wiring(range(reads), range(writes), groups), window, weight)

    bias = None
    if given := node.operand(2):
        bias, shape = _weight(given)
        if shape != (writes,):
            raise Refusal("its bias does not have one value for each output channel")

    def apply(form: Form) -> Form:
        return form.through(part).shifted(bias) if bias else form.through(part)

    return LinearOp(node.inputs[:1], apply, channels_first(len(window) + 2), is_filter=True)


def matrix_product(node: Node, output: Tensor) -> LinearOp | None:
    """A 1x1 Conv on a tensor whose channels come last."""
    attributes, rank = node.attributes, len(node.inputs[0].fact.dims)
    if (node.inputs[1].fact.constant is None and not node.inputs[1].is_overridable) or rank < 2:
        return None
    stored, shape = _weight(node.inputs[1])
    if len(shape) != 2:
        return None
    writes, reads = shape if attributes.get("transB") else shape[::-1]

    def as_kernel(matrix: Array) -> Array:
        rows: Array = attributes.get("alpha", 1.0) * (matrix if attributes.get("transB") else matrix.T)
        return rows.reshape(writes, reads, *(1,) * (rank - 2))

    part = Filter(Kind.MATRIX, Wiring(range(reads), range(writes)), (POINT,) * (rank - 2), Lazy(as_kernel, stored))
    given, perm = node.operand(2), (1, 0) if attributes.get("transA") else None
    bias = None if given is None else np.multiply(attributes.get("beta", 1.0), kernel.widened(given.value()))

    def apply(form: Form) -> Form:
        form = (form.transposed(perm) if perm else form).through(part)
        return form if bias is None else form.shifted(Lazy.of(form.per_channel(bias)))

    return LinearOp(node.inputs[:1], apply, channels_last(rank), perm, is_filter=True)


def _weight(tensor: Tensor) -> tuple[Lazy[Array], tuple[int, ...]]:
    if tensor.fact.constant is None or not tensor.fact.elements:
        raise tensor.not_constant()
    return Lazy(kernel.widened, tensor.fact.constant), tensor.fact.dims  # type: ignore[return-value]


# These are what the other rules merge into, so they are always on.
FILTER_RULES: dict[str, Rule] = {"Conv": conv, "ConvTranspose": conv, "Gemm": matrix_product, "MatMul": matrix_product}


def filter_op(node: Node | None) -> LinearOp | None:
    """Of a node that is a Conv or a matrix product with constant real weights."""
    if node and node.op in FILTER_RULES and node.outputs[0].fact.dtype in REALS and node.inputs[0].is_data:
        with suppress(Refusal):
            op = FILTER_RULES[node.op](node, node.outputs[0])
            return None if op and op.perm else op
    return None


def filter_form(node: Node) -> Form | None:
    """The result of such a node, in terms of its input."""
    if (op := filter_op(node)) and op.layout:
        with suppress(Refusal):
            return op.apply(source_form(node.inputs[0], op.layout, node.context.target.costs))
    return None
