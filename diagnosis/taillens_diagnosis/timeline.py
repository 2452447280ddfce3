"""Figures over time, aggregated so that a chart's size does not grow with the store."""

import numpy as np
import pandas as pd
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis import samples
from taillens_diagnosis.arrays import SECOND, Ints
from taillens_diagnosis.metrics import meets
from taillens_diagnosis.results import Period
from taillens_diagnosis.selection import Selection
from taillens_diagnosis.slo import Metric, Slo

_WIDTHS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400)


def bucket_ns(period: Period, buckets: int = 60) -> int:
    """The narrowest round width that covers the period in so many buckets."""
    needed = (period.duration_s or 0) / buckets
    return round(next((width for width in _WIDTHS_S if width >= needed), needed) * SECOND)


def requests_over_time(selection: Selection, slo: Slo | None, width_ns: int) -> pd.DataFrame:
    """A row per bucket of arrivals, indexed by its start in UTC; empty for requests without start times.

    Columns: `count`, `failed`, `requests_per_s`, `output_tokens_per_s`, `goodput_per_s` (with an SLO),
    and `{metric}_p50_ms`, `_p95_ms` and `_p99_ms`.
    """
    traffic = selection.traffic.take(~np.isnan(selection.traffic.arrival))
    bucket = traffic.table["arrival_ns"].to_numpy() // width_ns
    every = np.arange(bucket.min(), bucket.max() + 1) if len(bucket) else bucket
    per_s = SECOND / width_ns
    sums = {
        "count": traffic.completed,
        "failed": ~traffic.completed,
        "requests_per_s": traffic.completed * per_s,
        "output_tokens_per_s": traffic.completed * traffic.output_tokens * per_s,
    }
    if slo is not None:
        sums["goodput_per_s"] = meets(traffic, slo)[0] * per_s
    frame = pd.DataFrame(sums).groupby(bucket).sum(min_count=1).reindex(every, fill_value=0)
    for metric in Metric:
        groups = pd.Series(traffic.metric_ms(metric)).groupby(bucket)
        for level in (50, 95, 99):
            frame[f"{metric}_p{level}_ms"] = groups.quantile(level / 100)
    return frame.set_axis(_times(every * width_ns))


def gauge_over_time(readings: pa.Table, signal: Signal, width_ns: int) -> pd.DataFrame:
    """A column per series. Each bucket holds its highest reading, so that no peak is averaged away."""
    columns = {
        " ".join(filter(None, (series.replica, series.label))): pd.Series(series.values)
        .groupby(series.time_ns // width_ns)
        .max()
        for series in samples.each_series(readings, signal)
    }
    frame = pd.DataFrame(columns).sort_index()
    return frame.set_axis(_times(frame.index.to_numpy(dtype=np.int64) * width_ns))


def _times(epoch_ns: Ints) -> pd.DatetimeIndex:
    return pd.to_datetime(epoch_ns, unit="ns", utc=True).rename("time")
