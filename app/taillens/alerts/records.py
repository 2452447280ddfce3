"""Alerts and silences as the store keeps them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from taillens.alerts.status import Entry, Notice, Silence
from taillens_data.database import Cursor
from taillens_data.store import alerts as tables
from taillens_diagnosis.alerts.rules import Severity
from taillens_diagnosis.alerts.states import Alert, State

ACCEPTED = "accepted"  # a line of history by which a user asks the next pass to end an incident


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

    def entry(self, silenced: bool) -> Entry:
        alert = self.alert
        summary = (alert.ending or "Back to normal.") if alert.state is State.RESOLVED else alert.reading.text
        scope = dict(alert.scope)
        return Entry(
            alert.since_ns, alert.state, alert.rule, self.severity, scope, summary, silenced, self.notice
        )


def row(record: Record) -> tables.Row:
    alert = record.alert
    key = json.dumps([alert.rule, dict(alert.scope)])
    return tables.Row(key, alert.state, alert.since_ns, msgspec.json.encode(record).decode())


def decoded(rows: Iterable[tables.Row]) -> list[Record]:
    return [msgspec.json.decode(each.detail, type=Record) for each in rows if each.state != ACCEPTED]


def silences(cursor: Cursor, now_ns: int) -> list[Silence]:
    found = tables.silences(cursor, now_ns)
    return [Silence(each.id, json.loads(each.matchers), each.until_ns, each.comment) for each in found]
