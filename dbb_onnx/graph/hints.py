"""What the readers of a tensor tell about it, where its producer tells too little: a custom operator, say."""

from collections.abc import Callable, Iterable, Sequence

from dbb_onnx.algebra import Dim, guess
from dbb_onnx.algebra.size import unknown
from dbb_onnx.graph.facts import REALS, Fact, with_size
from dbb_onnx.graph.nodes import Node, Tensor


def infer_with_hints(nodes: Sequence[Node], tensors: Iterable[Tensor], infer: Callable[[Node], None]) -> None:
    """Infer once, gathering ranks and channel counts from readers. If there were any, infer again with them."""
    told: dict[Tensor, Fact] = {}
    channels: dict[Dim, tuple[int, int]] = {}  # for a symbolic size, its value and its tensors' element type
    for node in nodes:
        if node.inputs and (data := node.inputs[0]).fact.shape is None and (rank := _rank(node)):
            data.fact = told[data] = Fact(data.fact.dtype, (unknown(1), *(unknown() for _ in range(rank - 1))))
            data.has_hinted_rank = True
        if found := channels_by_weight(node):
            data, dtype = node.inputs[0], node.inputs[1].fact.dtype
            channels[data.fact.dims[found[0]]] = found[1], dtype
            data.fact = told[data] = with_size(Fact(data.fact.dtype or dtype, data.fact.shape), *found)
        infer(node)
    if not told:
        return
    for tensor in tensors:  # the same size, in the tensors that it came through
        for axis, dim in enumerate(tensor.fact.shape or ()):
            if dim in channels:
                size, dtype = channels[dim]
                dtype = tensor.fact.dtype or (dtype if tensor in told else 0)
                tensor.fact = told[tensor] = with_size(Fact(dtype, tensor.fact.shape), axis, size)
    for node in nodes:
        infer(node)
        for tensor in (tensor for tensor in node.outputs if tensor in told):
            new, old = tensor.fact, told[tensor]
            pairs = zip(new.shape or old.dims, old.dims, strict=False)
            tensor.fact = Fact(new.dtype or old.dtype, tuple(b if isinstance(b, int) else a for a, b in pairs))


def _rank(node: Node) -> int:
    """Of a node's first operand, or zero."""
    second = (node.operand(1) or node.outputs[0]).fact.shape if node.outputs else None
    match node.op:
        case "Conv" | "ConvTranspose" | "Gemm" if second:
            return len(second)
        case "Transpose":
            return len(node.attributes.get("perm", ()))
        case "Pad" if node.arity == 1:
            return len(node.attributes.get("pads", ())) // 2
        case "Pad" if node.arity < 4 and second and node.inputs[1].fact.constant:
            return guess(second[0]) // 2
    return 0


def channels_by_weight(node: Node) -> tuple[int, int] | None:
    """If the channels of a node's input are symbolic: their axis, and their number according to its weight."""
    if node.op not in ("Conv", "ConvTranspose", "BatchNormalization", "Gemm", "MatMul") or node.arity < 2:
        return None
    shape, weight, axis = node.inputs[0].fact.shape or (), node.inputs[1].fact, -1 if node.op == "MatMul" else 1
    if (
        len(shape) < 2
        or isinstance(shape[axis], int)
        or not (weight.constant and weight.shape and weight.dtype in REALS)
    ):
        return None
    if node.attributes.get("transA") or (node.op == "MatMul" and len(weight.shape) != 2):
        return None
    if len(weight.shape) > 1 and (node.op == "Conv" or node.attributes.get("transB")):
        return axis, guess(weight.shape[1]) * node.attributes.get("group", 1)
    return axis, guess(weight.shape[0])
