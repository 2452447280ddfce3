"""Pending, firing, resolved."""

from dataclasses import dataclass, replace
from enum import StrEnum

from taillens_diagnosis.alerts.reference import Reference
from taillens_diagnosis.alerts.rules import Rule, Scope
from taillens_diagnosis.alerts.slots import LATE_S
from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.slo import Metric

_NO_DATA = f"There has been too little data to judge for {LATE_S // 60} min."
STAYS = 0.7  # of its threshold: a firing alert stays until it falls below this, so as not to flap
ACCEPTED = "It was accepted as the new normal."

Key = tuple[str, Scope]  # a rule's name, and one of its scopes


class State(StrEnum):
    PENDING = "pending"
    FIRING = "firing"
    RESOLVED = "resolved"


@dataclass(frozen=True)
class Reading:
    """What a rule makes of one scope now. A rule with too little to go on gives None instead."""

    breached: bool
    text: str = ""
    since_ns: int = 0  # the time that was judged
    until_ns: int = 0
    metric: Metric | None = None
    over_long_window: bool = False


CALM = Reading(False)


@dataclass(frozen=True)
class Alert:
    rule: str
    scope: Scope
    state: State
    since_ns: int  # in this state
    reading: Reading  # the latest breach while pending, and then the one that fired it
    breached_ns: int  # when it was last seen breached
    calm_ns: int | None = None  # since when it has been calm
    reference: Reference | None = None  # normal as it was before, kept for as long as the alert lasts
    ending: str | None = None  # why it resolved, if not by recovering

    @property
    def key(self) -> Key:
        return self.rule, self.scope


def advance(
    alert: Alert | None, rule: Rule, scope: Scope, reading: Reading | None, now_ns: int
) -> Alert | None:
    """A lack of data is no recovery. It ends a pending alert, and a firing one if no late span can come."""
    if alert is None or alert.state is not State.FIRING:
        if reading is None or not reading.breached:
            return None
        alert = replace(
            alert or Alert(rule.name, scope, State.PENDING, now_ns, reading, now_ns), reading=reading
        )
        held = now_ns - alert.since_ns >= rule.for_s * SECOND
        return replace(alert, state=State.FIRING, since_ns=now_ns, breached_ns=now_ns) if held else alert
    if reading is None:
        if now_ns - max(alert.breached_ns, alert.calm_ns or 0) >= LATE_S * SECOND:
            return resolved(alert, now_ns, _NO_DATA)
        return alert
    if reading.breached:
        return replace(alert, breached_ns=now_ns, calm_ns=None)
    calm_ns = now_ns if alert.calm_ns is None else alert.calm_ns
    if now_ns - calm_ns >= rule.clear_s * SECOND:
        return resolved(alert, now_ns, reading.text or None)
    return replace(alert, calm_ns=calm_ns)


def resolved(alert: Alert, now_ns: int, ending: str | None) -> Alert:
    return replace(alert, state=State.RESOLVED, since_ns=now_ns, ending=ending)
