"""Protobuf attributes as plain values. Ingest spends most of its time here."""

from collections.abc import Sequence

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from taillens_collectors.core.spans import Attributes, clean


def attributes(pairs: Sequence[KeyValue]) -> Attributes:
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
