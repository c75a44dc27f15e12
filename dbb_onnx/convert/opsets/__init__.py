"""Convert to another opset: up with onnx's converter, and down with our own, as it can seldom do that."""
