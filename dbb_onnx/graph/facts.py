"""What is known about a tensor before the model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from dbb_onnx.algebra import Array, Dim, Lazy, Shape, guess, is_static
from dbb_onnx.algebra.size import input_size, unknown
from dbb_onnx.errors import Refusal

REALS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE})
COMMON_REALS = (TensorProto.FLOAT, TensorProto.FLOAT16)  # for which runtimes have all their kernels
INDICES = frozenset({TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL})
PLAIN = REALS | INDICES  # NumPy computes with these as onnxruntime does
_SHORT_INTEGERS = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16}
# Tensors of any other type (strings, int4, float8) are never read.
READABLE = PLAIN | _SHORT_INTEGERS | {TensorProto.UINT32, TensorProto.UINT64}
SMALL = 1024  # elements of a constant that is free to keep in memory and to store


@dataclass(eq=False, slots=True)
class Fact:
    """Shared between tensors and never changed, so identical subgraphs are worked out once."""

    dtype: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    constant: Lazy[Array] | None = None
    sizes: Array | None = None  # the value of a shape tensor that is partly symbolic: `Dim` objects
    item: "Fact | None" = None  # of a sequence: what holds for all its tensors

    @staticmethod
    def of(array: Array, dtype: int | None = None) -> "Fact":
        dtype = dtype or helper.np_dtype_to_tensor_dtype(array.dtype)
        if array.dtype == object and not is_static(array.flat):
            return Fact(dtype, array.shape, sizes=array)
        return Fact(dtype, array.shape, Lazy.of(np.asarray(array, helper.tensor_dtype_to_np_dtype(dtype))))

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Refusal("its rank is unknown")
        return self.shape

    @property
    def elements(self) -> int:
        """Of a tensor whose shape is static."""
        return prod(self.shape)  # type: ignore[arg-type]

    @property
    def bytes(self) -> int:
        return self.elements * self.numpy_type.itemsize

    @property
    def is_known(self) -> bool:
        """Whether the value follows from the model and the sizes of its inputs."""
        return self.constant is not None or self.sizes is not None

    @property
    def is_small(self) -> bool:
        return self.is_known and self.elements <= SMALL

    def value(self) -> Array:
        if self.constant is None:
            raise Refusal("it is not a constant")
        return self.constant.get()

    def symbolic_value(self) -> Array:
        return self.value() if self.sizes is None else self.sizes


def declared(declaration: TypeProto) -> tuple[int, list[int | None] | None]:
    """The element type and dimensions in a declaration. Exporters write an unknown size in several ways."""
    tensor = declaration.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None
    return tensor.elem_type, [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]


def input_fact(declaration: TypeProto, likely: Sequence[int] = (), has_zeros: bool = False) -> Fact:
    """Each symbolic axis gets a symbol of its own: runtimes do not hold equal names to equal sizes."""
    dtype, dims = declared(declaration)
    if dims is None and not likely:
        return Fact(dtype)
    dims = [None] * len(likely) if dims is None else dims
    sizes = zip(dims, likely or likely_shape(dims), strict=True)
    shape = [dim or input_size(size) for dim, size in sizes]
    for axis, dim in enumerate(declaration.tensor_type.shape.dim if has_zeros else ()):
        shape[axis] = 0 if dim.HasField("dim_value") and not dim.dim_value else shape[axis]
    return Fact(dtype, tuple(shape))


def likely_shape(dims: Sequence[int | None]) -> tuple[int, ...]:
    """One photograph, or a feature map of about as many numbers."""
    channels = max((dim for dim in dims[1:] if dim), default=3)
    side = 64 if len(dims) < 4 else 32 if len(dims) > 4 else 224 if channels <= 4 else 56 if channels <= 128 else 16
    return tuple(dim or (1 if axis == 0 else side) for axis, dim in enumerate(dims))


def of_rank(dtype: int, likely: Iterable[Dim]) -> Fact:
    """A tensor whose sizes are unknown, but are likely to be these."""
    return Fact(dtype, tuple(unknown(guess(size)) for size in likely))


def common(facts: Sequence[Fact]) -> Fact:
    """Of a tensor that is any one of these."""
    dtype, shapes = max(fact.dtype for fact in facts), [fact.shape for fact in facts if fact.shape is not None]
    if len(shapes) < len(facts) or len(set(map(len, shapes))) > 1:
        return Fact(dtype)
    columns = zip(*shapes, strict=True)
    return Fact(dtype, tuple(dims[0] if len(set(dims)) == 1 else unknown(max(map(guess, dims))) for dims in columns))


def with_size(fact: Fact, axis: int, size: Dim) -> Fact:
    """A tensor like this one, with another size along one axis."""
    shape = list(fact.dims)
    shape[axis] = size
    return Fact(fact.dtype, tuple(shape))
