"""What charts over time are drawn from: results computed beforehand, and the name and unit of each track."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from taillens.render import phrases
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Watermark
from taillens_diagnosis.drilldown.tracks import Track, Trend


@dataclass(frozen=True)
class TimeSeries:
    options: AnalysisOptions
    over_time: (
        pd.DataFrame
    )  # the requests' figures for each bucket of arrivals; empty if there are only samples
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
    Track.OTHERS_MEMORY: TrackInfo(
        "Others' GPU memory", "GiB", "Held by other processes on the device.", "the probe"
    ),
    Track.ALLOCATOR_PEAK: TrackInfo(
        "Allocator peak",
        "GiB",
        "The torch allocator's peak since it was last reset, so it holds spikes between samples too.",
        "the probe",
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
RARE = (Track.THROTTLED, Track.DROPPED)  # drawn only if they happened
