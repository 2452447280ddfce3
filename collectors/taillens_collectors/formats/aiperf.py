"""AIPerf's profile_export.jsonl, and its GPU telemetry."""

from collections.abc import Iterable
from typing import Any

import msgspec

from taillens_collectors.core.options import NS_PER_UNIT
from taillens_collectors.core.records import Sample, client_request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import count, instant, nanoseconds, number, outcome_of, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, each
from taillens_collectors.formats.summaries import aiperf_stated
from taillens_data.tables import Outcome, Signal

_UNITS = {**NS_PER_UNIT, "sec": 10**9}
_TELEMETRY = {
    "gpu_memory_used": (Signal.GPU_MEMORY_USED, 1e9),
    "gpu_memory_total": (Signal.GPU_MEMORY_CAPACITY, 1e9),
    "gpu_utilization": (Signal.GPU_UTILIZATION, 0.01),
}
_CLIENT_CLOSED = "499"


class _Metric(msgspec.Struct):
    value: Any = None
    unit: str = ""


class _Request(msgspec.Struct):
    metadata: dict[str, Any]
    metrics: dict[str, _Metric]
    error: dict[str, Any] | None = None

    def value(self, name: str) -> object:
        return self.metrics[name].value if name in self.metrics else None

    def duration(self, name: str) -> float | None:
        metric = self.metrics.get(name)
        return nanoseconds(metric.value, _UNITS[metric.unit]) if metric and metric.unit in _UNITS else None


def _read(records: Iterable[Record], sink: Sink) -> None:
    sink.begin_level(aiperf_stated({}, sink))
    for place, record in each(records, _Request, sink):
        meta = record.metadata
        if meta.get("benchmark_phase", meta.get("credit_phase")) == "warmup":
            sink.skip("warm-up request", place)
            continue
        request = client_request(text(meta.get("x_request_id")), None)
        start = (
            meta.get("request_start_ns") or record.value("min_request_timestamp") or meta.get("timestamp_ns")
        )
        request.arrival_ns = instant(start, 1)
        request.prompt_tokens = count(record.value("input_sequence_length"))
        request.output_tokens = count(record.value("output_sequence_length"))  # reasoning tokens included
        code = text((record.error or {}).get("code"))
        if meta.get("was_cancelled") or code == _CLIENT_CLOSED:
            request.outcome = Outcome.CANCELLED
        elif record.error is not None:
            request.outcome, request.finish_reason = outcome_of(code, error=True), code
        request.e2e_ns = record.duration("request_latency")
        request.ttft_ns = record.duration("ttft" if "ttft" in record.metrics else "time_to_first_token")
        chunks = record.metrics.get("inter_chunk_latency")
        if chunks and isinstance(chunks.value, list) and chunks.unit in _UNITS:
            request.set_gaps(
                [-1 if (gap := number(raw)) is None else gap for raw in chunks.value], _UNITS[chunks.unit]
            )
        # An embedding has a latency, but no output length.
        has_tokens = request.output_tokens != 0 and "request_latency" in record.metrics
        cached = count(record.value("usage_prompt_cache_read_tokens"))
        sink.add_tested(request, has_tokens=has_tokens, cached_tokens=cached)


class _Telemetry(msgspec.Struct):
    timestamp_ns: int | float
    telemetry_data: dict[str, Any]
    gpu_index: int = 0
    hostname: str | None = None
    gpu_model_name: str | None = None


def _read_telemetry(records: Iterable[Record], sink: Sink) -> None:
    for _, record in each(records, _Telemetry, sink):
        if hardware := text(record.gpu_model_name):
            sink.conditions["hardware"] = hardware
        series = f"hostname={text(record.hostname)}," * bool(record.hostname) + f"gpu={record.gpu_index}"
        for key, (signal, factor) in _TELEMETRY.items():
            value = number(record.telemetry_data.get(key))
            if value is not None and 0 <= value < 1e9:
                sink.add_sample(
                    Sample(None, signal, series, instant(record.timestamp_ns, 1), None, value * factor)
                )


def _matches(record: Json) -> bool:
    metadata = record.get("metadata")
    return (
        isinstance(metadata, dict)
        and "metrics" in record
        and ("x_request_id" in metadata or "worker_id" in metadata)
    )


REQUESTS = JsonFormat("AIPerf", _matches, _read)
TELEMETRY = JsonFormat(
    "AIPerf GPU telemetry", lambda record: {"telemetry_data", "timestamp_ns"} <= set(record), _read_telemetry
)
