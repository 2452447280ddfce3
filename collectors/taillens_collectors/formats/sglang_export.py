"""SGLang's --export-metrics-to-file. Its request_parameters hold the prompt, and are never read."""

from collections.abc import Iterable
from typing import Any

import msgspec

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import (
    between,
    count,
    finish_reason,
    instant,
    nanoseconds,
    outcome_of,
    text,
)
from taillens_collectors.dialects.sglang import outcome_of_abort, why_not_a_request
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, each


class _Line(msgspec.Struct):
    id: str
    finish_reason: Any = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    num_retractions: int | None = None
    dp_rank: int | None = None
    e2e_latency: float | None = None
    first_token_latency: float | None = None
    queue_time: float | None = None
    request_received_ts: float | None = None
    forward_entry_time: float | None = None
    prefill_finished_time: float | None = None


def _request(line: _Line) -> Request:
    reason = finish_reason(line.finish_reason)
    outcome = outcome_of(reason)
    if reason == "abort" and isinstance(line.finish_reason, dict):
        outcome = outcome_of_abort(line.finish_reason.get("status_code"))
    received, admitted = line.request_received_ts, line.forward_entry_time
    prefilled = line.prefill_finished_time
    queue, ttft = line.queue_time, line.first_token_latency or between(received, prefilled or None)
    if queue and received and admitted and line.num_retractions:
        queue = min(queue, admitted - received)  # it adds the waits after retractions, which fall in decode
    return Request(
        request_id=text(line.id) or "",
        replica="sglang" if line.dp_rank is None else f"sglang/dp{line.dp_rank}",
        engine="sglang",
        outcome=outcome,
        finish_reason=reason,
        arrival_ns=instant(received),
        e2e_ns=nanoseconds(line.e2e_latency),
        ttft_ns=nanoseconds(ttft),
        queue_ns=nanoseconds(queue),
        prefill_ns=between(admitted or None, prefilled or None, 1e9),
        decode_ns=between(ttft, line.e2e_latency, 1e9),
        prompt_tokens=count(line.prompt_tokens),
        cached_tokens=count(line.cached_tokens),
        output_tokens=count(line.completion_tokens),
        preemptions=count(line.num_retractions),
    )


def _read(records: Iterable[Record], sink: Sink) -> None:
    for place, line in each(records, _Line, sink):
        request = _request(line)
        if reason := why_not_a_request(line.id, request):
            sink.skip(reason, place)
            continue
        if line.queue_time is None:
            sink.note("it has no phases; start SGLang with --enable-metrics to record them.")
        sink.add_request(request)


def _matches(record: Json) -> bool:
    return "request_parameters" in record or ("e2e_latency" in record and "num_retractions" in record)


FORMAT = JsonFormat("SGLang request log", _matches, _read)
