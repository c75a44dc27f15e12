from dbb_onnx.cli import main

main(prog_name="dbb-onnx")
