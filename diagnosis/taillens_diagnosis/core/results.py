"""The answers, as the CLI, dashboard and API show them. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from taillens_data.tables import Boundary
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds, Sampling, Scraped
from taillens_diagnosis.core.slo import Metric


class Evidence(StrEnum):
    RECORDED = "recorded"
    INFERRED = "inferred"
    SAMPLED = "sampled"
    METRICS = "metrics"
    CLIENT_ONLY = "client only"


@dataclass(frozen=True)
class Period:
    start_ns: int | None
    end_ns: int | None
    duration_s: float | None


@dataclass(frozen=True)
class Counts:
    completed: int | None  # None from gauges alone
    failed: int | None  # cancelled and refused ones too; None when the source cannot see failures
    skipped: int = 0
    outcomes: Mapping[str, int] = field(default_factory=dict)
    with_phase: Mapping[str, int] = field(default_factory=dict)  # completed requests that report each phase
    failed_in_scrapes: int | None = None  # by the engines' counters, which may miss clients' aborts

    @property
    def failed_share(self) -> float:
        """0 where it is unknown."""
        return (
            self.failed / (self.failed + self.completed) if self.failed and self.completed is not None else 0
        )


@dataclass(frozen=True)
class Distribution:
    count: int
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Metrics:
    e2e_ms: Distribution | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    itl_ms: Distribution | None
    worst_gap_ms: Distribution | None


@dataclass(frozen=True)
class Throughput:
    """Of completed requests, for the whole system, over the period."""

    requests_per_s: float
    output_tokens_per_s: float | None
    all_tokens_per_s: float | None


@dataclass(frozen=True)
class Goodput:
    slo: str
    met: int
    judged: int  # failed requests included; those lacking a bounded metric are not
    attainment: float
    target: float
    requests_per_s: float | None


@dataclass(frozen=True)
class Split:
    """The mean of a group of requests. `phases_ms` and `causes_ms` each add up to `mean_ms`."""

    metric: Metric
    percentile: float
    value_ms: float
    count: int
    mean_ms: float
    phases_ms: Mapping[str, float | None]
    causes_ms: Mapping[Cause, float]


@dataclass(frozen=True)
class Watermark:
    peak: float
    time_ns: int
    capacity: float | None
    count: int


@dataclass(frozen=True)
class ClientSide:
    """The same requests as the client saw them."""

    metrics: Metrics
    joined: int
    unseen_ttft_ms: Distribution | None  # the client's TTFT less the server's
    unseen_e2e_ms: Distribution | None
    unreported: tuple[str, ...]  # ids that the client sent and the server has no span for


@dataclass(frozen=True)
class GatewaySide:
    """The same requests as their gateway saw them, with those that it never passed on."""

    calls: int
    failed: int
    failed_by_status: Mapping[str, int]  # HTTP's, or "error"; the most frequent first
    e2e_ms: Distribution | None
    held_ms: Distribution | None  # the gateway's E2E less the server's, so their clocks need not agree
    tail_mean_ms: float | None  # of the requests that were slowest at the gateway
    tail_held_ms: float | None  # the part of that which they were held


@dataclass(frozen=True)
class Outside:
    """A caller waited far longer than the server knew."""

    caller: str  # "client" or "gateway"
    metric: Metric
    tail_mean_ms: float  # of the requests that were slowest at the caller
    tail_held_ms: float  # the part of that which the server did not see
    ratio: float  # the caller's percentile over the server's
    limit: int | None  # the requests that something before the engine lets through at a time
    limit_per_replica: bool


@dataclass(frozen=True)
class Bursts:
    """A stream's chunks reach the client several at a time."""

    chunks: int  # in the usual burst
    every_ms: float | None  # None if a whole answer comes in one
    held_back: bool  # by a timer or a buffer; speculative decoding makes small bursts of uneven size


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What needs no model of the engine. From scrapes alone, what needs requests is None."""

    boundary: Boundary = Boundary.SERVER
    period: Period
    requests: Counts
    metrics: Metrics = Metrics(None, None, None, None, None)
    throughput: Throughput | None
    goodput: Goodput | None = None
    tail: Split | None
    typical: Split | None
    watermarks: Mapping[str, Watermark]
    client: ClientSide | None = None
    gateway: GatewaySide | None = None
    outside: Outside | None = None
    bursts: Bursts | None = None
    conditions: Mapping[str, str]
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Summary(Measurements):
    """Of a window that has requests."""

    tail: Split
    typical: Split


@dataclass(frozen=True)
class Finding:
    text: str
    cause: Cause
    fault: bool
    evidence: Evidence
    record_next: str | None
    metric: Metric = Metric.E2E  # the latency that the text is about
    replicas: tuple[str, ...] = ()  # those that hold the fault; empty if it is the whole fleet's
    start_ns: int | None = None  # of the incident that it is about, if it is about one
    end_ns: int | None = None


@dataclass(frozen=True)
class Effect:
    requests: str  # "all", "short" or "long"
    metric: str  # a key of `Metrics`
    before_ms: float
    after_ms: float


@dataclass(frozen=True)
class Gain:
    """Predicted, at the chosen percentile. `before_ms` is the whole selection's, for `metric`."""

    changes: Mapping[str, str]  # as `taillens whatif --set` takes them
    requests: int  # replayed; of a large run, the interval with most of the tail
    before_ms: float
    after_ms: float
    better: tuple[Effect, ...]  # the largest first
    worse: tuple[Effect, ...]
    metric: Metric = Metric.E2E
    attainment_before: float | None = None  # None without an SLO
    attainment_after: float | None = None
    answers_cut: float = 0.0  # the share of them that it makes shorter
    prompts_cut: float = 0.0


@dataclass(frozen=True)
class Remedy:
    cause: Cause
    action: str
    flag: str | None  # for the engine at hand
    cost: str
    gain: Gain | None = None


@dataclass(frozen=True)
class MixedBatch:
    """An interval on one replica in which long requests delayed short ones."""

    evidence: Evidence
    kind: str  # "prefill" or "static"
    replica: str
    start_ns: int
    end_ns: int
    long: tuple[str, ...]
    short: tuple[str, ...]  # worst first
    delays_ms: tuple[float, ...]  # of each short request
    delay_ms: float
    longest_prompt_tokens: int
    longest_output_tokens: int
    idle_share: float | None  # of a static batch's slots


@dataclass(frozen=True)
class CulpritGroup:
    """The delay caused by the requests that share one value of an attribute."""

    attribute: str
    value: str
    culprits: int
    delay_ms: float
    share_of_delay: float
    share_of_requests: float

    @property
    def excess(self) -> float:
        """How much more of the delay it caused than its number of requests would."""
        return self.share_of_delay - self.share_of_requests


@dataclass(frozen=True)
class Incident:
    """An interval with one cause, on some replicas."""

    start_ns: int
    end_ns: int
    cause: Cause
    replicas: tuple[str, ...]  # worst first
    requests: int | None  # that it delayed noticeably; None from gauges alone
    lost_ms: float  # to this cause, summed over the requests
    text: str
    culprits: tuple[CulpritGroup, ...] = ()


@dataclass(frozen=True)
class FleetRow:
    """One replica against its peers."""

    replica: str
    peer_group: str  # the model, role and hardware that its peers share, as far as they are known
    peers: int  # the others in that group
    requests: int | None  # this and the next are None from gauges alone
    load_share: float | None = None  # of its group's requests
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    e2e_p99_ms: float | None = None
    attainment: float | None = None  # None without an SLO
    slower: float | None = None  # how many times as long as its peers it takes for the same work
    fault: Cause | None = None  # its leading one, if any is material
    fault_share: float = 0.0  # of its requests' time, lost to all faults
    # From scrapes, which give exact means but no exact percentiles.
    mean_ttft_ms: float | None = None
    mean_itl_ms: float | None = None
    pool: str | None = None  # "prefill" or "decode", in a disaggregated deployment


@dataclass(frozen=True)
class FleetHeatMap:
    """Each grid has a row for each of `Fleet.rows`, and a column for each bucket of arrivals."""

    start_ns: int
    bucket_ns: int
    requests: tuple[tuple[int, ...], ...]
    fault_share: tuple[tuple[float | None, ...], ...]  # None where no request arrived
    ttft_p95_ms: tuple[tuple[float | None, ...], ...]  # a cell has too few requests for a P99
    tpot_p95_ms: tuple[tuple[float | None, ...], ...]
    e2e_p95_ms: tuple[tuple[float | None, ...], ...]


@dataclass(frozen=True)
class Fleet:
    rows: tuple[FleetRow, ...]  # worst first
    heat_map: FleetHeatMap | None  # None where requests have no start times


@dataclass(frozen=True)
class Tenant:
    """The requests that share one value of the attribute `Diagnosis.group_by`. Times are sums over them."""

    value: str | None  # None for the requests without the attribute
    values: int  # 1, but for the last row of a long list, which holds all the rest and has no `value`
    requests: int  # selected; 0 for a tenant that is listed only because it delayed them
    failed: int
    e2e_ms: Distribution | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    attainment: float | None
    # These are None where the engine has no model. A share is of the sum over all tenants.
    engine_ms: float | None  # its part of the time that the engines were busy
    engine_share: float | None
    delay_caused_ms: float | None  # to any selected request, its own too
    delay_caused_share: float | None
    delay_suffered_ms: float | None  # because of other requests
    delay_suffered_share: float | None
    # Shares of the error budget: by its requests' misses, and by the misses that its requests caused.
    budget_spent: float | None = None
    budget_caused: float | None = None


@dataclass(frozen=True)
class LengthClass:
    prompt: str  # "short" or "long"
    output: str
    count: int
    e2e_ms: Distribution | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    slowdown: Distribution | None  # E2E over what the request would take alone


@dataclass(frozen=True)
class Disruption:
    start_ns: int
    end_ns: int
    slower: float | None  # how many times longer steps took than usual; None in a stall


@dataclass(frozen=True)
class SettingChange:
    setting: str
    time_ns: int  # the first arrival after it


@dataclass(frozen=True)
class ReplicaModel:
    """How one replica was modelled, and how well. A long run has one for each interval of arrivals."""

    replica: str
    start_ns: int | None
    end_ns: int | None
    evidence: Evidence
    requests: int
    long_prompt_tokens: int | None
    long_output_tokens: int | None
    fit_error: float | None  # median error of a request's modelled time in the engine, as a share of it
    costs_ms: Mapping[str, float]
    settings: Mapping[str, str]
    stalls: tuple[Disruption, ...]
    slow_steps: tuple[Disruption, ...]
    scheduler: str | None  # the policy that forms its steps
    tokens_per_step: float | None  # of a decoding request, with speculative decoding
    cache_hit_rate: float | None  # of the prompt tokens; None where nothing shows a hit
    cache_hits_inferred: bool  # from prefill times, since the spans do not count them
    changed: SettingChange | None  # at its start; the interval before has a model of its own
    slower_than_peers: float | None = None  # times as long for the same work throughout, if that is a fault
    times_even_load: float | None = None  # its traffic while it was hot, over an even share
    steps_with: tuple[str, ...] = ()  # the peers whose long prefills it waits for
    frontend_pauses: tuple[Disruption, ...] = ()  # in which the API server passed nothing on, either way


@dataclass(frozen=True)
class Day:
    """From midnight in the zone asked for. What histograms only bound is None, and is in `bounds`."""

    start_ns: int
    requests: int
    replica_s: float  # for which the replicas were seen serving, summed
    attainment: float | None = None
    e2e_p99_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    e2e_mean_ms: float | None = None
    ttft_mean_ms: float | None = None
    tpot_mean_ms: float | None = None
    prompt_tokens: float | None = None  # this and the next two are of the mean request
    cached_tokens: float | None = None
    output_tokens: float | None = None
    bounds: Mapping[str, Bounds] = field(default_factory=dict)


@dataclass(frozen=True)
class Trend:
    text: str
    metric: Metric
    ratio: float  # of that latency, on the later days to the earlier ones
    drift: bool = False  # a lasting rise, which is neither the weekly cycle nor chance
    cause: Cause | None = None  # this and the next are None without a drift
    lost_ms: float | None = None  # summed over the requests


@dataclass(frozen=True)
class ErrorBudget:
    """The misses that the SLO's target allows in the window. A share of it exceeds 1 if it is overspent."""

    allowed: float  # requests
    spent: float  # from histograms, at least
    spent_at_most: float
    left: float  # at least; negative if it may be overspent
    spent_by_cause: Mapping[str, float]  # with "failed"; they add up to `spent`, and the largest is first


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Measurements):
    """From every span, a sample of them, or scrapes alone. What the evidence cannot show is None or empty."""

    finding: Finding
    remedies: tuple[Remedy, ...]
    mixed_batches: tuple[MixedBatch, ...] = ()  # worst first
    culprits: tuple[CulpritGroup, ...] = ()
    group_by: str | None = None  # the attribute that `tenants` are the values of
    tenants: tuple[Tenant, ...] = ()  # the one that used most engine time first
    long_prompt_tokens: int | None = None  # above which a request is in a long class
    long_output_tokens: int | None = None
    classes: tuple[LengthClass, ...] = ()
    replicas: tuple[ReplicaModel, ...] = ()
    incidents: tuple[Incident, ...] = ()  # worst first
    days: tuple[Day, ...] = ()  # of a window of several
    trend: Trend | None = None
    error_budget: ErrorBudget | None = None  # None without an SLO, or with a target of 100%
    fleet: Fleet | None = None  # None with one replica
    sampling: Sampling | None = None  # None where every request has its span
    scraped: Scraped | None = None  # where there are no requests, or they got no model
