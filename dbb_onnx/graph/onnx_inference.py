"""What ONNX's own inference makes of one node, and how far that is believed."""

from collections.abc import Mapping, Sequence

from onnx import NodeProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from dbb_onnx.algebra import Dim, Size, guess
from dbb_onnx.algebra.size import unknown
from dbb_onnx.errors import Refusal
from dbb_onnx.files import protos
from dbb_onnx.graph.facts import INDICES, SMALL, Fact, input_fact, of_rank
from dbb_onnx.graph.nodes import UNKNOWN, Node
from dbb_onnx.graph.operators import REDUCTIONS
from dbb_onnx.graph.validity import Invalid

# onnxruntime gives these the sizes that ONNX infers. Of any other operator, only types and ranks are believed.
_AGREED = REDUCTIONS | {
    *("Constant", "Shape", "Size", "Cast", "CastLike", "Squeeze", "Unsqueeze", "Split", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherElements", "GatherND", "OneHot", "EyeLike", "ArgMax", "ArgMin", "TopK", "NonZero", "Unique"),
    *("Gemm", "LSTM", "GRU", "RNN", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "GridSample", "RoiAlign"),
    *("Dropout", "BatchNormalization", "LayerNormalization", "IsNaN", "IsInf", "NonMaxSuppression", "Compress"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger", "DeformConv"),
    *("MatMulInteger", "QLinearMatMul", "Attention", "RMSNormalization", "Bernoulli", "RandomNormal", "RandomUniform"),
    *("RandomNormalLike", "RandomUniformLike", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"),
    *("CenterCropPad", "MaxUnpool", "Col2Im", "AffineGrid"),
}


def believed(node: Node, opset: int) -> list[Fact]:
    facts = claimed(node, opset)
    has_scores = node.op == "Attention" and len(facts) > 3  # whose length ONNX takes without the past
    if has_scores or (node.op == "NonZero" and node.inputs[0].fact.shape == ()):
        node.is_disputed = True
    elif node.op in _AGREED:
        return facts
    return [fact if fact.shape is None else of_rank(fact.dtype, fact.shape) for fact in facts]


def rejects_as_declared(node: Node, opset: int, declarations: Mapping[str, TypeProto]) -> bool:
    """Whether what the file states of its operands is enough for ONNX to call a node invalid."""
    stated = [
        input_fact(declarations.get(tensor.name, TypeProto())) if tensor.is_computed else tensor.fact
        for tensor in node.operands
    ]
    try:
        claimed(node, opset, stated)
    except Invalid:
        return True
    return False


def claimed(node: Node, opset: int, operands: Sequence[Fact] = ()) -> list[Fact]:
    """Raises `Invalid` where a runtime that knew as much would refuse to load the model."""
    facts = zip(node.operands, operands or [tensor.fact for tensor in node.operands], strict=True)
    known = {tensor.name: fact for tensor, fact in facts if tensor.name}
    names: dict[Size, str] = {}
    types, data = {}, {}
    proto = NodeProto(input=[t.name for t in node.operands], output=[t.name for t in node.outputs])
    protos.copy_fields(node.proto, proto, {"input", "output", "domain", "name", "doc_string"})
    try:
        for name, fact in known.items():
            dims = [names.setdefault(d, f"d{len(names)}") if isinstance(d, Size) else d for d in fact.shape or ()]
            types[name] = helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else dims)
            if fact.constant and fact.elements <= (SMALL if fact.dtype in INDICES else 8):
                data[name] = numpy_helper.from_array(fact.value())
        found = shape_inference.infer_node_outputs(
            defs.get_schema(node.kind, opset), proto, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        if all(fact.dtype for fact in known.values()):  # else that is what it objects to
            raise Invalid(str(error).partition("\n")[0]) from error
        return [UNKNOWN] * len(node.outputs)
    except (Refusal, RuntimeError, ValueError):
        return [UNKNOWN] * len(node.outputs)
    sizes = {name: size for size, name in names.items()}
    like = node.inputs[0].fact.shape or () if node.arity else ()
    return [_decode(found.get(tensor.name, TypeProto()), sizes, like) for tensor in node.outputs]


def _decode(found: TypeProto, sizes: dict[str, Size], like: tuple[Dim, ...]) -> Fact:
    """A size that ONNX cannot tell is guessed to be that of `like` on the same axis, where the ranks are equal."""
    tensor = found.tensor_type
    if not tensor.HasField("shape"):
        return Fact(tensor.elem_type)
    likely = map(guess, like) if len(like) == len(tensor.shape.dim) else [16] * len(tensor.shape.dim)
    dims: list[Dim] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else sizes.get(dim.dim_param) or unknown(size)
        for dim, size in zip(tensor.shape.dim, likely, strict=True)
    ]
    return Fact(tensor.elem_type, tuple(dims))
