"""The rules that read requests. Each takes a scope's slots up to the newest, and its alert if that fires."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taillens_diagnosis.alerts.baselines import Range
from taillens_diagnosis.alerts.reference import (
    FIGURES,
    TAILS,
    Reference,
    excess,
    held,
    level_of,
    outside,
    percentile_places,
    slow,
)
from taillens_diagnosis.alerts.rules import SHORTEST_S, Rule
from taillens_diagnosis.alerts.slots import SLOT_NS, SLOT_S, Slots, between, ms_at, slots_in, stop_of
from taillens_diagnosis.alerts.states import CALM, STAYS, Alert, Reading
from taillens_diagnosis.core.arrays import MS, SECOND
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN, MIN_IN_TAIL
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.scrapes.load import MIN_INTERVALS

_Z_TO_FIRE = 5.0  # standard errors; high, since the rules run 60,000 times a week on shares with heavy tails
_Z_TO_STAY = 2.0  # for an alert that is firing, so that it does not flap
_THROUGHOUT = 0.8  # of those, by which a window must be bad throughout, and not for one or two events
_HARM_THROUGHOUT = 0.7  # lower, since a burst raises latencies for long, but not the harm from long prompts
_Z_99 = 2.33  # standard errors by which failures exceed their limit once in 100 windows
_CHRONIC = Reading(
    False, "The harm goes on, but is usual for this traffic; from now on only more is reported."
)


def regression(
    rule: Rule, slots: Slots, usual: Reference, firing: Alert | None, past: Sequence[Range]
) -> Reading | None:
    """A lasting shift shows in the short window. One that comes and goes needs the long one."""
    past = () if firing else past
    short = _slower(rule, slots, usual, firing, past, long=False)
    if (short and short.breached) or (firing and not firing.reading.over_long_window):
        return short
    return _slower(rule, slots, usual, firing, past, long=True) or (None if firing else short)


def mixed_batch(rule: Rule, slots: Slots, usual: Reference | None, firing: Alert | None) -> Reading | None:
    """Once there is a baseline, it fires only for more harm than that shows."""
    window = _last(slots, rule.window_s)
    chosen = window[window["short_ms"] > 0]
    if not _enough(chosen, 0.5, slots, rule.window_s):
        return None
    hits, weights = held(chosen, usual.crowd if usual else float(np.median(chosen["requests"])))
    share = float(hits.sum() / weights.sum())
    if share < rule.above * (STAYS if firing else 1):
        return CALM
    if usual is None and firing is None and np.median(hits / weights) < rule.above / 2:
        return CALM
    bar = _Z_TO_STAY if firing else _Z_TO_FIRE
    if usual and excess(level_of(hits, weights), usual.level, _HARM_THROUGHOUT)[0] < bar:
        return _CHRONIC if firing and firing.reference is None else CALM
    against = f", against {usual.level.share[0]:.0%} usually" if usual else ""
    text = f"Short requests spend {share:.0%} of their time behind long ones{against}"
    return _breach(f"{text}, over {_length(window)}.", window)


def slo_burn(rule: Rule, slots: Slots, firing: Alert | None) -> Reading | None:
    """The long window says that it matters, and the short one that it is still going on."""
    assert rule.slo is not None
    short, long = _last(slots, rule.window_s), _last(slots, rule.long_window_s)
    judged, missed = ([int(each[name].sum()) for each in (short, long)] for name in ("judged", "missed"))
    if not judged[0] or judged[1] < MIN_FOR_MEDIAN:
        return None
    allowed = 1 - rule.slo.target
    burns = [bad / every / max(allowed, 1e-9) for bad, every in zip(missed, judged, strict=True)]
    if min(burns) < rule.above * (STAYS if firing else 1) or missed[1] < MIN_IN_TAIL:
        return CALM
    # With little history the long window is no longer than the short, and one burst would fill both.
    is_spread = _enough(short[short["missed"] > 0], 0.5, slots, rule.window_s)
    if not (firing or is_spread or judged[1] >= 5 * judged[0]):
        return CALM
    text = (
        f"{missed[0] / judged[0]:.0%} of requests miss the SLO, whose target allows {allowed * 100:.3g}%: "
        f"{burns[0]:,.1f} times too many over {_length(short)}"
    )
    if judged[1] > judged[0]:
        text += f", and {burns[1]:,.1f} over {_length(long)}"
    return _breach(f"{text}.", short)


def errors(rule: Rule, slots: Slots, firing: Alert | None) -> Reading | None:
    window, until_ns = _last(slots, rule.window_s), stop_of(slots) * SLOT_NS
    if firing is None and not window["witnessed"].any():
        return None
    since_ns = max(until_ns - round(rule.window_s * SECOND), int(slots["number"][0]) * SLOT_NS)
    return failing(rule, window["failed"].sum(), window["requests"].sum(), firing, since_ns, until_ns)


def failing(
    rule: Rule, failed: float, requests: float, firing: Alert | None, since_ns: int, until_ns: int
) -> Reading | None:
    if not requests:
        return None
    allowed = requests * rule.above
    beyond_chance = failed > allowed + _Z_99 * np.sqrt(allowed * (1 - rule.above)) and failed >= MIN_IN_TAIL
    if not (failed > allowed * STAYS if firing else beyond_chance):
        return CALM
    over = duration((until_ns - since_ns) / 1e6)
    text = f"{failed:,.0f} of {requests:,.0f} requests failed in {over} ({failed / requests:.0%})."
    return Reading(True, text, since_ns, until_ns)


def _slower(
    rule: Rule, slots: Slots, usual: Reference, firing: Alert | None, past: Sequence[Range], long: bool
) -> Reading | None:
    seconds = rule.long_window_s if long else rule.window_s
    window = _last(slots, seconds)
    if rule.baseline is None:
        window = between(window, usual.until_ns // SLOT_NS, stop_of(slots))
    chosen = window[outside(window["number"], past)]
    if not _enough(chosen, 2 / 3, slots, seconds):
        return None
    capped, over, timed = slow(chosen, usual.crowd, np.array(usual.bins))
    if timed.sum(axis=0).max() < MIN_IN_TAIL:  # they all failed, which is no recovery
        return None
    watched = np.array([metric in rule.metrics for metric, _ in FIGURES]) & (np.array(usual.usual_ms) > 0)
    # A percentile lies above the threshold just when more requests do than that percentile allows.
    above = watched & (over.sum(axis=0) > TAILS * timed.sum(axis=0) * (STAYS if firing else 1))
    if above.any():
        bar = _Z_TO_STAY + long if firing else _Z_TO_FIRE
        above &= excess(level_of(capped, timed), usual.level, _THROUGHOUT) >= bar
    if not above.any():
        return CALM
    places = percentile_places(chosen, usual.crowd)
    ratio, worst = max((ms_at(places[k]) / usual.usual_ms[k], k) for k in np.flatnonzero(above).tolist())
    metric, percentile = FIGURES[worst]
    figures = f"about {duration(ms_at(places[worst]))}, against {duration(usual.usual_ms[worst])} usually"
    text = f"P{percentile} {metric.upper()} is {figures} ({ratio:.1f} times), over {_length(window)}."
    return replace(_breach(text, window), metric=metric, over_long_window=long)


def _last(slots: Slots, seconds: float) -> Slots:
    return between(slots, stop_of(slots) - slots_in(seconds), stop_of(slots))


def _enough(chosen: Slots, share: float, slots: Slots, window_s: float) -> bool:
    """Whether they hold enough requests, and fill that share of a minute, or of a shorter window or past."""
    available = min(slots_in(min(window_s, SHORTEST_S)), stop_of(slots) - slots["number"][0])
    return bool(
        len(chosen) >= max(share * available, MIN_INTERVALS) and chosen["requests"].sum() >= MIN_FOR_MEDIAN
    )


def _breach(text: str, window: Slots) -> Reading:
    """From the arrival of the window's earliest request."""
    began = window["number"] * SLOT_NS - (window["longest_ms"] * MS).astype(np.int64)
    return Reading(True, text, int(began.min()), stop_of(window) * SLOT_NS)


def _length(window: Slots) -> str:
    seconds = (stop_of(window) - int(window["number"][0])) * SLOT_S
    return f"{seconds} s" if seconds < 120 else f"{seconds / 60:.0f} min"
