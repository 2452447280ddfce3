"""OTLP in protobuf: one bare message, or the file exporter's length-prefixed ones."""

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span as ProtoSpan

from taillens_collectors.core.compression import DAMAGE_ERRORS, DECOMPRESSORS, ZSTD_MAGIC
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source
from taillens_collectors.core.spans import Attributes, Event, Span
from taillens_collectors.core.values import MAX_TEXT
from taillens_collectors.dialects.registry import add_span
from taillens_collectors.formats import otlp_json, otlp_metrics
from taillens_collectors.formats.json_stream import json_object
from taillens_collectors.formats.protobuf import attributes, parsed, varint

_FIRST_FIELD = 0x0A  # field 1, length-delimited: how every export, and each of its resources, begins
_SECOND_FIELD = 0x12


def _span(given: ProtoSpan, resource: Attributes, scope: str) -> Span:
    trace_id, span_id = given.trace_id, given.span_id
    span = Span(
        trace_id.hex() if len(trace_id) == 16 and any(trace_id) else "",
        span_id.hex() if len(span_id) == 8 and any(span_id) else "",
        given.parent_span_id[:8].hex(),
        given.name[:MAX_TEXT],
        given.kind,
        given.start_time_unix_nano,
        given.end_time_unix_nano,
        attributes(given.attributes),
        resource,
        scope,
        given.status.code == 2,
        given.trace_state[:MAX_TEXT],
    )
    if events := given.events:
        span.events = tuple(
            Event(event.name[:MAX_TEXT], event.time_unix_nano, attributes(event.attributes))
            for event in events
        )
    if links := given.links:
        span.linked_traces = tuple(link.trace_id[:16].hex() for link in links)
    return span


def read_traces(export: ExportTraceServiceRequest, sink: Sink) -> int:
    """Returns the number of spans."""
    total = 0
    for group in export.resource_spans:
        resource = attributes(group.resource.attributes)
        for scoped in group.scope_spans:
            scope = scoped.scope.name[:MAX_TEXT]
            total += len(scoped.spans)
            for span in scoped.spans:
                add_span(_span(span, resource, scope), sink)
    return total


def _encoded_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded_varint(value >> 7)


def _whole_spans(message: bytes, depth: int = 0) -> bytes:
    """Repairs a truncated message: keeps its whole spans, and rewrites the lengths around them."""
    position = 0
    while position < len(message) and message[position] & 7 == 2:
        size, start = varint(message, position + 1)
        if start + size > len(message):
            if depth == 2 or message[position] != (_SECOND_FIELD if depth else _FIRST_FIELD):
                break
            inner = _whole_spans(message[start:], depth + 1)
            return message[: position + 1] + _encoded_varint(len(inner)) + inner
        position = start + size
    return message[:position]


def _is_export(data: bytes) -> bool:
    _, start = varint(data, 1)
    if data[:1] != bytes([_FIRST_FIELD]) or data[start : start + 1] not in (b"\x0a", b"\x12"):
        return False
    # Text that opens with blank lines starts with the same bytes, but has no control characters.
    return any(byte < 9 or 13 < byte < 32 for byte in data[:256])


def is_bare(source: Source) -> bool:
    return _is_export(source.head) and source.head[1] != 0  # which is a newline in UTF-16


def is_framed(source: Source) -> bool:
    message = source.head[4:]
    plausible = len(source.head) > 4 and source.head[0] < 9
    return plausible and (message.startswith((ZSTD_MAGIC, b'{"')) or _is_export(message))


def _read_message(message: bytes, place: str, sink: Sink) -> None:
    """Nothing in a file names the signal, so the message is tried as traces, then as metrics."""
    try:
        if message.startswith(b"{"):
            otlp_json.FORMAT.read([(place, json_object(message))], sink)
            return
        try:
            traces = parsed(ExportTraceServiceRequest, message)
        except DecodeError:
            traces = None
        groups = traces.resource_spans if traces is not None else ()
        spans = (span for group in groups for scoped in group.scope_spans for span in scoped.spans)
        if traces is not None and any(span.start_time_unix_nano for span in spans):
            read_traces(traces, sink)
        else:
            otlp_metrics.read(parsed(ExportMetricsServiceRequest, message), sink)
    except (DecodeError, ValueError, RecursionError):
        sink.reject("message that is not OTLP traces or metrics", place)


def read_bare(source: Source, sink: Sink) -> None:
    message = source.whole()
    whole = _whole_spans(message)
    if whole != message:
        sink.note(CUT_OFF.format(place=f"byte {len(whole):,}"))
    _read_message(whole, "byte 0", sink)


def _frames(chunks: Iterable[bytes], source: Source, sink: Sink) -> Iterator[tuple[int, bytes]]:
    buffer, offset = bytearray(), 0
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            if end > 4:
                yield offset, bytes(buffer[4:end])
            del buffer[:end]
            offset += end
        source.budget.check_whole(len(buffer))
    if buffer:
        sink.note(CUT_OFF.format(place=f"byte {offset:,}"))
        if whole := _whole_spans(bytes(buffer[4:])):
            yield offset, whole


def read_framed(source: Source, sink: Sink) -> None:
    for offset, message in _frames(source.chunks(), source, sink):
        place = f"byte {offset:,}"
        if message.startswith(ZSTD_MAGIC):
            try:
                message = source.whole(map(source.budget.spend_on, DECOMPRESSORS["zstd"]([message])))
            except DAMAGE_ERRORS:
                sink.reject("damaged zstd message", place)
                continue
        _read_message(message, place, sink)
