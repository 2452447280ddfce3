"""AIPerf's profile_export.jsonl, its GPU telemetry, and the server's metrics as it saves them."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import msgspec

from taillens_collectors.core.options import NS_PER_UNIT
from taillens_collectors.core.records import Sample, client_request
from taillens_collectors.core.signals import Readings, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import SideFileError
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
# Totals become scrapes at these shares of the level's time. Counts rise evenly from 0. A gauge stays at its
# median, but for an instant at its maximum, so that both the time it adds up to and its peak are about right.
_MOMENTS = {0: "p50", 0.4999: "p50", 0.5: "max", 0.5001: "p50", 1: "p50"}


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
        series = (f"hostname={text(record.hostname)}," if record.hostname else "") + f"gpu={record.gpu_index}"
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


class _Value(msgspec.Struct):
    labels: dict[str, str] | None = None
    value: float | None = None
    sum: float | None = None
    count: float | None = None
    buckets: dict[str, float] | None = None
    stats: dict[str, float | None] = {}  # this and the next are in the totals alone
    endpoint_url: str = ""


class _Scrape(msgspec.Struct):
    endpoint_url: str
    timestamp_ns: int | float  # jq and JavaScript write large integers as floats
    metrics: dict[str, list[_Value]]


class _Family(msgspec.Struct):
    series: list[_Value]


class _Period(msgspec.Struct):
    phase_time_ranges: dict[str, dict[str, int | float]] = {}


class _Totals(msgspec.Struct):
    summary: _Period
    metrics: dict[str, _Family]


def _add(readings: Readings, family: str, given: _Value, url: str, time_ns: int | None) -> None:
    """AIPerf names a counter without its `_total`."""
    labels = {"instance": url.rpartition("@")[2].split("//")[-1].partition("/")[0], **(given.labels or {})}
    suffixes = {"": given.value, "_total": given.value, "_sum": given.sum, "_count": given.count}
    values = [(family + suffix, labels, value) for suffix, value in suffixes.items()]
    values += [(f"{family}_bucket", {**labels, "le": le}, n) for le, n in (given.buckets or {}).items()]
    for name, own, value in values:
        if value is not None and is_known(name):
            readings.add(readings.series(name, own), time_ns, value)


def _read_scrapes(records: Iterable[Record], sink: Sink) -> None:
    readings = Readings(sink, None)
    for _, scrape in each(records, _Scrape, sink):
        for family, values in scrape.metrics.items():
            for given in values:
                _add(readings, family, given, scrape.endpoint_url, instant(scrape.timestamp_ns, 1))
        readings.flush()


def _read_totals(records: Iterable[Record], sink: Sink) -> None:
    readings = Readings(sink, None)
    for _, totals in each(records, _Totals, sink):
        period = totals.summary.phase_time_ranges.get("profiling", {})
        start_ns, end_ns = period.get("start_ns"), period.get("end_ns")
        if start_ns is None or end_ns is None:
            raise SideFileError(f"{sink.name} has no times in UTC; add `--server-metrics-formats jsonl`.")
        for (share, statistic), (name, family) in product(_MOMENTS.items(), totals.metrics.items()):
            time_ns = instant(start_ns + round(share * (end_ns - start_ns)), 1)
            for given in family.series:
                counts = {key: (amount or 0) * share for key, amount in given.stats.items()}
                buckets = {le: amount * share for le, amount in (given.buckets or {}).items()}
                value = counts.get("total", given.stats.get(statistic))
                now = _Value(given.labels, value, counts.get("sum"), counts.get("count"), buckets)
                _add(readings, name, now, given.endpoint_url, time_ns)
        readings.flush()


SCRAPES = JsonFormat(
    "AIPerf server metrics",
    lambda record: {"endpoint_url", "timestamp_ns", "metrics"} <= set(record),
    _read_scrapes,
)
TOTALS = JsonFormat(
    "AIPerf server totals",
    lambda record: {"aiperf_version", "summary", "metrics"} <= set(record),
    _read_totals,
)
