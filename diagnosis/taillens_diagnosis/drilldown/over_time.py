"""Requests over time, aggregated so that a chart's size does not grow with the store."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from taillens_diagnosis.core.arrays import SECOND, Floats, Ints, known
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.metrics import meets
from taillens_diagnosis.measure.selection import Selection

LEVELS = (50, 95, 99)
_WIDTHS_MIN = (1, 2, 5, 10, 30, 60, 360, 1440)

_WIDTHS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, *(60 * m for m in _WIDTHS_MIN))
_HEAT_COLUMNS = 160  # at most, so that a cell stays a few pixels wide
_HEAT_ROWS = 32  # about ten to a decade of latency
_LEAST_MS = 0.01  # a log axis has no zero


@dataclass(frozen=True)
class Buckets:
    """Equal intervals of time, which start at round times."""

    start_ns: int
    width_ns: int
    count: int

    @classmethod
    def over(cls, start_ns: int, end_ns: int, width_ns: int) -> "Buckets":
        first = start_ns // width_ns
        return cls(first * width_ns, width_ns, end_ns // width_ns - first + 1)

    def of(self, traffic: Traffic, moments: Floats) -> Ints:
        """The bucket of each time, given on the traffic's clock."""
        return ((moments + (traffic.origin_ns - self.start_ns)) // self.width_ns).astype(np.int64)

    def sums(self, bucket: Ints, weights: np.ndarray | None = None) -> Floats:
        return np.bincount(bucket, weights, self.count).astype(np.float64)

    def groups(self, bucket: Ints, values: Floats) -> list[Floats]:
        # With 16-bit keys the sort is a radix sort, and linear.
        order = np.argsort(bucket.astype(np.min_scalar_type(self.count)), kind="stable")
        return np.split(values[order], np.cumsum(self.sums(bucket)).astype(np.int64))[:-1]

    @property
    def times(self) -> pd.DatetimeIndex:
        starts = self.start_ns + np.arange(self.count) * self.width_ns
        return pd.to_datetime(starts, unit="ns", utc=True).rename("time")


@dataclass(frozen=True)
class HeatMap:
    """How many requests arrived in each bucket with a latency in each row."""

    metric: Metric
    buckets: Buckets
    edges_ms: Floats  # of the rows, log-spaced
    counts: Ints  # rows by buckets


def bucket_ns(period: Period, buckets: int) -> int:
    """The narrowest round width that covers the period in so many buckets."""
    needed = (period.duration_s or 0) / buckets
    return round(next((width for width in _WIDTHS_S if width >= needed), needed) * SECOND)


def request_bucket_ns(selection: Selection) -> int:
    """Wider where requests are few: the percentiles of two or three are only noise."""
    return bucket_ns(selection.period, int(np.clip(len(selection.traffic) // 15, 1, 120)))


def requests_over_time(selection: Selection, slo: Slo | None, width_ns: int) -> pd.DataFrame:
    """A row per bucket of arrivals, indexed by its start in UTC; empty for requests without start times.

    Columns: `count`, `failed`, `requests_per_s`, `output_tokens_per_s`, `goodput_per_s` (with an SLO),
    and `{metric}_p50_ms`, `_p95_ms` and `_p99_ms`.
    """
    traffic = _timed(selection.traffic)
    buckets = covering(traffic, width_ns)
    bucket, done = buckets.of(traffic, traffic.arrival), traffic.completed
    seconds = _observed_s(selection, traffic, buckets)
    columns: dict[str, np.ndarray] = {
        "count": buckets.sums(bucket, done).astype(np.int64),
        "failed": buckets.sums(bucket, ~done).astype(np.int64),
        "requests_per_s": buckets.sums(bucket, done) / seconds,
        # One unknown count makes its bucket unknown: a sum with holes would read as a lower rate.
        "output_tokens_per_s": buckets.sums(bucket, np.where(done, traffic.output_tokens, 0)) / seconds,
    }
    if slo is not None:
        met, judged = meets(traffic, slo)
        columns["goodput_per_s"] = buckets.sums(bucket, met) / seconds * (1 if judged.any() else np.nan)
    for metric in Metric:
        groups = buckets.groups(bucket, traffic.metric_ms(metric))
        stats = np.array([_percentiles(values) for values in groups]).reshape(-1, len(LEVELS))
        columns |= {f"{metric}_p{level}_ms": stats[:, k] for k, level in enumerate(LEVELS)}
    return pd.DataFrame(columns, index=buckets.times)


def heat_map(selection: Selection, metric: Metric) -> HeatMap | None:
    """None if no request has both a start time and the metric."""
    traffic = _timed(selection.traffic)
    values = traffic.metric_ms(metric)
    measured = ~np.isnan(values)
    if not measured.any():
        return None
    buckets = covering(traffic, bucket_ns(selection.period, int(np.clip(len(traffic), 40, _HEAT_COLUMNS))))
    logs = np.log10(np.maximum(values[measured], _LEAST_MS))
    spare = max(1 - np.ptp(logs), 0.02) / 2  # at least a decade, so that noise does not look like spread
    low, high = logs.min() - spare, logs.max() + spare
    row = ((logs - low) / (high - low) * _HEAT_ROWS).astype(np.int64)
    cell = row * buckets.count + buckets.of(traffic, traffic.arrival[measured])
    counts = np.bincount(cell, minlength=_HEAT_ROWS * buckets.count).reshape(_HEAT_ROWS, -1)
    return HeatMap(metric, buckets, np.logspace(low, high, _HEAT_ROWS + 1), counts)


def within_bounds(traffic: Traffic, slo: Slo) -> dict[Metric, float]:
    """For each metric that the SLO bounds, the share of completed requests that kept to that bound."""
    shares = {}
    scopes = (slo.limits_ms, *slo.class_limits_ms.values())
    for metric in Metric:
        if not any(metric in limits for limits in scopes):
            continue
        overall, *own = ({metric: limits[metric]} if metric in limits else {} for limits in scopes)
        met = meets(traffic, Slo(overall, dict(zip(slo.class_limits_ms, own, strict=True)), by=slo.by))[0]
        if (measured := ~np.isnan(traffic.metric_ms(metric))).any():
            shares[metric] = float(met[measured].mean())
    return shares


def _timed(traffic: Traffic) -> Traffic:
    return traffic.take(~np.isnan(traffic.arrival))


def covering(traffic: Traffic, width_ns: int) -> Buckets:
    if not len(traffic):
        return Buckets(0, width_ns, 0)
    first, last = (traffic.epoch_ns(moment) for moment in (traffic.arrival.min(), traffic.arrival.max()))
    return Buckets.over(first, last, width_ns)


def _observed_s(selection: Selection, traffic: Traffic, buckets: Buckets) -> Floats:
    """The seconds of each bucket in which requests could arrive. The first and the last hold fewer.

    A rate from less than half a bucket is mostly noise, and is left unknown.
    """
    if not buckets.count:
        return np.empty(0)
    last = traffic.arrival.max()
    goes_on = (selection.everything.arrival > last).any()
    since = selection.period.start_ns or buckets.start_ns
    until = (goes_on and selection.period.end_ns) or traffic.epoch_ns(last)
    edges = buckets.start_ns + np.arange(buckets.count + 1) * buckets.width_ns
    observed = np.diff(np.clip(edges, since, until))
    return np.where(2 * observed >= buckets.width_ns, observed / SECOND, np.nan)


def _percentiles(values: Floats) -> Floats:
    values = known(values)
    return np.percentile(values, LEVELS) if len(values) else np.full(len(LEVELS), np.nan)
