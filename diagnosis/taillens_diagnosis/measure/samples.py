"""Gauges and counters: their series, their increases and their high-water marks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.targets import labels_of, target_of
from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Ints, floats
from taillens_diagnosis.core.results import Period, Watermark

WATERMARKS = (
    Signal.GPU_MEMORY_USED,
    Signal.GPU_MEMORY_OTHERS,
    Signal.GPU_ALLOCATOR_PEAK,
    Signal.PROCESS_MEMORY,
    Signal.KV_USAGE,
    Signal.RUNNING,
    Signal.WAITING,
)
ONE_TOKEN = 1.5  # output tokens a request, below which a replica only prefills


@dataclass(frozen=True)
class Series:
    replica: str | None
    label: str
    time_ns: Ints
    values: Floats


def each_series(samples: pa.Table, signal: Signal) -> Iterator[Series]:
    """In time order. Samples without a time belong to no window and are left out."""
    if not (rows := _readings(samples, signal)).num_rows:
        return
    grouped = rows.sort_by("time_ns").group_by(["replica", "series"], use_threads=False)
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


def failure_counters(samples: pa.Table) -> tuple[list[Series], list[Series]]:
    """The engines' own, and the probe's. An older plug-in counts every stop string in the probe's."""
    probes = {(each.replica, each.label) for each in each_series(samples, Signal.PROBE_DROPPED)}
    every = [each for each in each_series(samples, Signal.FAILED) if len(each.values) > 1]
    completed = defaultdict[str, list[Series]](list)
    for each in each_series(samples, Signal.COMPLETED):
        completed[target_of(each.label)].append(each)
    engines = (each for each in every if (each.replica, each.label) not in probes)
    return (
        [part for each in engines for part in _by_engine(each, completed[target_of(each.label)])],
        [each for each in every if (each.replica, each.label) in probes],
    )


def _by_engine(failed: Series, completed: list[Series]) -> list[Series]:
    """A front end's counter lacks some labels of its engines, so it is shared evenly among them."""
    labels = labels_of(failed.label).items()
    own = [
        e for e in completed if failed.replica in (None, e.replica) and labels <= labels_of(e.label).items()
    ]
    return [Series(e.replica, e.label, failed.time_ns, failed.values / len(own)) for e in own] or [failed]


def within(samples: pa.Table, period: Period, replica: str | None) -> pa.Table:
    if replica is not None:
        samples = samples.filter(pc.field("replica") == replica)
    if period.start_ns is None or period.end_ns is None:
        return samples
    return samples.filter((pc.field("time_ns") >= period.start_ns) & (pc.field("time_ns") <= period.end_ns))


def watermarks(samples: pa.Table) -> dict[str, Watermark]:
    """The highest reading of each gauge on any one device or engine."""
    marks = {}
    for signal in WATERMARKS:
        if not (rows := _readings(samples, signal)).num_rows:
            continue
        peaks = rows.filter(pc.equal(rows["value"], pc.max(rows["value"])))
        order = [(name, "ascending") for name in ("replica", "series", "time_ns")]
        [top] = peaks.sort_by(order)[:1].to_pylist()
        limits = _of_series(_readings(samples, Signal.GPU_MEMORY_CAPACITY), top)
        limit = pc.max(limits["value"]).as_py() if signal.endswith("_bytes") else None
        marks[signal.value] = Watermark(top["value"], top["time_ns"], limit, _of_series(rows, top).num_rows)
    return marks


def _readings(samples: pa.Table, signal: Signal) -> pa.Table:
    rows = samples.filter(pc.equal(samples["name"], signal.value))
    if not rows["time_ns"].null_count + rows["value"].null_count:
        return rows
    return rows.filter(pc.and_(rows["time_ns"].is_valid(), rows["value"].is_valid()))


def _of_series(rows: pa.Table, like: dict[str, object]) -> pa.Table:
    own = rows["replica"].is_null() if like["replica"] is None else pc.equal(rows["replica"], like["replica"])
    return rows.select(["value"]).filter(pc.and_(own, pc.equal(rows["series"], like["series"])))
