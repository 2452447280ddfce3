"""Gauges and counters: their series, their increases and their high-water marks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Signal
from taillens_diagnosis.arrays import Floats, Ints, floats
from taillens_diagnosis.results import Period, Watermark

WATERMARKS = (
    Signal.GPU_MEMORY_USED,
    Signal.GPU_MEMORY_OTHERS,
    Signal.GPU_ALLOCATOR_PEAK,
    Signal.KV_USAGE,
    Signal.RUNNING,
    Signal.WAITING,
)


@dataclass(frozen=True)
class Series:
    replica: str | None
    label: str
    time_ns: Ints
    values: Floats


def each_series(samples: pa.Table, signal: Signal) -> Iterator[Series]:
    """In time order. Samples without a time belong to no window and are left out."""
    timed = pc.field("time_ns").is_valid() & pc.field("value").is_valid()
    rows = samples.filter((pc.field("name") == signal.value) & timed).sort_by("time_ns")
    grouped = rows.group_by(["replica", "series"], use_threads=False)
    lists = grouped.aggregate([("time_ns", "list"), ("value", "list")])
    lists = lists.sort_by([("replica", "ascending"), ("series", "ascending")])
    for replica, label, times, values in zip(
        lists["replica"], lists["series"], lists["time_ns_list"], lists["value_list"], strict=True
    ):
        yield Series(replica.as_py(), label.as_py(), times.values.to_numpy(), floats(values.values))


def increase(counter: Floats) -> Floats:
    """Between neighbouring samples. A counter that fell was reset, and has counted from zero since."""
    steps = np.diff(counter)
    return np.where(steps < 0, counter[1:], steps)


def total_increase(samples: pa.Table, signal: Signal) -> float | None:
    sums = [
        increase(series.values).sum() for series in each_series(samples, signal) if len(series.values) > 1
    ]
    return float(sum(sums)) if sums else None


def within(samples: pa.Table, period: Period, replica: str | None) -> pa.Table:
    if replica is not None:
        samples = samples.filter(pc.field("replica") == replica)
    if period.start_ns is None or period.end_ns is None:
        return samples
    return samples.filter((pc.field("time_ns") >= period.start_ns) & (pc.field("time_ns") <= period.end_ns))


def watermarks(samples: pa.Table) -> dict[str, Watermark]:
    """The highest reading of each gauge on any one device or engine."""
    capacity = {
        (series.replica, series.label): float(series.values.max())
        for series in each_series(samples, Signal.GPU_MEMORY_CAPACITY)
    }
    marks = {}
    for signal in WATERMARKS:
        top = max(each_series(samples, signal), key=lambda series: series.values.max(), default=None)
        if top is not None:
            at = top.values.argmax()
            limit = capacity.get((top.replica, top.label)) if signal.endswith("_bytes") else None
            marks[signal.value] = Watermark(
                float(top.values[at]), int(top.time_ns[at]), limit, len(top.values)
            )
    return marks
