"""The answer of a comparison. Field names are the JSON keys. A `change` of 0.25 means 25% more."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import Counts, Goodput, Period, Remedy, Throughput, Watermark
from taillens_diagnosis.core.slo import Metric

LEAST_MS = 1e-3  # stands for a latency of 0, which has no logarithm or ratio


class Verdict(StrEnum):
    REGRESSION = "regression"
    IMPROVEMENT = "improvement"
    TRADE_OFF = "trade_off"
    NO_CHANGE = "no_change"
    INCONCLUSIVE = "inconclusive"


class Origin(StrEnum):
    TRAFFIC = "traffic"
    ENGINE = "engine"


class Outcome(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    SAME = "same"  # within the minimum effect
    UNPROVEN = "unproven"  # beyond it, but not beyond chance


@dataclass(frozen=True)
class Percentile:
    metric: Metric
    percentile: int
    base_ms: float
    candidate_ms: float
    change: float
    # The 95% interval of the change. None where the slow requests are too few, or too bunched, to bound it.
    change_low: float | None
    change_high: float | None
    outcome: Outcome
    fault: Cause | None  # the evidence, where it is a fault that only one side shows

    @property
    def name(self) -> str:
        return f"P{self.percentile} {self.metric.upper()}"


@dataclass(frozen=True)
class HistogramChange:
    """A mean or a stated percentile, whose bounds are equal; or from scrapes, a percentile's bucket."""

    latency: str  # ttft, tpot, itl or e2e
    percentile: int | None  # None for the mean
    base_ms: Bounds
    candidate_ms: Bounds
    outcome: Outcome

    @property
    def name(self) -> str:
        return f"{'mean' if self.percentile is None else f'P{self.percentile}'} {self.latency.upper()}"

    @property
    def change(self) -> float:
        return max(self.candidate_ms.low, LEAST_MS) / max(self.base_ms.low, LEAST_MS) - 1


@dataclass(frozen=True)
class ClassChange:
    length_class: Lengths
    base_count: int
    candidate_count: int
    percentiles: tuple[Percentile, ...]  # those that both sides have enough requests for


@dataclass(frozen=True)
class Proportion:
    """A share of the requests on each side. None where that side cannot tell."""

    base: float | None
    candidate: float | None
    # The 95% interval of the candidate's share less the base's.
    difference_low: float | None
    difference_high: float | None
    outcome: Outcome | None


UNKNOWN = Proportion(None, None, None, None, None)


@dataclass(frozen=True)
class SloAttainment:
    """The share of each side's requests that met the SLO. The bounds are equal where it has its requests."""

    text: str  # as --slo takes it
    target: float
    base: Bounds | None  # None is unknown
    candidate: Bounds | None


@dataclass(frozen=True)
class Figures:
    """What one side shows by itself."""

    label: str
    period: Period
    requests: Counts
    throughput: Throughput | None
    goodput: Goodput | None
    prompt_tokens_per_request: float | None
    output_tokens_per_request: float | None
    watermarks: Mapping[str, Watermark]
    clients: int | None = None  # of a closed loop


@dataclass(frozen=True)
class TailChange:
    """The mean of the slowest 1% on each side. `causes_ms` adds up to the difference."""

    metric: Metric
    base_ms: float
    candidate_ms: float
    causes_ms: Mapping[Cause, float]
    # Of that difference, as far as a replay can tell. None without a model of the base's engine.
    traffic_ms: float | None
    engine_ms: float | None


@dataclass(frozen=True)
class Onset:
    """When a signal of the candidate first rose above anything that the base shows."""

    signal: str
    after_s: float  # since the candidate's start
    time_ns: int
    base: float  # the base's highest
    value: float
    unit: str


@dataclass(frozen=True)
class Condition:
    name: str
    base: str | None  # None is unknown
    candidate: str | None
    differs: bool
    change: float | None = None  # of a measured length or rate
    inferred: bool = False  # from a run's times, on either side; a limit shows only where it is reached


@dataclass(frozen=True)
class Cell:
    """A level of a sweep, or a cell of a grid of conditions."""

    name: str
    verdict: Verdict | None  # None if only one side has it
    summary: str
    next_step: str | None
    base: Figures | None
    candidate: Figures | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What the sides do not know enough for is None or empty."""

    verdict: Verdict
    cause: Cause | None = None
    origin: Origin | None = None
    metric: Metric | None = None  # the one that moved most, which the remedies' gains are of
    summary: str
    origin_reason: str | None = None
    replicas: tuple[str, ...] = ()  # that hold the change, on the slower side; none if it is the fleet's
    paired_requests: int = 0  # that both sides hold, and that are compared each with itself
    opening_burst: int = 0  # the first requests of a closed loop, which the percentiles leave out
    next_step: str = ""
    more_requests: int | None  # on the smaller side, if more would settle it
    min_effect: float
    base: Figures
    candidate: Figures
    percentiles: tuple[Percentile, ...] = ()
    failures: Proportion
    truncated: Proportion = UNKNOWN
    attainment: Proportion
    slo: SloAttainment | None
    long_prompt_tokens: int | None = None
    long_output_tokens: int | None = None
    classes: tuple[ClassChange, ...] = ()
    tails: tuple[TailChange, ...] = ()
    onsets: tuple[Onset, ...] = ()  # earliest first
    remedies: tuple[Remedy, ...] = ()
    conditions: tuple[Condition, ...]
    comparable: bool
    warnings: tuple[str, ...]
    histograms: tuple[HistogramChange, ...] = ()  # in place of `percentiles`, where those cannot be tested
    cells: tuple[Cell, ...] = ()  # of a sweep or a grid
    cell: str | None = None  # the one that all else is of, but the verdict, the summary and the next step
