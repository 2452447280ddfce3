"""Finds the moments at which a setting changed on a live replica, so that each side gets its own fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.fit.limits import Admissions
from taillens_diagnosis.fit.model import Model, Observed, UnmodelledError, learn
from taillens_diagnosis.fit.problem import request_losses
from taillens_diagnosis.fit.search import Start

_MIN_SIDE = 50  # requests, to fit an engine to
_MAX_DEPTH = 3  # halvings, so up to eight stretches
# Of the waiting, at either end: while a new limit takes hold, the old one's requests still run.
_SETTLING = 0.02
_OVER_LIMIT = {"max_num_seqs": 1.1, "kv_cache_tokens": 1.35}  # held this far over a limit, there was none
_MIN_OVER = 8  # admissions that far over
_MIN_STEP, _MAX_SPREAD = 1.25, 0.04  # between two limits that both bind: their ratio, and the spread of each
_MIN_WAITS = 10  # delayed admissions on each side of such a step
_BUDGET_RATIOS = (1 / 16, 1 / 8, 1 / 4, 4, 8, 16)  # to the fitted budget; a smaller change barely shows
_MIN_GAIN, _MIN_Z = 0.1, 6.0  # of a side's loss, by its own budget; and in standard errors


class Stretch(NamedTuple):
    """Of a replica's arrivals, on its timeline's clock."""

    since: float
    until: float
    model: Model | str  # or why there is none
    changed: str | None  # the setting that changed at its start


def stretches(
    observed: Observed, now_ns: int | None, wanted: Floats, starts: Sequence[Start] = ()
) -> list[Stretch]:
    """Those that hold a `wanted` arrival, in order."""
    found: list[Stretch] = []
    # Not a recursive closure, whose cycle would hold a shard's arrays until a full garbage collection.
    pending: list[tuple[float, float, str | None, int]] = [(-np.inf, np.inf, None, 0)]
    while pending:
        since, until, changed, depth = pending.pop()
        if depth and not ((wanted >= since) & (wanted < until)).any():
            continue
        part = _part(observed, since, until) if depth else observed
        change = _limit_change(part) if depth < _MAX_DEPTH else None
        if change is None:
            try:
                model = learn(part, now_ns, starts)
            except UnmodelledError as error:
                found.append(Stretch(since, until, str(error), changed))
                continue
            change = _budget_change(model) if depth < _MAX_DEPTH else None
            if change is None:
                found.append(Stretch(since, until, model, changed))
                continue
        setting, at = change
        pending += [(at, until, setting, depth + 1), (since, at, changed, depth + 1)]
    return found


def _part(observed: Observed, since: float, until: float) -> Observed:
    """With the requests that were in flight beside these, as load."""
    timeline = observed.timeline
    own = (timeline.arrival >= since) & (timeline.arrival < until)
    return observed.take(
        (timeline.finish > since) & (timeline.arrival < timeline.finish[own].max()) | own, own
    )


def _limit_change(observed: Observed) -> tuple[str, float] | None:
    """A limit binds although the engine held far more before or after, or it steps to another value."""
    timeline = observed.timeline
    admissions = Admissions.of(timeline, observed.settings).take(timeline.own)
    waits = admissions.delayed & admissions.freed
    if observed.settings.static or waits.sum() < _MIN_WAITS or observed.stated >= set(_OVER_LIMIT):
        return None
    arrival = timeline.arrival[timeline.own]
    for name in _OVER_LIMIT.keys() - observed.stated:
        if (edges := _step_between_limits(arrival[waits], admissions.held(name)[waits])) is not None:
            return _at_longest_pause(name, arrival, *edges)
    limit = observed.limit(replace(admissions, delayed=waits), whole_run=False)
    if limit is None or limit.name in observed.stated:
        return None
    since, until = np.quantile(
        arrival[waits], [_SETTLING, 1 - _SETTLING], weights=admissions.wait[waits], method="inverted_cdf"
    )
    over = (admissions.held(limit.name) > _OVER_LIMIT[limit.name] * limit.value) & ~admissions.delayed
    before, inside, after = (
        arrival[over & when]
        for when in (arrival < since, (arrival >= since) & (arrival <= until), arrival > until)
    )
    if len(inside) >= _MIN_OVER:
        return None
    if len(before) >= _MIN_OVER:
        return _at_longest_pause(limit.name, arrival, before[-1], arrival[waits & (arrival > before[-1])][0])
    if len(after) >= _MIN_OVER:
        return _at_longest_pause(limit.name, arrival, arrival[waits & (arrival < after[0])][-1], after[0])
    return None


def _step_between_limits(arrival: Floats, held: Floats) -> tuple[float, float] | None:
    """The last wait at one level and the first at another. A change point, by CUSUM."""
    cut = int(np.abs(np.cumsum(held - held.mean())).argmax()) + 1
    sides = held[:cut], held[cut:]
    if min(map(len, sides)) < _MIN_WAITS:
        return None
    levels = [float(np.median(side)) for side in sides]
    flat = all(
        np.quantile(np.abs(side / level - 1), 0.75) <= _MAX_SPREAD
        for side, level in zip(sides, levels, strict=True)
    )
    return (arrival[cut - 1], arrival[cut]) if flat and max(levels) > _MIN_STEP * min(levels) else None


def _budget_change(model: Model) -> tuple[str, float] | None:
    """Each side of some moment is replayed clearly better with a budget of its own."""
    fitted, name = model.fitted, "max_num_batched_tokens"
    timeline, now = fitted.timeline, fitted.settings.max_num_batched_tokens
    if model.batches or name in fitted.stated or not fitted.settings.chunked_prefill:
        return None
    now = min(now, 2 ** np.ceil(np.log2(timeline.computed.max())))
    usual = request_losses(fitted)
    best, change = 0.0, None
    for budget in (now * ratio for ratio in _BUDGET_RATIOS):
        if not np.median(timeline.computed) <= budget <= 4 * timeline.computed.max():
            continue
        gain = usual - request_losses(fitted.with_limits(max_num_batched_tokens=budget))
        total = np.cumsum(gain)
        for cut, sign in ((int(total.argmax()) + 1, 1), (int(total.argmin()) + 1, -1)):
            sides = ((slice(None, cut), sign), (slice(cut, None), -sign))
            least = min(_gain(way * gain[side], usual[side]) for side, way in sides)
            if least > max(best, _MIN_GAIN):
                differs = np.flatnonzero(np.abs(gain) > np.median(usual))
                place = np.clip(np.searchsorted(differs, cut), 1, len(differs) - 1)
                best, change = least, timeline.arrival[differs[[place - 1, place]]]
    return None if change is None else _at_longest_pause(name, timeline.arrival[timeline.own], *change)


def _gain(gain: Floats, loss: Floats) -> float:
    """As a share of the loss; 0 if it could be chance."""
    if len(gain) < _MIN_SIDE or gain.sum() <= _MIN_Z * np.sqrt((gain**2).sum()):
        return 0.0
    return float(gain.sum() / loss.sum())


def _at_longest_pause(setting: str, arrival: Floats, since: float, until: float) -> tuple[str, float] | None:
    """The change lies between these arrivals. A restart leaves a pause in them."""
    first, last = np.searchsorted(arrival, [since, until]).tolist()
    first, last = max(first, _MIN_SIDE - 1), min(last, len(arrival) - _MIN_SIDE)
    if first >= last:
        return None
    cut = first + int(np.diff(arrival[first : last + 1]).argmax()) + 1
    return setting, float(arrival[cut])
