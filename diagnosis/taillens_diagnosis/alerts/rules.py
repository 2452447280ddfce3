"""Rules are data: what to watch, over how long, and how much is too much."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Metric, Slo

SHORTEST_S = 60  # of traffic that is judged or compared: briefer trouble is a burst
LABELS = ("model", "replica", "class", "length")
SEEN_IN_METRICS = ("seen_in", "metrics")  # in the scope of an alert that rests on scrapes
NO_VALUE = "(none)"  # stands for a label that requests lack, where they must be told from the others

# Which requests, or which device, an alert is about: sorted pairs of a label and its value.
Scope = tuple[tuple[str, str], ...]


class Kind(StrEnum):
    REGRESSION = "regression"
    SLO_BURN = "slo_burn"
    MIXED_BATCH = "mixed_batch"
    KV_CACHE = "kv_cache"
    GPU_MEMORY = "gpu_memory"
    ERRORS = "errors"
    SILENT = "silent"
    BAD_REPLICA = "bad_replica"
    STALLS = "stalls"
    CLOCK_SKEW = "clock_skew"
    SCRAPED_FAULT = "scraped_fault"
    STORAGE = "storage"
    PROMETHEUS = "prometheus"


class Component(StrEnum):
    """A part of taillens that can fail while the engines are well."""

    STORE = "store"
    ARCHIVE = "archive"
    LIMITS = "limits"
    PROMETHEUS = "prometheus"


# The kinds that watch the server itself, and what each watches.
SELF_CHECKS = {
    Kind.STORAGE: (Component.STORE, Component.ARCHIVE, Component.LIMITS),
    Kind.PROMETHEUS: (Component.PROMETHEUS,),
}
LEARNING = (Kind.REGRESSION, Kind.MIXED_BATCH)  # the kinds that have a baseline
GAUGES = (Kind.KV_CACHE, Kind.GPU_MEMORY)
DIAGNOSING = (Kind.BAD_REPLICA, Kind.STALLS)  # the kinds that read a diagnosis
OF_SCRAPES = (Kind.SCRAPED_FAULT, Kind.REGRESSION, Kind.SLO_BURN)  # the kinds that can do without spans
# While these fire, latencies are not normal.
SLOWING = (*LEARNING, *DIAGNOSING, Kind.SLO_BURN, Kind.KV_CACHE, Kind.SCRAPED_FAULT)


class Severity(StrEnum):
    WARNING = "warning"
    CRITICAL = "critical"

    def at_least(self, other: "Severity") -> bool:
        return self is Severity.CRITICAL or other is Severity.WARNING


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    above: float = 0.0  # a share; for slo_burn, a multiple of the rate that the target allows
    by: tuple[str, ...] = ("model",)
    match: Mapping[str, str] = field(default_factory=dict)
    severity: Severity = Severity.WARNING
    window_s: float = 60.0
    long_window_s: float = 600.0
    for_s: float = 0.0  # pending for so long before it fires
    clear_s: float = 120.0  # calm for so long before it resolves
    metrics: tuple[Metric, ...] = tuple(Metric)
    baseline: str | None = None  # a stored run; None is rolling
    baseline_s: float = 3600.0
    slo: Slo | None = None
    where: tuple[tuple[str, str], ...] = ()  # attributes that a request must have, with any value given
    group_by: str | None = None  # an attribute to split by, beside `by`

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(sorted({*self.by, *self.match, *filter(None, [self.group_by])}))

    @property
    def attributes(self) -> set[str]:
        """Those of a request that it reads."""
        named = (CLASS_ATTRIBUTE, self.group_by, self.slo and self.slo.by, *dict(self.where))
        return {name for name in named if name}

    def scope_of(self, labels: Mapping[str, str]) -> Scope:
        """A filter's attributes are labels too, so that notices show them and silences can match them."""
        wanted = {key: ",".join(value for name, value in self.where if name == key) for key, _ in self.where}
        return tuple(sorted({**wanted, **labels}.items()))

    def where_of(self, scope: Scope) -> tuple[tuple[str, str], ...]:
        """The attributes that select an alert's requests."""
        own = [pair for pair in scope if pair[0] in self.labels and pair[0] in self.attributes]
        return tuple(sorted([*own, *(pair for pair in self.where if pair[0] not in dict(own))]))

    def lacking(self, scope: Scope) -> list[str]:
        """The labels that it splits by, and that an alert's requests do not have. Metrics have fewer."""
        named = dict(scope)
        return [label for label in self.labels if label not in (*named, "replica") and "seen_in" not in named]

    def reads_scrapes(self, scope: Scope) -> bool:
        """Whether it judges this scope by a round's diagnosis of the scrapes."""
        return self.kind in OF_SCRAPES and SEEN_IN_METRICS in scope

    def covers(self, scope: Scope) -> bool:
        labels = dict(scope)
        matches = all(labels.get(name) == value for name, value in self.match.items())
        return matches and all(name in labels for name, _ in self.where)

    def describe(self) -> str:
        window, long = _span(self.window_s), _span(self.long_window_s)
        against = f"run {self.baseline!r}" if self.baseline else f"the last calm {_span(self.baseline_s)}"
        return {
            Kind.REGRESSION: f"A percentile is {self.above:.0%} above {against}, over {window} or {long}.",
            Kind.SLO_BURN: f"The SLO is missed {self.above:g} times too often, over {window} and {long}.",
            Kind.MIXED_BATCH: f"Short requests spend {self.above:.0%} of {window} behind long ones.",
            Kind.KV_CACHE: f"The KV cache is {self.above:.0%} full for most of {window}.",
            Kind.GPU_MEMORY: f"GPU memory is {self.above:.0%} full for most of {window}.",
            Kind.ERRORS: f"Over {self.above:.0%} of requests fail in {window}.",
            Kind.SILENT: f"A source that was reporting has sent nothing for {window} or more.",
            Kind.BAD_REPLICA: f"A replica's requests lose {self.above:.0%} more time than its peers'.",
            Kind.STALLS: f"An engine with work stands still three times within {long}.",
            Kind.CLOCK_SKEW: "A sender's clock is a minute ahead, or its spans are ten minutes old.",
            Kind.SCRAPED_FAULT: f"By its metrics, a replica loses {self.above:.0%} of its time to a fault.",
            Kind.STORAGE: "This server cannot store all that it is sent, or cannot use its archive.",
            Kind.PROMETHEUS: "The Prometheus that this server follows fails, or gives partial replies.",
        }[self.kind] + "".join(f" Only {name}={value}." for name, value in self.scope_of({}))


_BY_REPLICA = ("replica",)
DEFAULTS: Mapping[Kind, Rule] = {
    rule.kind: rule
    for rule in (
        Rule("regression", Kind.REGRESSION, 0.3, for_s=20),
        Rule("slo_burn", Kind.SLO_BURN, 4, long_window_s=900),
        Rule("mixed_batch", Kind.MIXED_BATCH, 0.15, for_s=20),
        Rule("kv_cache", Kind.KV_CACHE, 0.9, _BY_REPLICA),
        Rule("gpu_memory", Kind.GPU_MEMORY, 0.98, _BY_REPLICA),
        Rule("errors", Kind.ERRORS, 0.05, severity=Severity.CRITICAL, window_s=120),
        Rule("silent", Kind.SILENT, by=_BY_REPLICA, severity=Severity.CRITICAL, window_s=120, clear_s=0),
        Rule("bad_replica", Kind.BAD_REPLICA, 0.1, _BY_REPLICA, window_s=180),
        Rule("stalls", Kind.STALLS, by=_BY_REPLICA, window_s=180, clear_s=0),
        Rule("clock_skew", Kind.CLOCK_SKEW, by=_BY_REPLICA, window_s=120),
        Rule("scraped_fault", Kind.SCRAPED_FAULT, 0.2, _BY_REPLICA, window_s=120),
        Rule("storage", Kind.STORAGE, by=(), severity=Severity.CRITICAL, clear_s=60),
        Rule("prometheus", Kind.PROMETHEUS, by=(), for_s=120, clear_s=60),
    )
}


def overlap(one: Scope, other: Scope) -> bool:
    """No label tells them apart."""
    labels = dict(other)
    return all(labels.get(name, value) == value for name, value in one)


def _span(seconds: float) -> str:
    if seconds % 3600 == 0:
        return f"{seconds / 3600:g} h"
    return f"{seconds / 60:g} min" if seconds % 60 == 0 else f"{seconds:g} s"
