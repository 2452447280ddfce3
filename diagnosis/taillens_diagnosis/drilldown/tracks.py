"""The engine and its GPU over time, each track from the best source that has it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Ints, floats
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.drilldown.over_time import Buckets
from taillens_diagnosis.measure.samples import Series, each_series, increase

MOST_SERIES = 6
Readings = tuple[Ints, Floats]  # their times and values

# NVML's reasons that cost speed: the power cap, and the hardware, thermal and power-brake slowdowns.
_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class Track(StrEnum):
    GPU_MEMORY = "gpu_memory_used_bytes"
    OTHERS_MEMORY = "gpu_memory_others_bytes"
    ALLOCATOR_PEAK = "gpu_allocator_peak_bytes"
    PROCESS_MEMORY = "process_memory_bytes"
    KV_USAGE = "kv_usage"
    UTILIZATION = "gpu_utilization"
    THROTTLED = "throttled"
    PREFIX_HIT_RATE = "prefix_hit_rate"
    PREEMPTIONS = "preemptions"
    BATCH_SIZE = "batch_size"
    WAITING = "waiting"
    IN_FLIGHT = "in_flight"
    FAILED = "failed"
    DROPPED = "probe_dropped"


@dataclass(frozen=True)
class Trend:
    frame: pd.DataFrame  # a row per bucket, and a column for each of the series that peaked highest
    series: int  # in all
    source: str  # "samples", "steps" or "requests"
    readings: int

    @property
    def peak(self) -> float:
        return float(self.frame.max().max())

    @property
    def peak_ns(self) -> int:
        """The start of the first bucket that holds the peak."""
        return int(self.frame.index[int(self.frame.max(axis=1).argmax())].value)

    @property
    def total(self) -> float:
        return float(self.frame.sum().sum())


def trends(samples: pa.Table, steps: pa.Table, traffic: Traffic, buckets: Buckets) -> dict[Track, Trend]:
    """What is not recorded is left out. A gauge keeps each bucket's highest reading, so no peak is lost.

    `steps` has the columns `replica`, `start_ns`, `members` (a count), `waiting` and `kv_usage`.
    """

    def gauge(signal: Signal, convert: Callable[[Floats], Floats] = np.asarray) -> Trend | None:
        named = _named(list(each_series(samples, signal)))
        every = {name: (each.time_ns, convert(each.values)) for name, each in named.items()}
        return _highest(every, buckets, "samples")

    def counter(signal: Signal) -> Readings:
        every = list(each_series(samples, signal))
        time_ns = np.concatenate([np.empty(0, dtype=np.int64), *(each.time_ns[1:] for each in every)])
        return time_ns, np.concatenate([np.empty(0), *(increase(each.values) for each in every)])

    def step(column: str) -> Trend | None:
        time_ns, values = steps["start_ns"].fill_null(0).to_numpy(), floats(steps[column])
        replicas = steps.select(["replica"]).to_pandas(strings_to_categorical=True).groupby("replica").indices
        every = {name: (time_ns[own], values[own]) for name, own in replicas.items()}
        return _highest(every, buckets, "steps")

    def request(column: str) -> Readings:
        values = floats(traffic.table[column]) if column in traffic.table.column_names else np.nan
        timed = ~np.isnan(traffic.arrival)
        return traffic.arrival[timed].astype(np.int64) + traffic.origin_ns, np.broadcast_to(
            values, len(traffic)
        )[timed]

    arrivals_ns, cached = request("cached_tokens")
    prompts = arrivals_ns, np.where(np.isnan(cached), np.nan, request("prompt_tokens")[1])
    found = {
        Track.KV_USAGE: gauge(Signal.KV_USAGE) or step("kv_usage"),
        Track.PREEMPTIONS: _summed(counter(Signal.PREEMPTIONS), buckets, "samples")
        or _summed(request("preemptions"), buckets, "requests"),
        Track.GPU_MEMORY: gauge(Signal.GPU_MEMORY_USED),
        Track.ALLOCATOR_PEAK: gauge(Signal.GPU_ALLOCATOR_PEAK),
        Track.PROCESS_MEMORY: gauge(Signal.PROCESS_MEMORY),
        Track.OTHERS_MEMORY: gauge(Signal.GPU_MEMORY_OTHERS),
        Track.UTILIZATION: gauge(Signal.GPU_UTILIZATION),
        Track.THROTTLED: gauge(Signal.GPU_THROTTLE_REASONS, _is_throttled),
        Track.BATCH_SIZE: step("members") or gauge(Signal.RUNNING),
        Track.WAITING: gauge(Signal.WAITING) or step("waiting"),  # its peak is then the watermark
        Track.IN_FLIGHT: _in_flight(traffic, buckets),
        Track.PREFIX_HIT_RATE: _summed(
            counter(Signal.PREFIX_HITS), buckets, "samples", counter(Signal.PREFIX_QUERIES)
        )
        or gauge(Signal.PREFIX_HIT_RATE)
        or _summed((arrivals_ns, cached), buckets, "requests", prompts),
        Track.FAILED: _summed(counter(Signal.FAILED), buckets, "samples"),
        Track.DROPPED: _summed(counter(Signal.PROBE_DROPPED), buckets, "samples"),
    }
    return {track: trend for track, trend in found.items() if trend is not None}


def _named(every: Sequence[Series]) -> dict[str, Series]:
    """By replica if that tells them apart, and else also by the labels in which they differ."""
    if len({each.replica for each in every} - {None}) == len(every):
        return {str(each.replica): each for each in every}
    parts = [[each.replica or "", *(each.label or "").split(",")] for each in every]
    shared = set.intersection(*map(set, parts))
    names = (" ".join(part for part in own if part and part not in shared) for own in parts)
    return dict(zip(names, every, strict=True))


def _is_throttled(reasons: Floats) -> Floats:
    return (np.nan_to_num(reasons).astype(np.int64) & _THROTTLED > 0).astype(np.float64)


def _highest(every: Mapping[str, Readings], buckets: Buckets, source: str) -> Trend | None:
    columns = {name: _reduced(np.maximum, buckets, *readings) for name, readings in every.items()}
    return _trend(columns, buckets, source, sum(len(values) for _, values in every.values()))


def _summed(readings: Readings, buckets: Buckets, source: str, whole: Readings | None = None) -> Trend | None:
    """Each bucket's sum, or its share of that of `whole`."""
    sums = _reduced(np.add, buckets, *readings)
    if whole:
        totals = _reduced(np.add, buckets, *whole)
        sums /= np.where(totals > 0, totals, np.nan)
    return _trend({"": sums}, buckets, source, len(readings[1]))


def _in_flight(traffic: Traffic, buckets: Buckets) -> Trend | None:
    """The mean over each bucket of the requests that have arrived, less that of those that have ended."""

    def passed(position: Floats) -> Floats:
        position = np.maximum(position[position < buckets.count], 0)
        bucket = position.astype(np.int64)
        return np.cumsum(buckets.sums(bucket)) - buckets.sums(bucket, position - bucket)

    if not (placed := ~np.isnan(traffic.arrival + traffic.e2e)).any():
        return None
    start = (traffic.arrival[placed] + (traffic.origin_ns - buckets.start_ns)) / buckets.width_ns
    mean = passed(start) - passed(start + traffic.e2e[placed] / buckets.width_ns)
    return _trend({"": np.maximum(mean, 0)}, buckets, "requests", int(placed.sum()))


def _trend(columns: dict[str, Floats], buckets: Buckets, source: str, readings: int) -> Trend | None:
    frame = pd.DataFrame(columns, index=buckets.times).dropna(axis=1, how="all")
    if frame.empty:
        return None
    highest = frame.max().nlargest(MOST_SERIES).index.sort_values()
    return Trend(frame[highest], frame.shape[1], source, readings)


def _reduced(how: np.ufunc, buckets: Buckets, time_ns: Ints, values: Floats) -> Floats:
    """Unknown for a bucket without a reading."""
    bucket = (time_ns - buckets.start_ns) // buckets.width_ns
    kept = (bucket >= 0) & (bucket < buckets.count) & ~np.isnan(values)
    result = np.zeros(buckets.count)
    how.at(result, bucket[kept], values[kept])
    return np.where(buckets.sums(bucket[kept]) > 0, result, np.nan)
