"""OTLP exports as a receiver gets them, to rows; and the spans that wait for the rest of their trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.spans import THRESHOLD, Attributes, Event, Span
from taillens_collectors.dialects import phases, sglang
from taillens_collectors.dialects.gateway import inheritable
from taillens_collectors.dialects.registry import read_trees
from taillens_collectors.formats import otlp_json, otlp_metrics, otlp_proto
from taillens_collectors.formats.json_stream import json_object
from taillens_collectors.formats.protobuf import parsed
from taillens_data.errors import InputError
from taillens_data.privacy.rows import Filter
from taillens_data.privacy.text import as_id, is_identifier, pseudonym
from taillens_data.tables import PENDING_SPANS, Rows

Lookup = Callable[[list[str]], pa.Table]  # the pending spans of these traces
_NAME = "OTLP export"
# The key and the reader of an export in JSON, and its message type and reader in protobuf.
_SIGNALS: dict[str, tuple[str, Callable[..., int], Any, Callable[..., int]]] = {
    "traces": ("resourceSpans", otlp_json.read_traces, ExportTraceServiceRequest, otlp_proto.read_traces),
    "metrics": ("resourceMetrics", otlp_metrics.read_json, ExportMetricsServiceRequest, otlp_metrics.read),
}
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


def read_export(signal: str, body: bytes, sink: Sink, *, json: bool = False) -> int:
    """Returns the number of spans or data points."""
    key, read_json, kind, read_message = _SIGNALS[signal]
    if not json:
        try:
            message = parsed(kind, body)
        except DecodeError:
            raise InputError(f"The body is not OTLP {signal} in protobuf; check its Content-Type.") from None
        return read_message(message, sink)
    try:
        export = json_object(body.strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not a JSON object ({error}); check its Content-Type.") from None
    if not isinstance(export.get(key) or [], list):
        raise InputError(f"The body's {key} is not a list; send an OTLP export request.")
    if not (received := read_json(export, "the body", sink)) and sink.rejected and signal == "metrics":
        raise InputError(f"The body is not OTLP metrics in JSON: {sink.notes()[0]}")
    return received


def _decode(signal: str, body: bytes, *, json: bool = False, options: ReadOptions = DEFAULTS) -> Decoded:
    sink = Sink(_NAME, options)
    return decoded_from(sink, read_export(signal, body, sink, json=json))


decode_traces, decode_metrics = partial(_decode, "traces"), partial(_decode, "metrics")


def assemble_traces(
    unassembled: Sequence[Span], lookup: Lookup, options: ReadOptions = DEFAULTS
) -> Assembled:
    """Joins spans to the pending ones of their traces. Call it from one thread, or spans may be missed."""
    sink = Sink(_NAME, options)
    stored = lookup(list(dict.fromkeys(span.trace_id for span in unassembled)))
    keep, ancestry, used = read_trees(unassembled, map(_PENDING.decode, stored["span"].to_pylist()), sink)
    waiting = list(_without_text([*keep, *ancestry], sink.privacy))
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
    return list(map(msgspec.msgpack.encode, _without_text(map(_PENDING.decode, spans), privacy)))


def _keys(spans: Sequence[Span]) -> list[pa.Array]:
    return [pa.array([getattr(span, key) for span in spans], pa.string()) for key in ("trace_id", "span_id")]


def _without_text(spans: Iterable[Span], privacy: Filter) -> Iterator[Span]:
    """Removes private text from spans. They still give the same filtered rows."""
    given: Attributes = {}
    resource: Attributes = {}
    for span in spans:
        if span.resource is not given:  # spans that came together share theirs
            given, resource = span.resource, privacy.attributes(span.resource)
        threshold = THRESHOLD.search(span.trace_state)
        yield msgspec.structs.replace(
            span,
            name=_name(span),
            attributes=privacy.attributes(_with_outcome(span)),
            resource=resource,
            scope=as_id(span.scope),
            trace_state=f"ot={threshold[1]}" if threshold else "",
            events=tuple(
                Event(event.name, event.time_ns, privacy.attributes(event.attributes))
                for event in span.events
                if event.name.isascii() and is_identifier(event.name)  # the others are lines of a log
            ),
        )


def _with_outcome(span: Span) -> Attributes:
    """SGLang says in a sentence why it ended a request, and the sentence will be dropped."""
    values = span.attributes
    if not (span.error and "thread_label" in values and "reason" in values):
        return values
    outcome = sglang.outcome_of_abort(values.get("status_code"), str(values["reason"]))
    return values | {"status_code": outcome.value}


def _name(span: Span) -> str:
    """A name may hold a path or a prompt, so one that no dialect reads is replaced by its hash."""
    if is_identifier(span.name) or phases.phase_of(span):
        return span.name
    root = sglang.ROOT.match(span.name)
    return root[0] if root else pseudonym(span.name)
