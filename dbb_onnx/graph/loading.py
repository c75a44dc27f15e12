"""Hand a model to onnxruntime, wherever its weights are."""

from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonpath
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto

from dbb_onnx.graph import protos
from dbb_onnx.graph.storage import Storage, is_external, point_to
from dbb_onnx.graph.writing import INLINE_BYTES, needs_data_file, save


@contextmanager
def loadable(model: ModelProto, storage: Storage) -> Iterator[tuple[ModelProto, Path | None]]:
    """The model in a state that can be serialized, with the folder that holds its data files."""
    files, is_large = storage.data_files(model), needs_data_file(model)
    if not (files or is_large):
        yield model, None
        return
    copy = ModelProto()
    copy.CopyFrom(model)
    if is_large:
        with TemporaryDirectory() as folder:
            save(copy, Path(folder, "model.onnx"), storage, files)
            yield copy, Path(folder)
        return
    # Links are resolved here, where they were checked; onnxruntime refuses those that leave the folder.
    root = Path(commonpath([path.parent for path in files]))
    for tensor in filter(is_external, protos.tensors(copy)):
        path, offset, length = storage.locate(tensor)
        if length <= INLINE_BYTES:  # shape inference cannot read a data file
            storage.load(tensor)
        else:
            point_to(tensor, path.relative_to(root).as_posix(), offset, length)
    yield copy, root
