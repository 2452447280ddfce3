"""Saved replies of llama.cpp's server, whole or streamed. Their prompts and answers are never read."""

import re
from collections.abc import Iterable, Iterator

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.core.values import finish_reason, nanoseconds, outcome_of, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, json_object
from taillens_collectors.formats.replies import Reported, first_choice

_EVENT = re.compile(r'^\s*data: ?\{.*"(?:choices|content)"', re.MULTILINE)
_LINE = re.compile(r"\s*(?:data:|error:)? *(\{.*)")


def _has_timings(record: Json) -> bool:
    return isinstance(record.get("timings"), dict) and "prompt_ms" in record["timings"]


def _is_partial(reply: Json) -> bool:
    """A chunk before the last. With `timings_per_token`, these have timings too."""
    choice = first_choice(reply)
    return reply.get("stop") is False or (bool(choice) and choice.get("finish_reason") is None)


def _read(records: Iterable[Record], sink: Sink) -> None:
    reason, streaming = None, False
    for place, reply in records:
        request = Request(engine="llamacpp", replica="llamacpp", failures_visible=False)
        reason = finish_reason(first_choice(reply).get("finish_reason") or reply.get("stop_type")) or reason
        if isinstance(error := reply.get("error"), dict):
            request.finish_reason, request.failures_visible = text(error.get("code")), True
            request.outcome = outcome_of(request.finish_reason, error=True)
            sink.add_request(request)
        elif _is_partial(reply) or ("delta" in first_choice(reply) and not _has_timings(reply)):
            streaming = True
            continue
        elif _has_timings(reply):
            request.finish_reason = reason
            _add(request, reply, sink)
        else:
            sink.skip("reply without llama.cpp's timings", place)
        reason, streaming = None, False
    if streaming:
        sink.skip("stream that ends without llama.cpp's timings")


def _add(request: Request, reply: Json, sink: Sink) -> None:
    reported = Reported()
    reported.update(reply)
    request.request_id, request.model = text(reply.get("id")) or "", text(reply.get("model"))
    request.prompt_tokens, request.cached_tokens = reported.prompt_tokens, reported.cached_tokens
    request.output_tokens = reported.output_tokens
    request.ttft_ns = request.prefill_ns = nanoseconds(reported.prefill_ms, 1e6)
    request.decode_ns = nanoseconds(reported.decode_ms, 1e6)
    if request.prefill_ns is not None and request.decode_ns is not None:
        request.e2e_ns = request.prefill_ns + request.decode_ns
    # `created` is in whole seconds, too coarse to say which requests ran together.
    sink.note(
        "llama.cpp's replies give neither the arrival nor the wait for a slot, so TTFT and E2E leave out "
        "any queueing; `taillens bench` records both."
    )
    sink.add_request(request)


FORMAT = JsonFormat("llama.cpp replies", _has_timings, _read)


def is_stream(source: Source) -> bool:
    """A log or a table may quote a stream, but does not start as one."""
    starts = source.text_head.lstrip().startswith(("data:", '{"error"', "HTTP/"))
    return starts and _EVENT.search(source.text_head) is not None


def read_stream(source: Source, sink: Sink) -> None:
    _read(_events(source, sink), sink)


def _events(source: Source, sink: Sink) -> Iterator[Record]:
    for number, line in enumerate(source.lines(), 1):
        if event := _LINE.match(line):
            try:
                yield f"line {number}", json_object(event[1].encode(errors="replace"))
            except (ValueError, RecursionError):
                sink.reject("line of damaged JSON", f"line {number}")
