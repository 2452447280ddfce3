"""A source gone silent."""

import numpy as np

from taillens_diagnosis.alerts.baseline import LEARNS_IN_S
from taillens_diagnosis.alerts.rules import Rule
from taillens_diagnosis.alerts.slots import SLOT_S, Column, Slots
from taillens_diagnosis.alerts.states import CALM, Alert, Reading
from taillens_diagnosis.arrays import MS, SECOND
from taillens_diagnosis.words import duration

RETIRED_S = 3600
_RETIRED = Reading(False, "It has been silent for an hour, and is taken to be retired.")
_GAPS = 20  # mean gaps: Poisson traffic pauses for so long once in 500 million requests
_FEWEST = 30


def usual_pause_s(slots: Slots) -> float:
    """The longest silence that this source's own traffic explains. Infinite until it has shown a habit."""
    requests = slots.column(Column.REQUESTS)
    occupied = np.flatnonzero(requests)
    if requests.sum() < _FEWEST or (span_s := np.ptp(occupied) * SLOT_S) < LEARNS_IN_S:
        return np.inf
    habitual = np.sort(np.diff(occupied))[-3:][0] * SLOT_S  # one or two long gaps were outages
    lumps = min(requests.sum(), len(occupied))
    return float(max(_GAPS * span_s / lumps, 3 * habitual, 2 * slots.column(Column.LONGEST_MS).max() / 1000))


def silence(
    rule: Rule, what: str, heard_ns: int, allowed_s: float, firing: Alert | None, started_ns: int, now_ns: int
) -> Reading:
    """Time in which this server was not listening does not count towards a new alert."""
    if firing and heard_ns <= firing.reading.since_ns:
        return _RETIRED if now_ns - firing.since_ns >= RETIRED_S * SECOND else firing.reading
    quiet_s, allowed_s = (now_ns - max(heard_ns, started_ns)) / SECOND, max(allowed_s, rule.window_s)
    if not allowed_s <= quiet_s < allowed_s + RETIRED_S:
        return CALM
    return Reading(True, f"No {what} has come for {duration((now_ns - heard_ns) / MS)}.", heard_ns, now_ns)
