"""Keeping weights out of protobuf, which would copy each of them several times to read or write a file.

On the wire a message is a run of fields. One that holds a message or bytes is its tag, its length and its content.
"""

from collections.abc import Callable

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from onnxq.graph.from_proto import copy_without

Chunks = list[bytes | memoryview]
IN_PLACE = "\0"
"""The location of a weight that was left in the model's own file. No sidecar can have that name."""
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_LEAST_LEFT_BYTES = 1 << 16


def with_field(message: Message, name: str, entries: list[Chunks]) -> Chunks:
    """The bytes of a message, with one field's entries given as bytes."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    fields = message.DESCRIPTOR.fields
    before = copy_without(message, *(field.name for field in fields if field.number >= number))
    after = copy_without(message, *(field.name for field in fields if field.number <= number))
    middle = (chunk for entry in entries for chunk in _delimited(number, entry))
    return [before.SerializeToString(), *middle, after.SerializeToString()]


def parse_without_weights(content: memoryview) -> ModelProto:
    """Each large initializer of the main graph becomes external data at `IN_PLACE`, with its offset in `content`."""

    def values(start: int, end: int) -> Chunks:
        stub = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in (("location", IN_PLACE), ("offset", start), ("length", end - start)):
            stub.external_data.add(key=key, value=str(value))
        stubs.append(stub.SerializeToString())
        return []

    def tensor(start: int, end: int) -> Chunks:
        stubs.clear()
        fields = _replacing(content, start, end, TensorProto.RAW_DATA_FIELD_NUMBER, values)
        return _delimited(GraphProto.INITIALIZER_FIELD_NUMBER, [*fields, *stubs])  # last, as a later field wins

    def graph(start: int, end: int) -> Chunks:
        fields = _replacing(content, start, end, GraphProto.INITIALIZER_FIELD_NUMBER, tensor)
        return _delimited(ModelProto.GRAPH_FIELD_NUMBER, fields)

    stubs: Chunks = []
    return ModelProto.FromString(b"".join(_replacing(content, 0, len(content), ModelProto.GRAPH_FIELD_NUMBER, graph)))


def _replacing(content: memoryview, start: int, end: int, number: int, new: Callable[[int, int], Chunks]) -> Chunks:
    """The message from `start` to `end`. `new` gets the span of each large field of this number, and replaces it."""
    chunks: Chunks = []
    position = start
    while (head := position) < end:
        tag, position = _varint(content, position)
        if tag & 7 == _VARINT:
            position = _varint(content, position)[1]
        elif tag & 7 == _DELIMITED:
            length, first = _varint(content, position)
            position = first + length
            if tag >> 3 == number and length >= _LEAST_LEFT_BYTES and position <= end:
                chunks += [content[start:head], *new(first, position)]
                start = position
        elif tag & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[tag & 7]
        if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS) or position > end:
            raise DecodeError
    return [*chunks, content[start:end]]


def _delimited(number: int, content: Chunks) -> Chunks:
    length = sum(map(len, content))
    digits = [length >> shift & 127 for shift in range(0, max(length.bit_length(), 1), 7)]
    return [bytes([number << 3 | _DELIMITED, *(digit | 128 for digit in digits[:-1]), digits[-1]]), *content]


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    """A number in base 128, and the position after it."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise DecodeError
