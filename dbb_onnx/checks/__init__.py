"""Verification on onnxruntime: of each replaced region, and of two whole models."""
