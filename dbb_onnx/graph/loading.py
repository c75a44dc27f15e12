"""Hand a model to onnxruntime, wherever its weights are."""

from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonpath
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto

from dbb_onnx.graph import protos
from dbb_onnx.graph.storage import Storage, is_external, point_to
from dbb_onnx.graph.writing import INLINE_BYTES, is_too_large, save


@contextmanager
def loadable(model: ModelProto, storage: Storage) -> Iterator[tuple[ModelProto, Path | None]]:
    """The model in a state that can be serialized, with the folder that holds its data files."""
    tensors = list(protos.tensors(model))
    is_large = is_too_large(tensor for tensor in tensors if not is_external(tensor))
    if not (is_large or any(map(is_external, tensors))):
        yield model, None
        return
    copy = ModelProto()
    copy.CopyFrom(model)
    if is_large:
        with TemporaryDirectory() as folder:
            save(copy, Path(folder, "model.onnx"), storage)
            yield copy, Path(folder)
        return
    # LinearGraph are resolved here, where they were checked; onnxruntime refuses those that leave the folder.
    extents = [(tensor, storage.locate(tensor)) for tensor in protos.tensors(copy) if is_external(tensor)]
    root = Path(commonpath([extent.path.parent for _, extent in extents]))
    for tensor, (path, offset, length) in extents:
        if length <= INLINE_BYTES:  # shape inference cannot read a data file
            storage.load(tensor)
        else:
            point_to(tensor, path.relative_to(root).as_posix(), offset, length)
    yield copy, root
