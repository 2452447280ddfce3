"""Finds the moments at which a setting changed on a live replica, so that each side gets its own fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, change_point
from taillens_diagnosis.core.thresholds import AT_LIMIT, MIN_FOR_FIT, MIN_FOR_PATTERN, SAME
from taillens_diagnosis.fit.limits import OVER_LIMIT, Admissions
from taillens_diagnosis.fit.model import Model, learn
from taillens_diagnosis.fit.observed import Observed, UnmodelledError
from taillens_diagnosis.fit.problem import request_losses
from taillens_diagnosis.fit.search import Start

_MAX_DEPTH = 3  # halvings, so up to eight intervals
_BUDGET_RATIOS = (1 / 16, 1 / 8, 1 / 4, 4, 8, 16)  # to the fitted budget; a smaller change barely shows
_MIN_GAIN = 0.1  # of a side's loss, that a budget of its own must save
_MIN_Z = 6.0  # standard errors of that saving; high, because every moment is tried


class SettingsPeriod(NamedTuple):
    """Of a replica's arrivals, on its timeline's clock."""

    since: float
    until: float
    model: Model | str  # or why there is none
    changed: str | None  # the setting that changed at its start


def settings_periods(
    observed: Observed, now_ns: int | None, wanted: Floats, starts: Sequence[Start] = ()
) -> list[SettingsPeriod]:
    """Those that hold a `wanted` arrival, in order."""
    return _Search(observed, now_ns, wanted, starts).between(-np.inf, np.inf, 0)


class _Search(NamedTuple):
    observed: Observed
    now_ns: int | None
    wanted: Floats
    starts: Sequence[Start]

    def between(self, since: float, until: float, depth: int) -> list[SettingsPeriod]:
        if depth and not ((self.wanted >= since) & (self.wanted < until)).any():
            return []
        part = _part(self.observed, since, until) if depth else self.observed
        change = _limit_change(part) if depth < _MAX_DEPTH else None
        if change and (sides := self._sides(since, until, depth, *change)):
            return sides
        try:
            model = learn(part, self.now_ns, self.starts)
        except UnmodelledError as error:
            return [SettingsPeriod(since, until, str(error), None)]
        change = _budget_change(model) if depth < _MAX_DEPTH else None
        return (change and self._sides(since, until, depth, *change)) or [
            SettingsPeriod(since, until, model, None)
        ]

    def _sides(
        self, since: float, until: float, depth: int, suspected: str, at: float
    ) -> list[SettingsPeriod]:
        """Empty if their fits show the same limits: models of their own would then hide slow steps."""
        before, after = self.between(since, at, depth + 1), self.between(at, until, depth + 1)
        if not after or after[0].since != at:
            return before + after
        setting: str | None = suspected
        if before and before[-1].until == at:
            setting = _differing_limit(before[-1].model, after[0].model, suspected)
        if setting is None and len(before) == len(after) == 1:
            return []
        return [*before, after[0]._replace(changed=setting), *after[1:]]


def _differing_limit(before: Model | str, after: Model | str, suspected: str) -> str | None:
    if isinstance(before, str) or isinstance(after, str):
        return suspected
    # A budget that few prompts reach is fitted only roughly, so it counts only if the search suggested it.
    for name in (suspected, *OVER_LIMIT):
        low, high = sorted(getattr(each.fitted.settings, name) for each in (before, after))
        if high > OVER_LIMIT.get(name, 1) * low:
            return name
    return None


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
    names = [name for name in OVER_LIMIT if name not in observed.stated]
    if observed.settings.static or observed.pulls.any() or waits.sum() < MIN_FOR_PATTERN or not names:
        return None
    arrival = timeline.arrival[timeline.own]
    for name in names:
        if cut := _step_between_limits(admissions.take(waits), name):
            return _at_longest_pause(name, arrival, *arrival[waits][cut - 1 : cut + 1])
    limit = observed.limit(replace(admissions, delayed=waits), whole_run=False)
    if limit is None or limit.name not in names:
        return None
    above = admissions.held(limit.name) > OVER_LIMIT[limit.name] * limit.value
    held_back = arrival[waits & ~above]
    edges = _edge_of_lifted_limit(held_back, arrival[above & ~admissions.delayed])
    return edges and _at_longest_pause(limit.name, arrival, *edges)


def _edge_of_lifted_limit(held_back: Floats, over: Floats) -> tuple[float, float] | None:
    """Two arrivals: one that waited behind a limit, and the nearest that was let in over it.

    None if the two kinds are mixed in time, since that limit was then never real.
    """
    after_wait = np.searchsorted(held_back, over)
    in_a_row = np.bincount(after_wait, minlength=1)
    scattered = in_a_row[in_a_row < MIN_FOR_PATTERN].sum()
    if not len(held_back) or in_a_row.max() < MIN_FOR_PATTERN or scattered >= MIN_FOR_PATTERN:
        return None
    place = int(in_a_row.argmax())
    lifted = over[after_wait == place]
    return (held_back[place - 1], lifted[0]) if 2 * place > len(held_back) else (lifted[-1], held_back[place])


def _step_between_limits(waits: Admissions, name: str) -> int | None:
    """How many of these waits came before what the engine held behind them stepped."""
    cut = change_point(waits.held(name))
    if min(cut, len(waits.wait) - cut) < MIN_FOR_PATTERN:
        return None
    flat, ratios = {}, {}
    for each in OVER_LIMIT:
        sides = np.split(waits.held(each), [cut])
        low, high = sorted(np.median(side) for side in sides)
        flat[each] = [np.quantile(np.abs(side / np.median(side) - 1), 0.75) <= AT_LIMIT for side in sides]
        ratios[each] = high / low
    # Behind one KV cache, longer prompts also lower the count; behind one cap, they raise the tokens.
    one_limit = any(all(flat[each]) and ratios[each] < SAME for each in OVER_LIMIT)
    both_limited = np.any(list(flat.values()), axis=0).all()
    return cut if ratios[name] > OVER_LIMIT[name] and both_limited and not one_limit else None


def _budget_change(model: Model) -> tuple[str, float] | None:
    """Each side of some moment is replayed clearly better with a budget of its own."""
    fitted, name = model.fitted, "max_num_batched_tokens"
    timeline, now = fitted.timeline, fitted.settings.max_num_batched_tokens
    if model.batches or timeline.at_client or name in fitted.stated or not fitted.settings.chunked_prefill:
        return None
    now = min(now, 2 ** np.ceil(np.log2(timeline.computed.max())))
    usual = request_losses(fitted)
    best, change = 0.0, None
    for budget in (now * ratio for ratio in _BUDGET_RATIOS):
        if not np.median(timeline.computed) <= budget <= 4 * timeline.computed.max():
            continue
        gain = usual - request_losses(fitted.with_limits(max_num_batched_tokens=budget))
        cut = change_point(gain)
        sign = np.sign(gain[:cut].sum())
        least = min(_gain(sign * gain[:cut], usual[:cut]), _gain(-sign * gain[cut:], usual[cut:]))
        if least > max(best, _MIN_GAIN):
            differs = np.flatnonzero(np.abs(gain) > np.median(usual))
            place = np.clip(np.searchsorted(differs, cut), 1, len(differs) - 1)
            best, change = least, timeline.arrival[differs[[place - 1, place]]]
    return None if change is None else _at_longest_pause(name, timeline.arrival[timeline.own], *change)


def _gain(gain: Floats, loss: Floats) -> float:
    """As a share of the loss; 0 if it could be chance."""
    if len(gain) < MIN_FOR_FIT or gain.sum() <= _MIN_Z * np.sqrt((gain**2).sum()):
        return 0.0
    return float(gain.sum() / loss.sum())


def _at_longest_pause(setting: str, arrival: Floats, since: float, until: float) -> tuple[str, float] | None:
    """The change lies between these arrivals. A restart leaves a pause in them."""
    first, last = np.searchsorted(arrival, [since, until]).tolist()
    first, last = max(first, MIN_FOR_FIT - 1), min(last, len(arrival) - MIN_FOR_FIT)
    if first >= last:
        return None
    cut = first + int(np.diff(arrival[first : last + 1]).argmax()) + 1
    return setting, float(arrival[cut])
