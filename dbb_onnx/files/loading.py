"""Hand a model to onnxruntime, wherever its weights are.

It never gets the input's own files. It would map them, and the process would crash if one were then cut short.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnx import ModelProto

from dbb_onnx.errors import InputError
from dbb_onnx.files import protos
from dbb_onnx.files.scratch import temporary_folder
from dbb_onnx.files.storage import Storage, byte_size, is_external, point_to
from dbb_onnx.files.writing import append, is_bulky, is_too_large

IN_MEMORY_BYTES = 1 << 24  # more go through a file, as weights in a model are copied several times on the way
WEIGHTS = "weights"


@contextmanager
def loadable(model: ModelProto, storage: Storage) -> Iterator[tuple[ModelProto, Path | None]]:
    """The model in a state that can be serialized, with the folder that holds its data file."""
    tensors = list(protos.tensors(model))
    external = list(filter(is_external, tensors))
    if not external and not is_too_large(tensors):
        yield model, None
        return
    copy = ModelProto()
    copy.CopyFrom(model)
    with ExitStack() as stack:
        folder = None
        if sum(map(byte_size, external)) > IN_MEMORY_BYTES or is_too_large(tensors):
            try:
                folder = stack.enter_context(temporary_folder())
                _move_weights(copy, storage, folder / WEIGHTS)
            except OSError as error:
                raise InputError(
                    f"Cannot copy weights to the temporary folder: {error.strerror}; set TMPDIR to one that has room."
                ) from error
        for tensor in filter(is_external, protos.tensors(copy)):
            if not (folder and is_bulky(tensor)):
                storage.load(tensor)
        yield copy, folder


def _move_weights(model: ModelProto, storage: Storage, path: Path) -> None:
    with path.open("xb") as file:
        for tensor in filter(is_bulky, protos.tensors(model)):
            point_to(tensor, path.name, *append(tensor, storage, file))
