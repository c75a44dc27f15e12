"""ONNX files, and a view of their graphs that knows shapes and constants and can be edited."""
