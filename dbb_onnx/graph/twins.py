"""Find the stored constant that equals a given one, reading as little as possible."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from hashlib import sha256

import numpy as np
from onnx import TensorProto

from dbb_onnx.files.storage import Storage
from dbb_onnx.graph.nodes import Tensor

HEAD = 256  # bytes, which tell nearly all weights apart


class Twins:
    """Tensors are sorted by shape, then by their first bytes, then by a hash: each only where the last one ties."""

    def __init__(self, tensors: Iterable[Tensor], storage: Storage) -> None:
        self._storage = storage
        self._unsorted: dict[Hashable, list[Tensor]] = defaultdict(list)
        self._sorted: set[Hashable] = set()
        for tensor in tensors:
            if tensor.stored is not None and tensor.fact.constant:
                self._unsorted[tensor.fact.dtype, tensor.fact.shape].append(tensor)

    def first(self, tensor: Tensor) -> Tensor:
        """The first known tensor that equals this one. If there is none, this one is known from now on."""
        key: Hashable = tensor.fact.dtype, tensor.fact.shape
        for refine in (self._head, _digest) if tensor.fact.bytes > HEAD else (self._head,):
            alike = self._unsorted[key]
            if key not in self._sorted and alike in ([], [tensor]):
                alike[:] = [tensor]
                return tensor
            for other in alike:
                self._unsorted[key, refine(other)].append(other)
            alike.clear()
            self._sorted.add(key)
            key = key, refine(tensor)
        self._unsorted[key] = self._unsorted[key] or [tensor]
        return self._unsorted[key][0]

    def _head(self, tensor: Tensor) -> bytes:
        return first_bytes(tensor, self._storage, HEAD)


def first_bytes(constant: Tensor, storage: Storage, length: int) -> bytes:
    """Of one that lies in a file, no more is read."""
    if isinstance(constant.stored, TensorProto):
        return storage.head(constant.stored, length)
    return np.asarray(constant.value().flat[:length]).tobytes()[:length]


def _digest(tensor: Tensor) -> bytes:
    return sha256(np.ascontiguousarray(tensor.value()).view(np.uint8).data).digest()
