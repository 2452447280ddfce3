"""The server's metrics as AIPerf saves them: every scrape, or by default only each level's totals."""

from collections.abc import Iterable
from itertools import product

import msgspec

from taillens_collectors.core.signals import Readings, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import SideFileError
from taillens_collectors.core.values import instant
from taillens_collectors.formats.json_stream import JsonFormat, Record, each

# Totals become scrapes at these shares of the level's time. Counts rise evenly from 0. A gauge stays at its
# median, but for an instant at its maximum, so that both the time it adds up to and its peak are about right.
_MOMENTS = {0: "p50", 0.4999: "p50", 0.5: "max", 0.5001: "p50", 1: "p50"}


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
