"""The parts of an answer that come from scrapes, or describe a sample. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from taillens_diagnosis.core.causes import Cause


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float | None  # None above a histogram's last edge


@dataclass(frozen=True)
class HistogramFigures:
    """The mean is exact. A percentile lies somewhere in its bucket."""

    count: int
    mean: float | None
    p50: Bounds | None
    p95: Bounds | None
    p99: Bounds | None


@dataclass(frozen=True)
class Scraped:
    """What the engines' own metrics say of all their requests."""

    interval_s: float | None  # the usual time between scrapes; None with only one
    histograms: Mapping[
        str, HistogramFigures
    ]  # by the keys of `Metrics`, and queue_ms, prefill_ms, decode_ms
    phases_ms: Mapping[str, float]  # of the mean request; they add up to its E2E
    lost_ms: Mapping[Cause, float]  # estimated, and summed over the requests
    slo: str | None
    attainment: Bounds | None


class SamplingKind(StrEnum):
    HEAD = "head"  # chosen at random, so its percentiles are fair
    TAIL = "tail"  # the slow requests are kept more often
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Sampling:
    kind: SamplingKind
    rate: float | None  # the share of the requests that have a span
    basis: str  # of the rate: "stated", "counters", "spans" (they name it), "trace ids" or "none"
