"""What a person can ask of the alerts, on a page or from a command, with or without a running server."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from taillens.alerts import notifier
from taillens.alerts.status import (
    ACCEPT_ASKED,
    Delivery,
    ReceiverStatus,
    Record,
    RuleStatus,
    Status,
    read_deliveries,
    records_of,
)
from taillens.base.times import SECOND
from taillens.query.access import open_store, require_store
from taillens.query.rpc import Client
from taillens_data.errors import InputError
from taillens_data.markers import ACCEPTED, add_marker
from taillens_data.store import Store
from taillens_data.store import alerts as tables
from taillens_data.store.alerts import Silence
from taillens_diagnosis.alerts.rules import LABELS, Rule, Severity
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import Lengths

if TYPE_CHECKING:
    from taillens.alerts.evaluator import Evaluator

MATCHABLE = ("rule", "severity", *LABELS, "source", "device", "seen_in", "component")
MOST_HISTORY = 200
_MOST_SILENCE_S = 366 * 86400
_MOST_COMMENT = 500
_SAME_SILENCE_NS = 10 * SECOND  # two that end so close together are one, asked for twice
_CHOICES: dict[str, Sequence[str]] = {
    "severity": list(Severity),
    "length": list(Lengths),
    "seen_in": ["metrics"],
}
_NO_SERVER = "No server is evaluating the rules on this store."


class AlertService:
    def __init__(
        self, store: Store, evaluator: "Evaluator | None" = None, why_none: str = _NO_SERVER
    ) -> None:
        self._database, self.evaluator, self._why_none = store.database, evaluator, why_none

    def status(self) -> Status:
        evaluator = self.evaluator
        with self._database.reading() as cursor:
            active = records_of(tables.active(cursor))
            past = records_of(tables.history(cursor, 0, MOST_HISTORY, *State))
            deliveries = read_deliveries(cursor)
            silences, backlog = tables.silences(cursor, time.time_ns()), tables.backlog(cursor)
        receivers = {name: ReceiverStatus(name, None, *waiting) for name, waiting in backlog.items()}
        for each in evaluator.notifiers if evaluator else ():
            name = each.receiver.label
            receivers[name] = ReceiverStatus(name, each.receiver.kind, len(each.waiting), each.problem)
            deliveries += each.deliveries  # also those that a full disk kept out of the store
        # An incident that outlasted its silence was told after its first line of history was written.
        told = {None, *(record.incident for record in (*active, *past) if record.told)}
        return Status(
            evaluator.evaluated_ns if evaluator else None,
            evaluator.problem if evaluator else self._why_none,
            tuple(_rule_status(rule, active, evaluator) for rule in evaluator.rules) if evaluator else (),
            tuple(record.entry(record.silenced(silences)) for record in active),
            tuple(record.entry(record.incident not in told) for record in past),
            tuple(silences),
            tuple(receivers.values()),
            tuple(sorted(dict.fromkeys(deliveries), key=lambda each: -each.time_ns)),
        )

    def labels(self) -> list[str]:
        """Those that a silence can match, with the attributes that rules filter or split by."""
        rules = self.evaluator.rules if self.evaluator else ()
        named = {name for rule in rules for name in (*rule.labels, *dict(rule.where))}
        with self._database.reading() as cursor:
            named |= {name for record in records_of(tables.active(cursor)) for name in record.labels()}
        return [*MATCHABLE, *sorted(named - set(MATCHABLE))]

    def silence(self, matchers: Mapping[str, str], seconds: float, comment: str = "") -> Silence:
        """With no matchers, it silences everything. Alerts go on being evaluated and recorded."""
        if unknown := sorted(matchers.keys() - set(labels := self.labels())):
            raise InputError(f"Alerts have no label {unknown[0]!r}; choose from {', '.join(labels)}.")
        choices = _CHOICES | ({"rule": [r.name for r in self.evaluator.rules]} if self.evaluator else {})
        matchers = {name: _chosen(name, value.strip(), choices.get(name)) for name, value in matchers.items()}
        if not 0 < seconds <= _MOST_SILENCE_S:
            raise InputError("A silence must last more than no time, and at most a year; write it like 2h.")
        if len(comment) > _MOST_COMMENT:
            raise InputError(f"A silence's comment can have at most {_MOST_COMMENT} characters; shorten it.")
        silence = Silence(
            secrets.token_hex(4), dict(matchers), time.time_ns() + round(seconds * SECOND), comment
        )
        with self._database.writing() as cursor:
            for each in tables.silences(cursor, silence.until_ns - _SAME_SILENCE_NS):
                if (each.matchers, each.comment) == (matchers, comment) and each.until_ns <= silence.until_ns:
                    return each
            tables.add_silence(cursor, silence)
        return silence

    def end_silence(self, silence_id: str) -> None:
        with self._database.writing() as cursor:
            if not tables.end_silence(cursor, silence_id):
                raise InputError(
                    f"There is no silence {silence_id!r}; `taillens alerts list` shows their ids."
                )

    def accept(self, incident: str) -> None:
        """Takes what a rolling baseline alerts on as the new normal, at the next pass."""
        with self._database.writing() as cursor:
            own = [record for record in records_of(tables.active(cursor)) if record.incident == incident]
            if not own:
                raise InputError(f"No incident {incident!r} is open; `taillens alerts list` shows their ids.")
            if not any(record.can_accept for record in own):
                raise InputError(
                    f"Incident {incident} rests on no rolling baseline; silence it, or change its rule."
                )
            tables.add_history(cursor, [tables.Row(incident, ACCEPT_ASKED, time.time_ns(), "null")])
            # Otherwise diagnoses would go on comparing the engine with its earlier speed.
            if (notice := own[0].notice) and notice.explanation.cause is Cause.SLOW_STEPS:
                add_marker(cursor, notice.run, ACCEPTED, None)

    def send_test(self, name: str | None = None) -> list[Delivery]:
        """To the named receiver, or else to all."""
        if self.evaluator is None:
            raise InputError(f"{self._why_none} Give the file that names the receivers, with --config.")
        notifiers = [each for each in self.evaluator.notifiers if name in (None, each.receiver.label)]
        deliveries = notifier.send_test([each.receiver for each in notifiers], self.evaluator.url)
        for each, delivery in zip(notifiers, deliveries, strict=True):
            each.record(delivery)
        return deliveries


@contextmanager
def open_alerts(folder: Path, *, write: bool = False) -> Iterator[AlertService]:
    with open_store(require_store(folder), write=write) as store:
        if isinstance(store, Store):
            yield AlertService(store)
        else:
            with closing(Client(AlertService, cast(Client, store).address, folder)) as client:
                yield cast(AlertService, client)


def _chosen(label: str, value: str, choices: Sequence[str] | None) -> str:
    """A silence that could never match is refused. Notices write "Warning", so case does not count."""
    if choices is None or value in choices:
        return value
    for choice in choices:
        if choice.lower() == value.lower():
            return str(choice)
    raise InputError(f"There is no {label} {value!r}; choose from {', '.join(choices)}.")


def _rule_status(rule: Rule, active: list[Record], evaluator: "Evaluator") -> RuleStatus:
    states = {record.alert.state for record in active if record.alert.rule == rule.name}
    note = evaluator.rule_engine.notes.get(rule.name, "It waits for the next evaluation.")
    otherwise = "unknown" if note or evaluator.problem else "ok"
    state = next((each.value for each in (State.FIRING, State.PENDING) if each in states), otherwise)
    note = evaluator.pin_problems.get(rule.name, note)
    by = (*rule.by, *filter(None, [rule.group_by]))
    return RuleStatus(rule.name, rule.kind, rule.severity, by, rule.describe(), state, note)
