"""Keep large weights out of protobuf, which would copy each of them on the way in and twice on the way out.

Reading leaves them in the file, as external tensors whose data file is the model's own. Writing splices them back.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import BinaryIO

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import GraphProto, ModelProto, TensorProto

from dbb_onnx.files import protos
from dbb_onnx.files.storage import is_external, leave_in_file, make_inline

GRAPH = ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
VARINT, SIZED = 0, 2  # the wire types of an integer, and of a field that has a length
FIXED_BYTES = {1: 8, 5: 4}
LARGE = 1 << 16

Piece = tuple[int, Iterable[bytes]]  # a length, and that many bytes


def read(file: BinaryIO, own_name: str) -> ModelProto:
    """The file is not mapped, as the process would crash if it were cut short meanwhile."""
    rest, graphs = _without(file, 0, file.seek(0, os.SEEK_END), GRAPH)
    model = ModelProto.FromString(rest)
    for span in graphs:
        rest, initializers = _without(file, *span, INITIALIZER)
        model.graph.MergeFromString(rest)
        for start, end in initializers:
            rest, raw = _without(file, start, end, RAW_DATA) if end - start > LARGE else (between(file, start, end), [])
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw and not is_external(tensor):
                leave_in_file(tensor, own_name, raw[-1][0], raw[-1][1] - raw[-1][0])
    return model


def fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field of a message: its key, where it starts, and where its value starts and ends."""
    while start < end:
        file.seek(start)
        key = _read_varint(file)
        number, kind = key >> 3, key & 7
        if not number or kind not in (VARINT, SIZED, *FIXED_BYTES):
            raise DecodeError
        if kind == VARINT:
            _read_varint(file)  # only to get past it
        length = _read_varint(file) if kind == SIZED else FIXED_BYTES.get(kind, 0)
        value = file.tell()
        if value + length > end:
            raise DecodeError
        yield key, start, value, value + length
        start = value + length


def _without(file: BinaryIO, start: int, end: int, number: int) -> tuple[bytes, list[tuple[int, int]]]:
    """A message without one of its fields, and where the values of that field lie."""
    kept, spans = [], []
    for key, field_start, value_start, value_end in fields(file, start, end):
        if key == number << 3 | SIZED:
            kept.append((start, field_start))
            spans.append((value_start, value_end))
            start = value_end
    return b"".join(between(file, *span) for span in [*kept, (start, end)] if span[0] < span[1]), spans


def between(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def pieces(model: ModelProto, content: Callable[[TensorProto], Piece | None]) -> list[Piece]:
    """The bytes that protobuf would write. `content` gives an initializer's if they are to be spliced in, or None."""
    initializers: list[Piece] = []
    for tensor in model.graph.initializer:
        if raw := content(tensor):
            if is_external(tensor):
                tensor = deepcopy(tensor)
                make_inline(tensor)
            parts = _spliced(tensor, RAW_DATA, _field(RAW_DATA, [raw]))
        else:
            parts = [_piece(tensor.SerializeToString())]
        initializers += _field(INITIALIZER, parts)
    return _spliced(model, GRAPH, _field(GRAPH, _spliced(model.graph, INITIALIZER, initializers)))


def _spliced(message: Message, number: int, field: list[Piece]) -> list[Piece]:
    """A message with `field` in place of one of its own. Fields go by number, as OpenVINO tells ONNX by the first."""
    before, after, fields = type(message)(), type(message)(), message.DESCRIPTOR.fields
    if len(UnknownFieldSet(message)):  # those of a newer ONNX, which go last and which only a whole copy takes along
        after.CopyFrom(message)
        for each in fields:
            after.ClearField(each.name)
    protos.copy_fields(message, before, {each.name for each in fields if each.number >= number})
    protos.copy_fields(message, after, {each.name for each in fields if each.number <= number})
    return [_piece(before.SerializeToString()), *field, _piece(after.SerializeToString())]


def _field(number: int, value: list[Piece]) -> list[Piece]:
    return [_piece(bytes([number << 3 | SIZED, *_varint(sum(length for length, _ in value))])), *value]


def _piece(data: bytes) -> Piece:
    return len(data), [data]


def _varint(value: int) -> Iterator[int]:
    while value > 127:
        yield value & 127 | 128
        value >>= 7
    yield value
