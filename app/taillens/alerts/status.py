"""What the alerts show to people and to receivers. Field names are the JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass

from taillens_diagnosis.alerts.rules import Kind, Severity
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.compare.results import Origin
from taillens_diagnosis.core.causes import Cause


@dataclass(frozen=True)
class Explanation:
    figures: tuple[str, ...] = ()
    cause: Cause | None = None
    origin: Origin | None = None
    why: str | None = None
    culprits: tuple[str, ...] = ()
    remedy: str | None = None


@dataclass(frozen=True)
class Notice:
    """The notification of one incident."""

    incident: str
    rule: str
    kind: Kind
    severity: Severity
    run: str
    labels: Mapping[str, str]
    started_ns: int
    summary: str
    also: tuple[str, ...]  # the other alerts that fired with it
    explanation: Explanation
    query: Mapping[str, str]  # the dashboard's parameters for its window
    link: str | None
    resolved_ns: int | None = None
    ending: str | None = None

    def matchable(self) -> dict[str, str]:
        return {"rule": self.rule, "severity": self.severity.value, **self.labels}


@dataclass(frozen=True)
class Entry:
    """An alert in one state, from `time_ns` on."""

    time_ns: int
    state: State
    rule: str
    severity: Severity
    labels: Mapping[str, str]
    summary: str
    silenced: bool
    notice: Notice | None  # of its incident, once it has fired


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: Mapping[str, str]
    until_ns: int
    comment: str

    def covers(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(name) == value for name, value in self.matchers.items())


@dataclass(frozen=True)
class RuleStatus:
    name: str
    kind: Kind
    severity: Severity
    by: tuple[str, ...]
    description: str
    state: str  # ok, pending, firing or unknown
    note: str | None


@dataclass(frozen=True)
class ReceiverStatus:
    name: str
    kind: str | None
    waiting: int
    problem: str | None


@dataclass(frozen=True)
class Delivery:
    receiver: str
    problem: str | None


@dataclass(frozen=True)
class Status:
    evaluated_ns: int | None  # the latest pass
    problem: str | None  # why the rules are not being evaluated
    rules: tuple[RuleStatus, ...]
    alerts: tuple[Entry, ...]
    history: tuple[Entry, ...]  # the latest first
    silences: tuple[Silence, ...]
    receivers: tuple[ReceiverStatus, ...]
