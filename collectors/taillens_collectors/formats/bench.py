"""The requests.jsonl of `taillens bench`: a header, a line for each request as it ends, and a footer."""

from collections.abc import Iterable

import msgspec

from taillens_collectors.core.records import Request, client_request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import count, instant, nanoseconds, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, converted
from taillens_collectors.formats.replies import Reported
from taillens_data.tables import Boundary, Outcome

VERSION = 1


class Header(msgspec.Struct):
    taillens_bench: int  # the format's version
    server: str
    model: str | None = None
    engine: str | None = None
    conditions: dict[str, str] = {}


class Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All times but those in `reported` are the client's."""

    id: str
    outcome: Outcome
    reason: str | None = None  # why it finished, or how it failed
    sent_ns: int | float
    late_ms: float  # after its planned time
    e2e_ms: float
    ttft_ms: float | None = None
    gaps_ms: list[float] = []
    planned_prompt_tokens: int
    planned_output_tokens: int
    reported: Reported = msgspec.field(default_factory=Reported)
    attributes: dict[str, str] = {}


class Footer(msgspec.Struct):
    doubts: list[str]  # what the command warned of, which a later reader must know too


def _read(records: Iterable[Record], sink: Sink) -> None:
    header, requests, whole = Header(VERSION, "unknown"), list[Request](), False
    for place, record in records:
        if "taillens_bench" in record:
            _add_all(requests, header, sink)
            header, requests = converted(record, Header, place, sink) or header, []
            sink.conditions.update(header.conditions)
        elif "doubts" in record:
            whole = True
            for doubt in (converted(record, Footer, place, sink) or Footer([])).doubts:
                sink.note(doubt[:1].lower() + doubt[1:])
        elif line := converted(record, Line, place, sink):
            requests.append(_request(line, header))
    _add_all(requests, header, sink)
    if not whole:
        sink.note("the run has not ended, or was killed, so its slowest requests may be missing.")


def _request(line: Line, header: Header) -> Request:
    request, reported = (
        client_request(text(line.id), text(header.model), line.attributes.items()),
        line.reported,
    )
    request.outcome, request.finish_reason = line.outcome, text(line.reason)
    request.engine = text(reported.engine)
    request.arrival_ns = instant(line.sent_ns, 1)
    request.e2e_ns, request.ttft_ns = nanoseconds(line.e2e_ms, 1e6), nanoseconds(line.ttft_ms, 1e6)
    request.queue_ns, request.prefill_ns, request.decode_ns = (
        nanoseconds(ms, 1e6) for ms in (reported.queue_ms, reported.prefill_ms, reported.decode_ms)
    )
    request.prompt_tokens = count(reported.prompt_tokens or line.planned_prompt_tokens)
    request.cached_tokens, request.preemptions = count(reported.cached_tokens), count(reported.preemptions)
    request.output_tokens = count(reported.output_tokens)
    if line.ttft_ms is not None:
        request.set_gaps(line.gaps_ms, 1e6)
        if request.output_tokens is None:
            request.output_tokens = len(line.gaps_ms) + 1
    return request


def _add_all(requests: list[Request], header: Header, sink: Sink) -> None:
    """With the server's phases, the whole run counts as the server's side, so that its failures do too."""
    phased = [request for request in requests if request.prefill_ns is not None]
    if phased:
        sink.note("its latencies are the client's and its phases the server's, so `outside` has the network.")
        _infer_queues([request for request in phased if request.queue_ns is None], sink)
    engine = phased[0].engine if phased else text(header.engine)
    for request in requests:
        request.engine = engine
        if phased:
            request.boundary, request.replica = Boundary.SERVER, f"bench/{text(header.server)}"
        sink.add_request(request)


def _infer_queues(requests: list[Request], sink: Sink) -> None:
    """llama.cpp reports no queue time. The least time before any prefill is taken for the network's."""
    waits = [
        (request, max(request.ttft_ns - request.prefill_ns, 0))
        for request in requests
        if request.ttft_ns is not None and request.prefill_ns is not None
    ]
    least = min((wait for _, wait in waits), default=0)
    for request, wait in waits:
        request.queue_ns = wait - least
        sink.note(
            "the server gave no queue time, so `queue` is the time before prefill, less the run's least."
        )


def _matches(record: Json) -> bool:
    return "taillens_bench" in record or "planned_prompt_tokens" in record


FORMAT = JsonFormat("taillens bench", _matches, _read)
