"""The target of a Reshape, in which 0 copies the input's size and -1 takes the rest: read here, and written here."""

from collections.abc import Sequence

from dbb_onnx.algebra import Dim, Shape, Size, guess, is_static
from dbb_onnx.algebra.size import least, product, unknown
from dbb_onnx.algebra.size_functions import divide, unless_zero


def reshaped(dims: Shape | None, target: Sequence[Dim], allowzero: int = 0) -> Shape:
    """A computed size may turn out to be 0 or -1 too. Raises `ValueError` if the target cannot fit."""
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise ValueError("its target is no shape")
    proved = [_as_asked(size, axis, dims, not allowzero) for axis, size in enumerate(target)]
    shape = [unknown(max(1, guess(size))) if own is None else own for size, own in zip(target, proved, strict=True)]
    if dims is None:
        return tuple(shape)
    symbolic = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
    if -1 in target or len(symbolic) == 1:  # the number of elements tells that one
        axis = target.index(-1) if -1 in target else symbolic[0]
        others = product(shape[:axis] + shape[axis + 1 :])
        rest = divide(product(dims), others)
        if others != 0 and (isinstance(rest, int) or shape[axis] != target[axis]):
            shape[axis] = rest
    if is_static(counts := (product(dims), product(shape))) and counts[0] != counts[1]:
        raise ValueError(f"it reshapes {counts[0]} elements to {counts[1]}")
    return tuple(shape)


def _as_asked(size: Dim, axis: int, dims: Shape | None, copies: bool) -> Dim | None:
    """What one entry comes to. None if that depends on the other entries, or is not known."""
    if dims is not None and dims[axis : axis + 1] == (size,):
        return size
    if least(size) < 0:
        return None
    if least(size) > 0 or not copies:
        return size
    if dims is None:
        return None
    return unless_zero(size, dims[axis]) if axis < len(dims) or size == 0 else size


def constant_target(dims: Shape, wanted: Sequence[Dim]) -> list[int] | None:
    """For a Reshape without `allowzero`, from `dims`. It adds no -1 beside a 0, for which an empty input has no answer.

    `wanted` is a shape without a size of 0, or a target that is partly computed.
    """
    numbers = [size for size in wanted if isinstance(size, int)]
    if len(numbers) == len(wanted) - 1 and min(numbers, default=1) > 0:
        return [size if isinstance(size, int) else -1 for size in wanted]
    copied = [0 if isinstance(size, Size) and dims[at : at + 1] == (size,) else size for at, size in enumerate(wanted)]
    return list(map(guess, copied)) if is_static(copied) else None
