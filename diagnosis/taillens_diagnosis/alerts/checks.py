"""The rules that read requests. Each takes the slots up to the newest, and the alert if it is firing.

A firing alert is held to a lower bar than a new one, so that a figure near the threshold does not flap.
"""

from collections.abc import Sequence

import numpy as np

from taillens_diagnosis.alerts import reference as baseline
from taillens_diagnosis.alerts.reference import FIGURES, TAILS, Reference, calm_slots, excess, level_of
from taillens_diagnosis.alerts.rules import Rule
from taillens_diagnosis.alerts.slots import SLOT_NS, SLOT_S, Column, Slots, ms_at, slots_in
from taillens_diagnosis.alerts.states import CALM, Alert, Reading
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.words import duration

STAYS = 0.7  # of the threshold
# In standard errors. It is high, since the rules run 60,000 times a week on shares with heavy tails.
_OPENS = 5.0
_HOLDS = 2.0  # for an alert that is firing
_GUARD = 0.8  # see `excess`
_HARM_GUARD = 0.7  # lower, since a burst raises latencies for long, but not the harm from long prompts
_FEWEST_REQUESTS = 20
_FEWEST_SLOTS = 8
_FEWEST_BAD = 5  # requests that failed or missed the SLO
_Z_99 = 2.33
_CHRONIC = Reading(
    False, "The harm goes on, but is usual for this traffic; from now on only more is reported."
)

PastIncidents = Sequence[tuple[int, int]]  # start and end, in nanoseconds


def regression(
    rule: Rule, slots: Slots, usual: Reference, firing: Alert | None, excluded_ranges: PastIncidents
) -> Reading | None:
    """A lasting shift shows in the short window. One that comes and goes needs the long one."""
    if firing is None:
        short = _slower(rule, slots, usual, excluded_ranges, long=False, strict=True)
        if short and short.breached:
            return short
        return _slower(rule, slots, usual, excluded_ranges, long=True, strict=True) or short
    short = _slower(rule, slots, usual, (), long=False, strict=False)
    if (short and short.breached) or not firing.reading.over_long_window:
        return short
    return _slower(rule, slots, usual, (), long=True, strict=False)


def mixed_batch(rule: Rule, slots: Slots, usual: Reference | None, firing: Alert | None) -> Reading | None:
    """Once it is known how much harm is usual, only more than that is news."""
    window = _last(slots, rule.window_s)
    chosen = window.column(Column.SHORT_MS) > 0
    if not _enough(window, chosen, 0.5):
        return None
    crowd = usual.crowd if usual else float(np.median(window.column(Column.REQUESTS)[chosen]))
    hits, weights = baseline.held(window, chosen, crowd)
    share = float(hits.sum() / weights.sum())
    if share < rule.above * (STAYS if firing else 1):
        return CALM
    if usual is None and firing is None and np.median(hits / weights) < rule.above / 2:
        return CALM
    if usual and excess(level_of(hits, weights), usual.level, _HARM_GUARD)[0] < (
        _HOLDS if firing else _OPENS
    ):
        return _CHRONIC if firing and firing.reference is None else CALM
    against = f", against {usual.level.share[0]:.0%} usually" if usual else ""
    return _breach(f"Short requests spend {share:.0%} of their time behind long ones{against}", window)


def slo_burn(rule: Rule, slots: Slots, firing: Alert | None) -> Reading | None:
    """The long window says that it matters, and the short one that it is still going on."""
    assert rule.slo is not None
    short, long = _last(slots, rule.window_s), _last(slots, rule.long_window_s)
    judged, missed = (
        [float(each.column(column).sum()) for each in (short, long)]
        for column in (Column.JUDGED, Column.MISSED)
    )
    if not judged[0] or judged[1] < _FEWEST_REQUESTS:
        return None
    allowed = 1 - rule.slo.target
    burns = [bad / every / max(allowed, 1e-9) for bad, every in zip(missed, judged, strict=True)]
    if min(burns) < rule.above * (STAYS if firing else 1) or missed[1] < _FEWEST_BAD:
        return CALM
    # With little history the long window is no longer than the short, and one burst would fill both.
    if (
        firing is None
        and not _enough(short, short.column(Column.MISSED) > 0, 0.5)
        and judged[1] < 5 * judged[0]
    ):
        return CALM
    text = (
        f"{missed[0] / judged[0]:.0%} of requests miss the SLO, whose target allows {allowed * 100:.3g}%: "
        f"{burns[0]:,.1f} times too many over {_length(short)}"
    )
    if judged[1] > judged[0]:
        text += f", and {burns[1]:,.1f} over {_length(long)}"
    return _breach(text, short, once=True)


def errors(rule: Rule, slots: Slots, firing: Alert | None) -> Reading | None:
    window = _last(slots, rule.window_s)
    if firing is None and not window.column(Column.WITNESSED).any():
        return None
    failed, requests = (float(window.column(column).sum()) for column in (Column.FAILED, Column.REQUESTS))
    return failing(rule, failed, requests, firing, window.first * SLOT_NS, window.stop * SLOT_NS)


def failing(
    rule: Rule, failed: float, requests: float, firing: Alert | None, since_ns: int, until_ns: int
) -> Reading | None:
    if not requests:
        return None
    chance = 0 if firing else _Z_99 * np.sqrt(requests * rule.above * (1 - rule.above))
    if failed <= requests * rule.above * (STAYS if firing else 1) + chance or (
        failed < _FEWEST_BAD and not firing
    ):
        return CALM
    over = duration((until_ns - since_ns) / 1e6)
    text = f"{failed:,.0f} of {requests:,.0f} requests failed in {over} ({failed / requests:.0%})."
    return Reading(True, text, since_ns, until_ns)


def _slower(
    rule: Rule, slots: Slots, usual: Reference, excluded_ranges: PastIncidents, *, long: bool, strict: bool
) -> Reading | None:
    window = _last(slots, rule.long_window_s if long else rule.window_s)
    if rule.baseline is None:
        window = window.between(usual.until_ns // SLOT_NS, window.stop)
    chosen = calm_slots(window, excluded_ranges)
    if not _enough(window, chosen, 2 / 3):
        return None
    capped, over, timed = baseline.slow(window, chosen, usual.crowd, np.array(usual.bins))
    if timed.sum(axis=0).max() < _FEWEST_BAD:  # they all failed, which is no recovery
        return None
    watched = np.array([metric in rule.metrics for metric, _ in FIGURES]) & (np.array(usual.usual_ms) > 0)
    # A percentile lies above the threshold just when more requests do than that percentile allows.
    above = watched & (over.sum(axis=0) > TAILS * timed.sum(axis=0) * (1 if strict else STAYS))
    if not above.any():
        return CALM
    above &= excess(level_of(capped, timed), usual.level, _GUARD) >= (_OPENS if strict else _HOLDS + long)
    if not above.any():
        return CALM
    places = baseline.percentile_places(window, chosen, usual.crowd)
    ratios = {k: ms_at(places[k]) / usual.usual_ms[k] for k in np.flatnonzero(above).tolist()}
    worst = max(ratios, key=lambda k: ratios[k])
    metric, percentile = FIGURES[worst]
    figures = f"about {duration(ms_at(places[worst]))}, against {duration(usual.usual_ms[worst])} usually"
    found = _breach(f"P{percentile} {metric.upper()} is {figures} ({ratios[worst]:.1f} times)", window)
    return Reading(True, found.text, found.since_ns, found.until_ns, metric, long)


def _last(slots: Slots, seconds: float) -> Slots:
    return slots.between(slots.stop - slots_in(seconds), slots.stop)


def _enough(window: Slots, chosen: Mask, share: float) -> bool:
    """Whether that share of a minute's slots, or of a shorter window's, is chosen and holds enough."""
    fewest = min(share * _FEWEST_SLOTS * 1.5, max(share * len(chosen), 4))
    return bool(chosen.sum() >= fewest and window.column(Column.REQUESTS)[chosen].sum() >= _FEWEST_REQUESTS)


def _breach(text: str, window: Slots, once: bool = False) -> Reading:
    """From the arrival of the window's earliest request."""
    began = window.numbers * SLOT_NS - (window.column(Column.LONGEST_MS) * 1e6).astype(np.int64)
    occupied = window.column(Column.REQUESTS) > 0
    sentence = f"{text}." if once else f"{text}, over {_length(window)}."
    return Reading(True, sentence, int(began[occupied].min()), window.stop * SLOT_NS)


def _length(window: Slots) -> str:
    occupied = np.flatnonzero(window.column(Column.REQUESTS))
    seconds = (len(window.counts) - int(occupied[0])) * SLOT_S
    return f"{seconds} s" if seconds < 120 else f"{seconds / 60:.0f} min"
