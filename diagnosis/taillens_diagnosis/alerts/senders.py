"""The rules about senders: one gone silent, and one whose clock is so wrong that other rules miss it."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from taillens_data.window import ClockOffset
from taillens_diagnosis.alerts.gauges import Gauges
from taillens_diagnosis.alerts.reference import LEARNS_IN_S
from taillens_diagnosis.alerts.rules import Component, Rule, Scope
from taillens_diagnosis.alerts.slots import LATE_S, SLOT_S, Reports, Slots, slots_in
from taillens_diagnosis.alerts.states import CALM, Alert, Reading
from taillens_diagnosis.core.arrays import MS, SECOND
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN, MIN_REPEATS
from taillens_diagnosis.core.words import duration

RETIRED_S = 3600  # of silence: no restart takes so long
_RETIRED = Reading(False, "It has been silent for an hour, and is taken to be retired.")
_GAPS = 20  # mean gaps: Poisson traffic pauses for so long once in 500 million requests
_RESTART_WINDOWS = 2.5  # a restart takes minutes to load a model, and is no outage while peers serve
_MOST_AHEAD_S = 60  # its alerts come that much later
_MOST_BEHIND_S = LATE_S - 300  # before the rules stop reading it
_OFF_FOR_S = 15  # one export of old spans is a backlog or an import, not a clock


def usual_pause_s(slots: Slots) -> float:
    """The longest silence that this source's own traffic explains. Infinite for a new source."""
    occupied = slots["number"]
    if slots["requests"].sum() < MIN_FOR_MEDIAN or (span_s := np.ptp(occupied) * SLOT_S) < LEARNS_IN_S:
        return np.inf
    usual_gap_s = np.sort(np.diff(occupied))[-MIN_REPEATS:][0] * SLOT_S  # one or two long gaps were outages
    longest_s = slots["longest_ms"].max() / 1000
    return float(max(_GAPS * span_s / len(occupied), 3 * usual_gap_s, 2 * longest_s))


def _replaced(heard: Mapping[Scope, Reports], quiet_before_ns: int) -> set[Scope]:
    """A restart gives a pod or a process a new name. Each new name accounts for one that stopped."""
    quiet = {scope for scope, (_, heard_ns) in heard.items() if heard_ns <= quiet_before_ns}
    lives = {scope: slots["number"][[0, -1]].tolist() for scope, (slots, _) in heard.items() if quiet}
    near, replaced = slots_in(LEARNS_IN_S), set()
    unused = sorted(lives, key=lives.__getitem__)
    for old in sorted(quiet, key=lambda scope: lives[scope][1]):
        first, last = lives[old]
        fitting = (
            new
            for new in unused
            if first + near <= lives[new][0] and abs(lives[new][0] - last) <= near and lives[new][1] > last
            if _service(new) == _service(old)
        )
        if (new := next(fitting, None)) is not None:
            unused.remove(new)
            replaced.add(old)
    return replaced


def _service(scope: Scope) -> Scope:
    """The scope without its replica's own part of the name."""
    return tuple(
        (name, value.rpartition("/")[0].partition("/")[0] if name == "replica" else value)
        for name, value in scope
    )


class AbsenceCheck:
    """Time in which this server was not listening, or the engine said that it was idle, is not silence."""

    def __init__(self, started_ns: int, lag_s: float) -> None:
        self._started_ns, self._lag_s = started_ns, lag_s
        self._sampled: dict[str, tuple[int, int]] = {}  # each source's first and last sample
        self._idle: dict[Scope, int] = {}  # when each last was
        self._listening_ns = {"span": started_ns, "sample": started_ns}  # since when each could have come

    def excuse(self, failing: Collection[Component], now_ns: int) -> None:
        """What the server refuses, or its Prometheus withholds, says nothing about an engine."""
        if Component.STORE in failing:
            self._listening_ns = dict.fromkeys(self._listening_ns, now_ns)
        elif Component.PROMETHEUS in failing:
            self._listening_ns["sample"] = now_ns

    def read(
        self,
        rule: Rule,
        heard: Mapping[Scope, Reports],
        gauges: Gauges,
        firing: Mapping[Scope, Alert],
        now_ns: int,
    ) -> Iterator[tuple[Scope, Reading]]:
        sources: dict[Scope, tuple[str, int, float]] = dict.fromkeys(firing, ("", 0, np.inf))
        window_ns = round(rule.window_s * SECOND)
        serving = {_service(scope) for scope, (_, at_ns) in heard.items() if now_ns - at_ns < window_ns}
        for scope, (slots, heard_ns) in heard.items():
            replica = dict(scope).get("replica") if len(heard) > 1 else None
            quiet = now_ns - heard_ns >= window_ns
            if quiet and gauges.is_idle(replica, now_ns - window_ns // 2, now_ns):
                self._idle[scope] = now_ns
            pause_s = usual_pause_s(slots) if quiet else np.inf
            if _service(scope) in serving:
                pause_s = max(pause_s, _RESTART_WINDOWS * rule.window_s)
            sources[scope] = ("span", max(heard_ns, self._idle.get(scope, 0)), pause_s)
        for scope in _replaced(heard, now_ns - window_ns) - firing.keys():
            sources[scope] = ("span", now_ns, np.inf)
        for source, last_ns in gauges.last_samples(now_ns).items():
            self._sampled[source] = (self._sampled.get(source, (last_ns,))[0], last_ns)
        for source, (first_ns, last_ns) in self._sampled.items():
            is_established = last_ns - first_ns >= LEARNS_IN_S * SECOND
            sources[(("source", source),)] = ("sample", last_ns, 0 if is_established else np.inf)
        forgotten_ns = now_ns - 2 * RETIRED_S * SECOND
        self._sampled = {source: seen for source, seen in self._sampled.items() if seen[1] > forgotten_ns}
        self._idle = {scope: at_ns for scope, at_ns in self._idle.items() if at_ns > forgotten_ns}
        for scope, (what, heard_ns, pause_s) in sources.items():
            allowed_s = max(pause_s, rule.window_s) + self._lag_s
            yield scope, self._silence(what, heard_ns, allowed_s, firing.get(scope), now_ns)

    def _silence(
        self, what: str, heard_ns: int, allowed_s: float, firing: Alert | None, now_ns: int
    ) -> Reading:
        if firing and heard_ns <= firing.reading.since_ns:
            return _RETIRED if now_ns - firing.since_ns >= RETIRED_S * SECOND else firing.reading
        gone_before = heard_ns < self._started_ns - LATE_S * SECOND
        quiet_s = (now_ns - max(heard_ns, self._listening_ns.get(what, 0))) / SECOND
        if gone_before or not allowed_s <= quiet_s < allowed_s + RETIRED_S:
            return CALM
        text = f"No {what} has come for {duration((now_ns - heard_ns) / MS)}."
        return Reading(True, text, heard_ns, now_ns)


def clock_skew(rule: Rule, offsets: Iterable[ClockOffset], now_ns: int) -> dict[Scope, Reading | None]:
    """Even the span that is nearest to the server's time must be off, so one absurd span decides nothing."""
    readings: dict[Scope, Reading | None] = {}
    for each in offsets:
        scope = rule.scope_of({"replica": each.replica})
        if each.least_ns > _MOST_AHEAD_S * SECOND:
            text = f"Its clock is {duration(each.least_ns / MS)} ahead of the server's"
        elif each.most_ns < -_MOST_BEHIND_S * SECOND:
            text = f"Its spans are {duration(-each.most_ns / MS)} old when they come"
        else:
            readings[scope] = CALM
            continue
        since_ns = now_ns - round(rule.window_s * SECOND)
        found = Reading(True, f"{text}, so its other alerts come late or never.", since_ns, now_ns)
        readings[scope] = found if each.heard_for_ns >= _OFF_FOR_S * SECOND else None
    return readings
