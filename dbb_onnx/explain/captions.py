"""A few words for a node, such as "Conv 3x3 stride 2"."""

from dbb_onnx.algebra import guess
from dbb_onnx.graph import Node


def kernel_size(node: Node) -> str:
    is_conv = node.op.startswith("Conv")
    sizes = (node.inputs[1].fact.shape or ())[2:] if is_conv else node.attributes.get("kernel_shape", ())
    return "x".join(str(guess(size)) for size in sizes)


def caption(node: Node) -> str:
    if node.op not in ("Conv", "ConvTranspose", "AveragePool", "MaxPool"):
        return "BatchNorm" if node.op == "BatchNormalization" else node.kind
    words = [node.op, kernel_size(node)]
    if (groups := node.attributes.get("group", 1)) > 1:
        words.append("depthwise" if (node.inputs[1].fact.shape or ())[1:2] == (1,) else f"in {groups} groups")
    for name in ("stride", "dilation"):
        if max(steps := node.attributes.get(f"{name}s", ()), default=1) > 1:
            words.append(f"{name} {'x'.join(map(str, dict.fromkeys(steps)))}")
    return " ".join(words)
