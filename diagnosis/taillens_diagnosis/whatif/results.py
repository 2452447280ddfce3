"""Predictions, as the CLI, dashboard and API show them. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import Distribution, Metrics
from taillens_diagnosis.core.words import count


@dataclass(frozen=True)
class Setting:
    name: str
    value: str  # a limit of 0 is none
    source: str  # "stated", "inferred" from the trace, or "assumed"


@dataclass(frozen=True)
class Estimate(Distribution):
    p99_low: float
    p99_high: float


@dataclass(frozen=True)
class Estimates:
    e2e_ms: Estimate | None
    ttft_ms: Estimate | None
    tpot_ms: Estimate | None
    itl_ms: None  # a replay keeps only each request's worst gap
    worst_gap_ms: Estimate | None


@dataclass(frozen=True)
class Rate:
    observed: float
    predicted: float
    low: float
    high: float


@dataclass(frozen=True)
class Rates:
    requests_per_s: Rate
    output_tokens_per_s: Rate
    goodput_per_s: Rate | None  # with an SLO
    attainment: Rate | None


@dataclass(frozen=True)
class ClassPrediction:
    name: str  # "short", or "long" in prompt or in output
    observed: Metrics
    replayed: Metrics
    predicted: Estimates
    rates: Rates


@dataclass(frozen=True)
class Prediction:
    changes: Mapping[str, str]
    current: tuple[Setting, ...]
    observed: Metrics
    replayed: Metrics  # the run as it was, in the model: how far this is from `observed` is the model's error
    replay_error: Mapping[str, float]  # of each P99, as a share of the observed one
    predicted: Estimates  # with `isolate_prompts_over`, of the requests that stay
    rates: Rates  # of the whole system
    slo: str | None
    classes: tuple[ClassPrediction, ...]
    warnings: tuple[str, ...]
    estimated: bool = False  # `observed` comes from histograms, and is exact only to a bucket


@dataclass(frozen=True)
class Trial:
    """One choice of settings, at the recorded load."""

    changes: Mapping[str, str]
    attainment: float
    capacity_per_s: float  # the highest rate at which attainment holds its target; 0 if none does
    p99_ms: Mapping[str, float]
    max_concurrency: int | None = None  # the clients that then send it, in a closed loop


@dataclass(frozen=True, kw_only=True)
class Level:
    """The whole system under one load: a level of a load test, or a point on a predicted curve."""

    name: str | None = None  # of a measured one: its stage, or its path
    measured: bool
    concurrency: int | None  # the clients of a closed loop
    offered_per_s: float | None  # the arrival rate of an open one, or a closed one's limit
    requests: int | None = None  # measured, or replayed
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    goodput_per_s: float | None = None
    attainment: float | None = None
    attainment_bounds: Bounds | None = None  # in its place, from a summary's percentiles
    meets_slo: bool | None = None  # None without an SLO, or where the figures do not decide
    mean_ms: Mapping[str, float] = field(default_factory=dict)
    p99_ms: Mapping[str, float] = field(default_factory=dict)
    cause: Cause | None = None
    finding: str | None = None  # of a measured one, as `diagnose` words it

    @property
    def load(self) -> str:
        if self.concurrency:
            return count(self.concurrency, "user") + (
                f" at {self.offered_per_s:g}/s" if self.offered_per_s else ""
            )
        return f"{per_second(self.offered_per_s)} offered" if self.offered_per_s else self.name or "no limit"

    @property
    def in_flight(self) -> float | None:
        """The mean number of requests, by Little's law."""
        known = self.requests_per_s and "e2e_ms" in self.mean_ms
        return (self.requests_per_s or 0) * self.mean_ms["e2e_ms"] / 1000 if known else None


@dataclass(frozen=True, kw_only=True)
class Capacity:
    text: str
    details: tuple[str, ...]  # sentences on the next level, the knee, the replicas and the cost
    slo: str | None
    levels: tuple[Level, ...]  # the lightest first
    knee: Level | None  # None where the levels do not show it
    flag: str | None  # that is predicted to move the knee up
    max_concurrency: float | None  # this and the next are of one replica, inside the SLO
    max_requests_per_s: float | None
    at_least: bool  # no higher level is known to miss the SLO
    measured: bool  # otherwise those two are predicted
    replicas: int | None  # for the stated traffic
    cost_per_million_tokens: float | None  # of output, on replicas that run at their capacity
    warnings: tuple[str, ...]


def per_second(requests: float) -> str:
    return f"{float(f'{requests:.3g}'):,g} requests/s"


@dataclass(frozen=True)
class Tuning:
    text: str
    slo: str
    offered_per_s: float
    meets_slo: bool  # the best settings do, at the recorded rate
    current: Trial
    best: Trial  # the current one, unless another is clearly better
    flags: tuple[str, ...]  # that make the best settings on the engine at hand
    replicas: int
    replicas_needed: int | None  # with the best settings; None if no number would do
    current_curve: tuple[Level, ...]
    best_curve: tuple[Level, ...]
    trials: tuple[Trial, ...]  # best first
    prediction: Prediction  # of the best
    warnings: tuple[str, ...]  # the prediction's too
