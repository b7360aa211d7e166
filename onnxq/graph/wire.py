"""Keeping weights out of protobuf, which would copy each of them several times to read or write a file.

On the wire a message is a run of fields. One that holds a message or bytes is its tag, its length and its content.
"""

from collections.abc import Callable

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from onnxq.graph.external_data import point_outside
from onnxq.graph.from_proto import copy_without

Chunks = list[bytes | memoryview]
IN_PLACE = "\0"
"""The location of a weight that was left in the model's own file. No sidecar can have that name."""
# A tag is a field's number times 8, plus one of these wire types.
_VARINT = 0
_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LEAST_LEFT_BYTES = 1 << 16  # protobuf reads smaller weights itself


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

    def rewrite_tensor(start: int, end: int) -> Chunks:
        stubs: Chunks = []

        def leave_in_place(data_start: int, data_end: int) -> Chunks:
            stub = TensorProto()
            point_outside(stub, IN_PLACE, data_start, data_end - data_start)
            stubs.append(stub.SerializeToString())
            return []

        fields = _replacing(content, start, end, TensorProto.RAW_DATA_FIELD_NUMBER, leave_in_place)
        # The stubs go last, as a later field wins over an earlier one.
        return _delimited(GraphProto.INITIALIZER_FIELD_NUMBER, [*fields, *stubs])

    def rewrite_graph(start: int, end: int) -> Chunks:
        fields = _replacing(content, start, end, GraphProto.INITIALIZER_FIELD_NUMBER, rewrite_tensor)
        return _delimited(ModelProto.GRAPH_FIELD_NUMBER, fields)

    chunks = _replacing(content, 0, len(content), ModelProto.GRAPH_FIELD_NUMBER, rewrite_graph)
    return ModelProto.FromString(b"".join(chunks))


def _replacing(content: memoryview, start: int, end: int, number: int, new: Callable[[int, int], Chunks]) -> Chunks:
    """The message from `start` to `end`. `new` gets the span of each large field of this number, and replaces it."""
    chunks: Chunks = []
    unchanged_from = start
    position = start
    while position < end:
        field_start = position
        tag, position = _varint(content, position)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, position = _varint(content, position)
        elif wire_type == _DELIMITED:
            length, value_start = _varint(content, position)
            position = value_start + length
            if field_number == number and length >= _LEAST_LEFT_BYTES and position <= end:
                chunks.append(content[unchanged_from:field_start])
                chunks += new(value_start, position)
                unchanged_from = position
        elif wire_type in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
        else:
            raise DecodeError
        if field_number == 0 or position > end:
            raise DecodeError
    return [*chunks, content[unchanged_from:end]]


def _delimited(number: int, content: Chunks) -> Chunks:
    """A field that holds a message or bytes."""
    tag = number * 8 + _DELIMITED
    length = sum(map(len, content))
    return [_varint_bytes(tag) + _varint_bytes(length), *content]


def _varint_bytes(value: int) -> bytes:
    """A number in base 128, lowest digit first. Each byte but the last has its top bit set."""
    digits = []
    while value >= 128:
        value, digit = divmod(value, 128)
        digits.append(digit | 128)
    return bytes([*digits, value])


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    """The number that `_varint_bytes` encodes at a position, and the position after it."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, position + index + 1
    raise DecodeError
