"""The rewrites, one family a file. `dbb_onnx.pipeline` lists them in order."""
