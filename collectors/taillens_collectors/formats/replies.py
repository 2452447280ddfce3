"""What a server's reply says of its request, and files of llama.cpp's replies. Their text is never read."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.core.values import (
    between,
    count,
    finish_reason,
    nanoseconds,
    number,
    outcome_of,
    text,
)
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, json_object

_EVENT = re.compile(r'^\s*data: ?\{.*"(?:choices|content)"', re.MULTILINE)
_LINE = re.compile(r"\s*(?:data:|error:)? *(\{.*)")


class Reported(msgspec.Struct, omit_defaults=True):
    engine: str | None = None  # whose timings these are
    prompt_tokens: int | None = None  # cached ones included
    cached_tokens: int | None = None
    output_tokens: int | None = None
    preemptions: int | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    decode_ms: float | None = None

    def update(self, reply: Json) -> None:
        """From a whole reply, or from each chunk of a stream in turn. Later values win."""
        for key, read in _READERS.items():
            if isinstance(part := reply.get(key), dict):
                for name, value in read(part, reply).items():
                    if value is not None:
                        setattr(self, name, value)


def _ms(value: object, unit_ms: float = 1) -> float | None:
    amount = number(value)
    return amount * unit_ms if amount is not None and 0 <= amount < 1e12 else None


def _usage(usage: Json, _: Json) -> dict[str, Any]:
    details = usage.get("prompt_tokens_details")
    return {
        "prompt_tokens": count(usage.get("prompt_tokens")),
        "cached_tokens": count(details.get("cached_tokens")) if isinstance(details, dict) else None,
        "output_tokens": count(usage.get("completion_tokens")),
    }


def _vllm(metrics: Json, _: Json) -> dict[str, Any]:
    if "queue_time_ms" not in metrics:
        return {}
    return {
        "engine": "vllm",
        "queue_ms": _ms(metrics.get("queue_time_ms")),
        "prefill_ms": _ms(metrics.get("time_to_first_token_ms")),  # from scheduling, despite its name
        "decode_ms": _ms(metrics.get("generation_time_ms")),
    }


def _sglang(info: Json, _: Json) -> dict[str, Any]:
    received, admitted, prefilled, finished = (
        number(info.get(name)) or None  # 0 is "not yet"
        for name in (
            "request_received_ts",
            "forward_entry_time",
            "prefill_finished_time",
            "request_finished_ts",
        )
    )
    queue, preemptions = number(info.get("queue_time")), count(info.get("num_retractions"))
    if queue and received and admitted and preemptions:
        queue = min(queue, admitted - received)  # it adds the waits after retractions, which fall in decode
    return {
        "engine": "sglang",
        "prompt_tokens": count(info.get("prompt_tokens")),
        "cached_tokens": count(info.get("cached_tokens")),
        "output_tokens": count(info.get("completion_tokens")),
        "preemptions": preemptions,
        "queue_ms": _ms(queue, 1000),
        "prefill_ms": _ms(between(admitted, prefilled), 1000),
        "decode_ms": _ms(between(prefilled, finished), 1000),
    }


def _llamacpp(timings: Json, reply: Json) -> dict[str, Any]:
    computed, cached = count(timings.get("prompt_n")), count(timings.get("cache_n"))
    if computed is None:
        return {}
    if cached is None:  # older versions give only the whole prompt's length, elsewhere in the reply
        usage = reply.get("usage")
        whole = count(
            usage.get("prompt_tokens") if isinstance(usage, dict) else reply.get("tokens_evaluated")
        )
        cached = None if whole is None else count(whole - computed)
    return {
        "engine": "llamacpp",
        "prompt_tokens": count(computed + (cached or 0)),
        "cached_tokens": cached,
        "output_tokens": count(timings.get("predicted_n")),
        "prefill_ms": _ms(timings.get("prompt_ms")),
        "decode_ms": _ms(timings.get("predicted_ms")),
    }


_READERS = {"usage": _usage, "metrics": _vllm, "meta_info": _sglang, "timings": _llamacpp}


def first_choice(reply: Json) -> Json:
    choices = reply.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}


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
    for place, line in enumerate(source.lines(), 1):
        if event := _LINE.match(line):
            try:
                yield f"line {place}", json_object(event[1].encode(errors="replace"))
            except (ValueError, RecursionError):
                sink.reject("line of damaged JSON", f"line {place}")
