"""Alerts as people and receivers see them, and as the store keeps them. Field names are the JSON keys."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from taillens_data.database import Cursor
from taillens_data.store import alerts as tables
from taillens_data.store.alerts import Silence
from taillens_diagnosis.alerts.rules import Kind, Severity
from taillens_diagnosis.alerts.states import Alert, State
from taillens_diagnosis.compare.results import Origin
from taillens_diagnosis.core.causes import Cause

ACCEPT_ASKED = "accepted"  # a line of history by which a user asks the next pass to end an incident
DELIVERY = "delivery"  # a line of history that says what came of sending a notice
MOST_DELIVERIES = 1000  # read back from the history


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
    time_ns: int
    incident: str | None  # None for a trial
    state: State  # that the notice told of

    def row(self) -> tables.Row:
        return tables.Row(self.receiver, DELIVERY, self.time_ns, msgspec.json.encode(self).decode())


@dataclass(frozen=True)
class Status:
    evaluated_ns: int | None  # the latest pass
    problem: str | None  # why the rules are not being evaluated
    rules: tuple[RuleStatus, ...]
    alerts: tuple[Entry, ...]
    history: tuple[Entry, ...]  # the latest first
    silences: tuple[Silence, ...]
    receivers: tuple[ReceiverStatus, ...]
    deliveries: tuple[Delivery, ...]  # the latest first


@dataclass(frozen=True)
class Record:
    """An alert as the store keeps it."""

    alert: Alert
    severity: Severity
    rolling: bool  # its rule learns a baseline from the live run
    notice: Notice | None = None
    told: bool = False  # its notice was sent; the stored rows use this name

    @property
    def incident(self) -> str | None:
        return self.notice.incident if self.notice else None

    @property
    def can_accept(self) -> bool:
        return self.alert.state is State.FIRING and self.rolling

    def labels(self) -> dict[str, str]:
        return {"rule": self.alert.rule, "severity": self.severity.value, **dict(self.alert.scope)}

    def silenced(self, silences: Iterable[Silence]) -> bool:
        return any(silence.covers(self.labels()) for silence in silences)

    def row(self) -> tables.Row:
        key = json.dumps([self.alert.rule, dict(self.alert.scope)])
        return tables.Row(key, self.alert.state, self.alert.since_ns, msgspec.json.encode(self).decode())

    def entry(self, silenced: bool) -> Entry:
        alert = self.alert
        summary = (alert.ending or "Back to normal.") if alert.state is State.RESOLVED else alert.reading.text
        scope = dict(alert.scope)
        return Entry(
            alert.since_ns, alert.state, alert.rule, self.severity, scope, summary, silenced, self.notice
        )


def records_of(rows: Iterable[tables.Row]) -> list[Record]:
    return [msgspec.json.decode(each.detail, type=Record) for each in rows]


def read_deliveries(cursor: Cursor) -> list[Delivery]:
    """The latest first."""
    rows = tables.history(cursor, 0, MOST_DELIVERIES, DELIVERY)
    return [msgspec.json.decode(each.detail, type=Delivery) for each in rows]
