"""A written model has the bytes that protobuf would give it. OpenVINO refuses some other orders of fields."""

import onnx
import pytest
from helpers import command, parse
from onnx import TensorProto
from test_files import WIDE

from dbb_onnx import optimize
from dbb_onnx.files import wire

UNKNOWN_FIELD = b"\xf8\x07\x01"  # number 127


def annotated(channels):
    """With fields on both sides of the graph, of the initializers and of the raw data."""
    model = parse(WIDE.replace("16", str(channels)))
    for part in (model, model.graph, *model.graph.initializer):
        part.doc_string = "kept"
        part.metadata_props.add(key="kept", value="too")
    model.graph.initializer[2].data_location = TensorProto.DEFAULT
    model.graph.initializer[2].MergeFromString(UNKNOWN_FIELD)
    return model


@pytest.mark.parametrize("channels", [4, 64])
def test_every_way_of_writing_gives_protobufs_bytes(channels, tmp_path):
    model, source, output = annotated(channels), tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(model, source)
    result, report = optimize(model, output, verify=False)
    expected = result.SerializeToString()
    assert (output.read_bytes(), report.after.file_bytes) == (expected, len(expected))
    assert optimize(source, verify=False).model.SerializeToString() == expected
    for each in (source, output):
        assert command("optimize", each, output, "--no-verify").exit_code == 0
        assert output.read_bytes() == expected


def test_a_model_with_a_data_file_has_protobufs_bytes(tmp_path):
    onnx.save(annotated(64), tmp_path / "in.onnx", save_as_external_data=True)
    optimize(tmp_path / "in.onnx", output := tmp_path / "out.onnx", verify=False)
    assert output.read_bytes() == onnx.load(output, load_external_data=False).SerializeToString()


def test_fields_of_a_newer_onnx_come_last_at_every_level():
    model = annotated(4)
    for part in (model, model.graph):
        part.MergeFromString(UNKNOWN_FIELD)
    pieces = wire.pieces(model, lambda tensor: (len(tensor.raw_data), [tensor.raw_data]))
    assert b"".join(chunk for _, chunks in pieces for chunk in chunks) == model.SerializeToString()
