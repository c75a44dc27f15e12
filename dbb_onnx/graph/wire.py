"""Keep large weights out of protobuf, which would copy each of them on the way in and twice on the way out.

Reading leaves them in the file, as external tensors whose data file is the model's own. Writing splices them back.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from dbb_onnx.graph import protos
from dbb_onnx.graph.storage import is_external, point_to

GRAPH, INITIALIZER, RAW_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
SIZED = 2  # the wire type of a field that has a length
FIXED_BYTES = {1: 8, 5: 4}
LARGE = 1 << 16


def read(data: mmap.mmap, own_name: str) -> ModelProto:
    rest, graphs = _without(data, 0, len(data), GRAPH)
    model = ModelProto.FromString(rest)
    for span in graphs:
        rest, initializers = _without(data, *span, INITIALIZER)
        model.graph.MergeFromString(rest)
        for start, end in initializers:
            rest, raw = _without(data, start, end, RAW_DATA) if end - start > LARGE else (data[start:end], [])
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw and not is_external(tensor):
                point_to(tensor, own_name, raw[-1][0], raw[-1][1] - raw[-1][0])
    return model


def _without(data: mmap.mmap, start: int, end: int, number: int) -> tuple[bytes, list[tuple[int, int]]]:
    """A message without one of its fields, and where the values of that field lie."""
    kept, spans, position = [], [], start
    while position < end:
        field = position
        key, position = _read_varint(data, position, end)
        if key & 7 in FIXED_BYTES:
            position += FIXED_BYTES[key & 7]
        elif key & 7 in (0, SIZED):
            value, position = _read_varint(data, position, end)
            position += value if key & 7 else 0
            if key == number << 3 | SIZED:
                kept.append(data[start:field])
                spans.append((position - value, position))
                start = position
        else:
            raise DecodeError
    if position > end:
        raise DecodeError
    return b"".join([*kept, data[start:end]]), spans


def _read_varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift, index in enumerate(range(position, min(position + 10, end))):
        value |= (data[index] & 127) << 7 * shift
        if data[index] < 128:
            return value, index + 1
    raise DecodeError


def write(
    model: ModelProto, file: BinaryIO, content: Callable[[TensorProto], tuple[int, Iterable[bytes]] | None]
) -> None:
    """`content` gives the length and bytes of an initializer that is to be spliced in, and None for any other."""
    shell, graph = ModelProto(), GraphProto()
    protos.copy_fields(model, shell, {"graph"})
    protos.copy_fields(model.graph, graph, {"initializer"})
    pieces: list[tuple[int, Iterable[bytes]]] = [_piece(graph.SerializeToString())]
    for tensor in model.graph.initializer:
        spliced, head = content(tensor), TensorProto()
        protos.copy_fields(tensor, head, {"data_location", "external_data", "raw_data"} if spliced else ())
        start = head.SerializeToString() + (_header(RAW_DATA, spliced[0]) if spliced else b"")
        pieces += [
            _piece(_header(INITIALIZER, len(start) + (spliced[0] if spliced else 0)) + start),
            spliced or (0, ()),
        ]
    file.write(shell.SerializeToString() + _header(GRAPH, sum(length for length, _ in pieces)))
    for _, chunks in pieces:
        file.writelines(chunks)


def _piece(data: bytes) -> tuple[int, list[bytes]]:
    return len(data), [data]


def _header(number: int, length: int) -> bytes:
    return bytes([number << 3 | SIZED, *_varint(length)])


def _varint(value: int) -> Iterator[int]:
    while value > 127:
        yield value & 127 | 128
        value >>= 7
    yield value
