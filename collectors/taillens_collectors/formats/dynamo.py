"""NVIDIA Dynamo's request trace, as its front end sees each request."""

from collections.abc import Iterable

import msgspec

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import between, count, instant, nanoseconds, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, converted
from taillens_data.tables import PREFILL_REPLICA_KEY

_SCHEMA = "dynamo.request.trace."


class _Workers(msgspec.Struct):
    prefill_worker_id: int | str | None = None
    decode_worker_id: int | str | None = None


class _Replay(msgspec.Struct):
    input_length: int | None = None


class _Request(msgspec.Struct):
    """Its prefill_time_ms holds the engine's queue too, so queue and prefill stay unknown."""

    request_id: str
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    request_received_ms: int | float | None = None
    ttft_ms: float | None = None
    total_time_ms: float | None = None
    worker: _Workers | None = None
    replay: _Replay | None = None


def _event(record: Json) -> Json:
    inner = record.get("event")
    return inner if isinstance(inner, dict) else record


def _read(records: Iterable[Record], sink: Sink) -> None:
    for place, record in records:
        event = _event(record)
        if event.get("event_type") != "request_end":
            continue
        if (given := converted(event.get("request"), _Request, place, sink)) is None:
            continue
        workers = given.worker or _Workers()
        prefiller, decoder = text(workers.prefill_worker_id), text(workers.decode_worker_id)
        request = Request(
            request_id=text(given.request_id) or "",
            replica=f"dynamo/{decoder or prefiller}" if decoder or prefiller else "dynamo",
            model=text(given.model),
            failures_visible=False,
            arrival_ns=instant(given.request_received_ms, 10**6),
            e2e_ns=nanoseconds(given.total_time_ms, 1e6),
            ttft_ns=nanoseconds(given.ttft_ms, 1e6),
            decode_ns=between(given.ttft_ms or None, given.total_time_ms, 1e6),
            prompt_tokens=count(given.input_tokens or (given.replay and given.replay.input_length)),
            cached_tokens=count(given.cached_tokens),
            output_tokens=count(given.output_tokens),
        )
        if prefiller and decoder and prefiller != decoder:
            request.attributes = [(PREFILL_REPLICA_KEY, f"dynamo/{prefiller}")]
        sink.add_request(request)


def _matches(record: Json) -> bool:
    return str(_event(record).get("schema")).startswith(_SCHEMA)


FORMAT = JsonFormat("Dynamo request trace", _matches, _read)
