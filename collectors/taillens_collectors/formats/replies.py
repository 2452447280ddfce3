"""What a server says of a request in its reply: the lengths and, for some engines, the phases."""

from typing import Any

import msgspec

from taillens_collectors.core.values import between, count, number
from taillens_collectors.formats.json_stream import Json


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
