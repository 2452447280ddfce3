"""The figures over time: the name and unit of each track, and their tables."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, Table
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Watermark
from taillens_diagnosis.drilldown.tracks import Track, Trend

_COUNTERS = (Track.PREEMPTIONS, Track.FAILED, Track.DROPPED)
_TITLES = {
    "count": "Completed",
    "failed": "Failed",
    "requests_per_s": "Requests/s",
    "output_tokens_per_s": "Output tokens/s",
    "goodput_per_s": "Goodput/s",
}


@dataclass(frozen=True)
class TimeSeries:
    options: AnalysisOptions
    over_time: pd.DataFrame  # the requests' figures for each bucket of arrivals; empty without requests
    bucket_ns: int
    sees_failures: bool
    trends: Mapping[Track, Trend]
    watermarks: Mapping[str, Watermark]


@dataclass(frozen=True)
class TrackInfo:
    name: str
    unit: str
    meaning: str
    comes_from: str  # what to record to get it

    @property
    def scale(self) -> float:
        return {"GiB": 1 / phrases.GIB, "%": 100}.get(self.unit, 1)


_NVML = "`taillens serve --gpu`, the probe, DCGM or an nvidia-smi log"
_SCRAPE = "`taillens serve --scrape URL` or the probe"
TRACKS: Mapping[Track, TrackInfo] = {
    Track.GPU_MEMORY: TrackInfo(
        "GPU memory",
        "GiB",
        "In use on the device. vLLM reserves most of it at start, so flat is normal.",
        _NVML,
    ),
    Track.OTHERS_MEMORY: TrackInfo("Other processes' GPU memory", "GiB", "On the same device.", "the probe"),
    Track.ALLOCATOR_PEAK: TrackInfo(
        "Allocator peak",
        "GiB",
        "The torch allocator's peak since it was last reset, so it holds spikes between samples too.",
        "the probe",
    ),
    Track.PROCESS_MEMORY: TrackInfo(
        "Process memory", "GiB", "The resident memory of an engine that has no GPU.", "the probe"
    ),
    Track.KV_USAGE: TrackInfo("KV cache", "%", "The share of KV cache blocks in use.", _SCRAPE),
    Track.UTILIZATION: TrackInfo("GPU utilisation", "%", "The share of time in which any kernel ran.", _NVML),
    Track.THROTTLED: TrackInfo("GPU throttled", "1 = yes", "Clocks were cut for power or heat.", "the probe"),
    Track.PREFIX_HIT_RATE: TrackInfo("Prefix hit rate", "%", "Prompt tokens found in the cache.", _SCRAPE),
    Track.PREEMPTIONS: TrackInfo("Preemptions", "count", "Requests evicted for lack of KV blocks.", _SCRAPE),
    Track.BATCH_SIZE: TrackInfo(
        "Batch size", "requests", "Requests running together on one engine.", _SCRAPE
    ),
    Track.WAITING: TrackInfo("Waiting", "requests", "Requests in one engine's queue.", _SCRAPE),
    Track.IN_FLIGHT: TrackInfo(
        "Concurrency",
        "requests",
        "Arrived and not finished, on all replicas shown: each bucket's mean.",
        "spans",
    ),
    Track.FAILED: TrackInfo("Errors", "count", "Failed, cancelled and refused requests.", _SCRAPE),
    Track.DROPPED: TrackInfo(
        "Probe drops", "records", "Lost because the probe's buffer was full.", "the probe"
    ),
}


def requests_table(series: TimeSeries, zone: Zone) -> Table:
    def title(column: str) -> str:
        metric, _, level = column.removesuffix("_ms").upper().partition("_")
        return _TITLES.get(column, f"{level} {metric}, ms")

    table = _table("Over time", series.over_time.rename(columns=title), zone)
    return table if series.sees_failures else table.without(_TITLES["failed"])


def readings_table(series: TimeSeries, zone: Zone) -> Table:
    columns = {}
    for track, trend in series.trends.items():
        info = TRACKS[track]
        for name, values in trend.frame.items():
            columns[f"{info.name}, {info.unit} {name if trend.series > 1 else ''}".strip()] = (
                values * info.scale
            )
    return _table("Readings", pd.DataFrame(columns), zone)


def peaks_table(series: TimeSeries, zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [
            f"{TRACKS[track].name}, {TRACKS[track].unit}",
            None if track in _COUNTERS else round(trend.peak * TRACKS[track].scale, 2),
            round(trend.total) if track in _COUNTERS else None,
            zone.exact(trend.peak_ns)[5:21] if trend.peak else None,
            f"{trend.readings:,} {trend.source}",
            TRACKS[track].meaning,
        ]
        for track, trend in series.trends.items()
    ]
    header = ["Figure", "Highest", "Total", f"Peak near ({zone.label})", "From", "Definition"]
    return Table("Peaks and definitions", header, rows).known()


def _table(title: str, frame: pd.DataFrame, zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [zone.exact(start.value), *(None if pd.isna(value) else round(value, 2) for value in values)]
        for start, *values in frame.itertuples()
    ]
    return Table(title, [f"From ({zone.label})", *frame.columns], rows).known()
