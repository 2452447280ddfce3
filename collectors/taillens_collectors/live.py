"""OTLP exports as a receiver gets them, to rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.spans import Span
from taillens_collectors.dialects.gateway import inheritable
from taillens_collectors.dialects.registry import read_trees
from taillens_collectors.dialects.waiting import without_text
from taillens_collectors.formats import otlp_json, otlp_metrics, otlp_proto
from taillens_collectors.formats.json_stream import Json, json_object
from taillens_collectors.formats.protobuf_repair import parsed
from taillens_data.errors import InputError
from taillens_data.privacy.rows import Filter
from taillens_data.tables import PENDING_SPANS, Rows

Lookup = Callable[[list[str]], pa.Table]  # the pending spans of these traces
_NAME = "OTLP export"
_PENDING = msgspec.msgpack.Decoder(Span)


@dataclass(frozen=True)
class Decoded:
    rows: Rows = field(default_factory=Rows)
    received: int = 0  # spans or data points
    rejected: int = 0  # of those, the malformed ones, for OTLP's partial success
    message: str = ""
    unassembled: tuple[Span, ...] = ()  # for `assemble_traces`
    dropped: frozenset[str] = frozenset()  # the keys whose values were not kept


@dataclass(frozen=True)
class Assembled:
    """The result of trace assembly. Its three parts must be committed together."""

    rows: Rows
    keep: pa.Table  # pending spans to add
    drop: pa.Table  # trace_id and span_id of the pending spans to delete
    dropped: frozenset[str]


def decoded_from(sink: Sink, received: int) -> Decoded:
    message = " ".join(sink.notes()) if sink.rejected else ""
    rows, received = sink.rows(), max(received, sink.rejected)
    return Decoded(
        rows, received, sink.rejected, message, tuple(sink.unassembled), frozenset(sink.privacy.dropped)
    )


def decode_traces(body: bytes, *, json: bool = False, options: ReadOptions = DEFAULTS) -> Decoded:
    sink = Sink(_NAME, options)
    if json:
        return decoded_from(sink, otlp_json.read_traces(_object(body, "resourceSpans"), "the body", sink))
    try:
        message = parsed(ExportTraceServiceRequest, body)
    except DecodeError:
        raise InputError("The body is not OTLP traces in protobuf; check its Content-Type.") from None
    return decoded_from(sink, otlp_proto.read_traces(message, sink))


def decode_metrics(body: bytes, *, json: bool = False, options: ReadOptions = DEFAULTS) -> Decoded:
    sink = Sink(_NAME, options)
    if json:
        received = otlp_metrics.read_json(_object(body, "resourceMetrics"), "the body", sink)
        if sink.rejected and not received:
            raise InputError(f"The body is not OTLP metrics in JSON: {sink.notes()[0]}")
        return decoded_from(sink, received)
    try:
        message = parsed(ExportMetricsServiceRequest, body)
    except DecodeError:
        raise InputError("The body is not OTLP metrics in protobuf; check its Content-Type.") from None
    return decoded_from(sink, otlp_metrics.read_export(message, sink))


def _object(body: bytes, key: str) -> Json:
    try:
        export = json_object(body.strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not a JSON object ({error}); check its Content-Type.") from None
    if not isinstance(export.get(key) or [], list):
        raise InputError(f"The body's {key} is not a list; send an OTLP export request.")
    return export


def assemble_traces(
    unassembled: Sequence[Span], lookup: Lookup, options: ReadOptions = DEFAULTS
) -> Assembled:
    """Joins spans to the pending ones of their traces. Call it from one thread, or spans may be missed."""
    sink = Sink(_NAME, options)
    stored = lookup(list(dict.fromkeys(span.trace_id for span in unassembled)))
    keep, ancestry, used = read_trees(unassembled, map(_PENDING.decode, stored["span"].to_pylist()), sink)
    waiting = list(without_text([*keep, *ancestry], sink.privacy))
    for given, kept in zip(ancestry, waiting[len(keep) :], strict=True):
        sink.privacy.drop(key for key, _ in inheritable(given) if key not in kept.attributes)
    ends = [max(span.start_ns, span.end_ns) for span in keep] + [None] * len(ancestry)
    pending = pa.table(
        [*_keys(waiting), ends, list(map(msgspec.msgpack.encode, waiting))], PENDING_SPANS.names
    )
    drop = pa.table(_keys(used), ["trace_id", "span_id"])
    return Assembled(sink.rows(), pending.cast(PENDING_SPANS), drop, frozenset(sink.privacy.dropped))


def filtered_pending(spans: Iterable[bytes], privacy: Filter) -> list[bytes]:
    """For the spans that an earlier release left waiting."""
    return list(map(msgspec.msgpack.encode, without_text(map(_PENDING.decode, spans), privacy)))


def _keys(spans: Sequence[Span]) -> list[pa.Array]:
    return [pa.array([getattr(span, key) for span in spans], pa.string()) for key in ("trace_id", "span_id")]
