"""OTLP's protobuf messages: parsing those that are damaged, and their attributes as plain values."""

from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from taillens_collectors.core.spans import Attributes, clean

M = TypeVar("M", bound=Message)

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_DEPTH = 32


def parsed(kind: type[M], message: bytes) -> M:
    """A byte that is not UTF-8 would fail the message, so it becomes "?". Else raises `DecodeError`."""
    try:
        return kind.FromString(message)
    except DecodeError:
        repaired = bytearray(message)
        _repair(repaired, 0, len(repaired), kind.DESCRIPTOR, 0)  # type: ignore[arg-type]
        return kind.FromString(bytes(repaired))


def varint(data: bytes | bytearray, position: int) -> tuple[int, int]:
    """The value and the position after it; a cut-off one reads as very large."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    return 2**63, len(data)


def _repair(data: bytearray, position: int, end: int, shape: Descriptor, depth: int) -> None:
    while position < end:
        tag, position = varint(data, position)
        if tag & 7 == _VARINT:
            _, position = varint(data, position)
        elif tag & 7 == _LENGTH_DELIMITED:
            size, start = varint(data, position)
            position = start + size
            field = shape.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field is None or position > end:
                continue
            if field.type == FieldDescriptor.TYPE_STRING:  # its length stays, and so do all lengths around it
                text = data[start:position].decode(errors="surrogateescape")
                data[start:position] = text.encode(errors="replace")
            elif field.message_type is not None and depth < _MAX_DEPTH:
                _repair(data, start, position, field.message_type, depth + 1)
        else:
            position += _FIXED_SIZES.get(tag & 7, end)


def attributes(pairs: Sequence[KeyValue]) -> Attributes:
    """Ingest spends most of its time here."""
    kept: Attributes = {}
    others: list[tuple[str, object]] = []
    for pair in pairs[:]:  # a list is quicker to walk than protobuf's container
        value = pair.value
        # Trying the likely fields is twice as fast as asking which one is set.
        if amount := value.double_value or value.int_value:
            kept[pair.key] = amount
        else:
            others.append((pair.key, value.string_value or _rare(value)))
    kept.update(clean(others))
    return kept


def _rare(value: AnyValue) -> object:
    field = value.WhichOneof("value")
    if field == "array_value":
        return [item.string_value for item in value.array_value.values[:1]]
    return getattr(value, field) if field else None
