"""Hand a model to onnxruntime, wherever its weights are.

It never gets the input's own files. It would map them, and the process would crash if one were then cut short.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from itertools import count
from pathlib import Path

from onnx import ModelProto, TensorProto

from dbb_onnx.files import protos
from dbb_onnx.files.scratch import no_room, temporary_folder
from dbb_onnx.files.storage import Extent, Storage, byte_size, is_external, point_to
from dbb_onnx.files.writing import append, is_bulky, is_too_large

IN_MEMORY_BYTES = 1 << 24  # more go through a file, as weights in a model are copied several times on the way


class Loader(ExitStack):
    """It keeps its copies of external weights until it is closed, as a model and its rewrites share most of them.

    Once closed, it cannot be used again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Extent, tuple[str, int, int]] = {}
        self._numbers = count()

    @cached_property
    def _folder(self) -> Path:
        return self.enter_context(temporary_folder())

    @contextmanager
    def loadable(self, model: ModelProto, storage: Storage) -> Iterator[tuple[ModelProto, Path | None]]:
        """The model in a state that can be serialized, with the folder that holds its data files."""
        tensors = list(protos.tensors(model))
        needs_files = sum(map(byte_size, filter(is_bulky, tensors))) > IN_MEMORY_BYTES or is_too_large(tensors)
        if not (needs_files or any(map(is_external, tensors))):
            yield model, None
            return
        copy = deepcopy(model)
        copied = list(protos.tensors(copy))
        for tensor in filter(is_external, copied):
            if not (needs_files and is_bulky(tensor)):
                storage.load(tensor)
        if not needs_files:
            yield copy, None
            return
        own_file = self._move_out(list(filter(is_bulky, copied)), storage)
        try:
            yield copy, self._folder
        finally:
            with suppress(OSError):  # Windows keeps a file for as long as a session maps it
                own_file.unlink()

    def _move_out(self, tensors: Sequence[TensorProto], storage: Storage) -> Path:
        """Returns the file with the weights that were inside the model, which no other model will ask for."""
        try:
            shared, own = (self._folder / str(next(self._numbers)) for _ in range(2))
            with shared.open("xb") as shared_file, own.open("xb") as own_file:
                for tensor in tensors:
                    if not is_external(tensor):
                        point_to(tensor, own.name, *append(tensor, storage, own_file))
                        continue
                    if (extent := storage.locate(tensor)) not in self._copies:
                        self._copies[extent] = shared.name, *append(tensor, storage, shared_file)
                    point_to(tensor, *self._copies[extent])
        except OSError as error:
            raise no_room(error) from error
        return own
