"""Tensors in sets that only ever grow together."""

from collections.abc import Iterable

from dbb_onnx.graph import Tensor


class Sets:
    def __init__(self) -> None:
        self._parents: dict[Tensor, Tensor] = {}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        """The one that stands for its set."""
        while (parent := self._parents.get(tensor, tensor)) is not tensor:
            self._parents[tensor], tensor = self._parents.get(parent, parent), parent
        return tensor

    def join(self, tensor: Tensor, others: Iterable[Tensor]) -> None:
        for other in others:
            self._parents[self[tensor]] = self[other]
