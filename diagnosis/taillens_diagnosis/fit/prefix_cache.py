"""Infers how much of each prompt the prefix cache held. Stock vLLM's spans do not say.

A prefill's time bounds the tokens that it computed. The cost of a token comes from the prompts that
missed the cache whole, from the counters, or failing both from what transformers usually cost.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask, lower_quantile, ranges, ranks, rolling_mean
from taillens_diagnosis.core.intervals import Intervals, concurrency_at
from taillens_diagnosis.core.thresholds import (
    FEW,
    FEWEST_TOKENS_A_STEP,
    MIN_EFFECT,
    QUICK,
    UNDISTURBED,
    USUAL_TOKENS_A_STEP,
)
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.prefill_work import PrefillWork
from taillens_diagnosis.fit.timeline import MIN_FOR_COSTS, NEIGHBOURS, ROUNDS, RequestTimeline
from taillens_diagnosis.measure.samples import each_series, increase
from taillens_diagnosis.simulator.replay import alone
from taillens_diagnosis.simulator.workload import last_turns

_MOST_UNCACHED_A_STEP = 700  # a prefill that gets through more tokens a step is likelier to have had hits
_ATTENTION_CONTEXT = 30_000  # tokens of context at which a prompt token costs double, until a fit says
_MEASURABLE_STEPS = 3  # a smaller prefill is lost in launch times
_HIT_FRACTION = 1 / 3  # of its prompt: a request with more cached is a hit
_MISS_FRACTION = 0.7  # of the whole prompt's time: a prefill that took longer missed
_MIN_HIT_SHARE = 0.1  # of all prompt tokens, to call the traffic cached
_PROPORTIONAL = 0.6  # correlation of time with length, from which the "hits" are just quick whole prompts
_NOISE_STEPS = 0.75  # a prefill this close to what its session implies confirms it
_NOISE_FRACTION = 0.3  # or this close in proportion
_MAX_RESCALE = 3.0  # how far counters or a fit may move the cost of a token
_SHARED_QUANTILE = 0.1  # of the hits: without sessions, a first turn's hit is among the shortest
_ON_A_LINE = 0.15  # spread of time over length, within which the largest prefills are whole prompts


class TokenCost(NamedTuple):
    per_token: float
    doubles_at: float = _ATTENTION_CONTEXT

    def time(self, prompt: Floats, computed: Floats) -> Floats:
        return self.per_token * computed * (1 + (prompt - computed / 2) / self.doubles_at)

    def tokens(self, prompt: Floats, time: Floats) -> Floats:
        """The inverse of `time`."""
        reach = self.doubles_at + prompt
        return reach - np.sqrt(np.maximum(reach**2 - 2 * self.doubles_at * time / self.per_token, 0))


def counted_hits(timeline: RequestTimeline, samples: pa.Table) -> Floats | None:
    """Counters give only a rate, so the hits are taken to be one prefix that neighbours share."""
    counters = [list(each_series(samples, signal)) for signal in (Signal.PREFIX_HITS, Signal.PREFIX_QUERIES)]
    if any(len(found) != 1 or len(found[0].values) < 2 for found in counters):
        return None
    (hit_times, hits), (query_times, queries) = (
        (timeline.clock.moments(pa.array(series.time_ns)), np.r_[0, np.cumsum(increase(series.values))])
        for (series,) in counters
    )
    for loaded in list(each_series(samples, Signal.LOADED_TOKENS))[:1]:  # from host memory: no miss either
        moments = timeline.clock.moments(pa.array(loaded.time_ns))
        hits = hits + np.interp(hit_times, moments, np.r_[0, np.cumsum(increase(loaded.values))])
    index = np.arange(len(timeline))
    low, high = (
        np.maximum(index - NEIGHBOURS // 2, 0),
        np.minimum(index + NEIGHBOURS // 2, len(timeline) - 1),
    )
    last = len(query_times) - 1
    since = query_times[np.clip(np.searchsorted(query_times, timeline.arrival[low]) - 1, 0, last - 1)]
    until = query_times[np.clip(np.searchsorted(query_times, timeline.arrival[high]), 1, last)]
    asked = np.interp(until, query_times, queries) - np.interp(since, query_times, queries)
    found = np.interp(until, hit_times, hits) - np.interp(since, hit_times, hits)
    rate = np.clip(found / np.maximum(asked, 1), 0, 1)
    return np.floor(rate * rolling_mean(timeline.prompt, NEIGHBOURS))


def hits_by_timing(timeline: RequestTimeline, counted: Floats | None) -> tuple[Floats, TokenCost] | None:
    """Each request's cached tokens, if many prefills were far too quick for their prompts."""
    if counted is not None and counted.sum() < FEW * timeline.prompt.sum():  # chat templates and chance
        return None
    if not _are_enough_hits(timeline, _long_enough(timeline)):  # even if all of these were
        return None
    work = PrefillWork.of(timeline, Intervals())
    if not _looks_cached(timeline, work):
        return None
    cost = TokenCost(_cost_of_a_token(timeline, work))
    cached, first = _share_out(timeline, work, cost), cost.per_token
    for _ in range(ROUNDS if counted is not None else 0):
        assert counted is not None
        ratio = (timeline.prompt - cached).sum() / max((timeline.prompt - counted).sum(), 1)
        cost = TokenCost(float(np.clip(cost.per_token * ratio, first / _MAX_RESCALE, first * _MAX_RESCALE)))
        cached = _share_out(timeline, work, cost)
    return cached, cost


def hits_by_fit(fitted: FittedReplay, stalls: Intervals, guess: TokenCost) -> Floats:
    """Again, with the fitted cost of a token, and without the time that stalls and slow steps took."""
    timeline, costs = fitted.timeline, fitted.costs
    work = PrefillWork.of(timeline, stalls)
    slower = np.nan_to_num(fitted.slowdown.at(work.end - work.work / 2), posinf=1.0)
    cost = TokenCost(costs.prefill_token, costs.prefill_token / max(costs.attention, 1e-30))
    # Only whole prompts tie a fit's tokens to real ones.
    anchored = (timeline.cached == 0) & (
        guess.time(timeline.prompt, timeline.prompt) > _MEASURABLE_STEPS * timeline.step
    )
    plausible = guess.per_token / _MAX_RESCALE < cost.per_token < guess.per_token * _MAX_RESCALE
    if plausible and anchored.sum() >= MIN_FOR_COSTS:
        guess = cost._replace(doubles_at=min(cost.doubles_at, _MAX_RESCALE * _ATTENTION_CONTEXT))
    return _share_out(timeline, replace(work, work=work.work / slower), guess)


def rare_hits(fitted: FittedReplay) -> Floats | None:
    """In mostly uncached traffic: the longer prompts that took under half the time they need alone."""
    timeline = fitted.workload
    share = (timeline.first - timeline.admitted) / np.maximum(alone(timeline, fitted).prefill, 1e-12)
    hit = timeline.timed & (share < 0.5) & (timeline.computed > np.median(timeline.computed))
    found = timeline.prompt - np.floor(timeline.computed * share)
    return np.where(hit, found, fitted.timeline.cached) if hit.any() else None


def left_by_last_turn(timeline: RequestTimeline) -> Floats:
    """The tokens that each prompt repeats of its session's last turn, judged by the lengths; else 0."""
    last = last_turns(timeline.session)
    asked, answered = timeline.prompt[last], (timeline.prompt + timeline.output)[last]
    repeated = np.where(timeline.prompt > answered, answered - 1, asked * (timeline.prompt > asked))
    return np.where((last >= 0) & (timeline.finish[last] <= timeline.admitted), repeated, 0.0)


def with_hits(timeline: RequestTimeline, cached: Floats) -> RequestTimeline:
    """Also says which of the cached tokens are shared: those that a conversation starts with."""
    cached = np.clip(np.floor(cached), 0, timeline.prompt - 1)
    hit = cached > timeline.prompt * _HIT_FRACTION
    new = lower_quantile((timeline.prompt - cached)[hit], UNDISTURBED) if hit.any() else 0.0
    shared = np.where(hit.any(), np.minimum(_opening_tokens(timeline, hit, new), cached), cached)
    return replace(timeline, cached=cached, shared=shared, reusable=cached)


def _opening_tokens(timeline: RequestTimeline, hit: Mask, new_tokens: float) -> Floats:
    """Each one's system prompt: its session's first prompt, or a short one, less a turn's new tokens."""
    first = np.full(timeline.session.max() + 1, np.inf)
    np.minimum.at(first, timeline.session, timeline.prompt)
    first[0] = lower_quantile(timeline.prompt[hit], _SHARED_QUANTILE) if hit.any() else 0.0
    first = np.where(np.bincount(timeline.session) > 1, first, np.maximum(first[0], 0))
    return np.asarray(np.floor(np.maximum(first[timeline.session] - new_tokens, 0)))


def shared_kv_tokens(timeline: RequestTimeline) -> float:
    """The room that the shared prefixes take, each counted once."""
    lengths = timeline.shared[timeline.shared > 0]
    total = 0.0
    while len(lengths) > _SHARED_QUANTILE * len(timeline):
        sizes = np.quantile(lengths, np.linspace(0.1, 0.9, 9), method="lower")
        alike = np.abs(np.log(lengths / sizes[:, None])) < np.log(MIN_EFFECT)
        commonest = int(alike.sum(axis=1).argmax())
        total, lengths = total + sizes[commonest], lengths[~alike[commonest]]
    return float(total)


def _quick_step(work: PrefillWork) -> float:
    return lower_quantile(work.step, QUICK)


def _long_enough(timeline: RequestTimeline) -> Mask:
    """For a hit to show in the time of their prefill."""
    return timeline.timed & (timeline.prompt > _MEASURABLE_STEPS * USUAL_TOKENS_A_STEP)


def _are_enough_hits(timeline: RequestTimeline, hit: Mask) -> bool:
    return bool(
        hit.sum() >= MIN_FOR_COSTS and timeline.prompt[hit].sum() >= _MIN_HIT_SHARE * timeline.prompt.sum()
    )


def _looks_cached(timeline: RequestTimeline, work: PrefillWork) -> bool:
    step, unit = _quick_step(work), TokenCost(1.0).time(timeline.prompt, timeline.prompt)
    # If all the prompts then in the engine were computed whole, a token would cost at least this.
    in_prefill = concurrency_at(timeline.admitted, timeline.first, work.end - timeline.step / 2, unit)
    at_usual_pace = work.work * np.minimum(np.median(work.step) / work.step, 1)
    largest = np.argsort(at_usual_pace, kind="stable")[-MIN_FOR_COSTS:]
    least = np.median(at_usual_pace[largest] / np.maximum(in_prefill[largest], 1))
    whole = unit * np.clip(least, step / _MOST_UNCACHED_A_STEP, step / FEWEST_TOKENS_A_STEP)
    hit = _long_enough(timeline) & (whole > _MEASURABLE_STEPS * step) & (work.most < _HIT_FRACTION * whole)
    if not _are_enough_hits(timeline, hit):
        return False
    quick = work.most <= np.quantile(work.most[hit], 1 - _SHARED_QUANTILE)
    with np.errstate(divide="ignore", invalid="ignore"):  # prompts of one length correlate with nothing
        return not np.corrcoef(ranks(work.most[quick]), ranks(unit[quick]))[0, 1] > _PROPORTIONAL


def _cost_of_a_token(timeline: RequestTimeline, work: PrefillWork) -> float:
    """From the largest groups, if the request admitted first in each missed the cache whole."""
    order = np.lexsort((-timeline.prompt, np.round(timeline.admitted / timeline.step), work.group))
    leader = order[np.searchsorted(work.group[order], np.arange(len(work.end)))]
    others = (np.bincount(work.group) - 1) * np.median(work.work)
    own = np.maximum(work.work - others, 0) * np.minimum(np.median(work.step) / work.step, 1)
    whole, step = TokenCost(1.0).time(timeline.prompt, timeline.prompt)[leader], _quick_step(work)
    by_size = np.argsort(own, kind="stable")
    measured = float(np.median((own / whole)[by_size[-MIN_FOR_COSTS:]]))
    large = by_size[own[by_size] > own[by_size[-MIN_FOR_COSTS:]].min() / _MAX_RESCALE]
    on_a_line = np.median(np.abs(own[large] / whole[large] / measured - 1)) < _ON_A_LINE
    certain = on_a_line and own[large].min() > step and len(large) >= 2 * MIN_FOR_COSTS
    return measured if certain else max(measured, step / USUAL_TOKENS_A_STEP)


def _share_out(timeline: RequestTimeline, work: PrefillWork, cost: TokenCost) -> Floats:
    """Divides each group's work among the requests in its steps, and returns their cached tokens."""
    prompt, repeated = timeline.prompt, left_by_last_turn(timeline)
    whole = cost.time(prompt, prompt)
    size = np.bincount(work.group)[work.group]
    each = work.work[work.group] / size
    hit = each < _HIT_FRACTION * whole
    new = lower_quantile(each[hit] if hit.any() else each, UNDISTURBED)
    usual = np.minimum(new, whole)
    expected = np.where(repeated > 0, cost.time(prompt, prompt - repeated), usual)
    opening = _opening_tokens(timeline, hit, new / cost.per_token)
    history = np.clip(cost.time(prompt, np.maximum(prompt - opening, 0)), expected, whole)
    # Those that had a step to themselves show whether misses lose the whole prompt, or only the history.
    missed = (size == 1) & (each > expected + _MEASURABLE_STEPS * timeline.step / 2)
    evicts = each[missed & (each < (history + whole) / 2)].sum() > each[missed].sum() / 2
    most = np.minimum(whole, work.most + _NOISE_STEPS * work.step[work.group])
    time = _divide(
        timeline, work, np.minimum(expected, most), np.minimum(history if evicts else expected, most), most
    )
    noise = np.maximum(_NOISE_STEPS * work.step[work.group], _NOISE_FRACTION * expected)
    cached = np.where(time > _MISS_FRACTION * whole, 0, prompt - cost.tokens(prompt, np.minimum(time, whole)))
    return np.where((repeated > 0) & (time < expected + noise), repeated, cached)


def _divide(
    timeline: RequestTimeline, work: PrefillWork, expected: Floats, likely: Floats, whole: Floats
) -> Floats:
    """Each request gets what is `expected` of it, and then in proportion up to what is `likely`.

    The rest goes to as few as can take it. A request whose prefill spans several steps had filled the budget,
    so it goes first. Then comes the one whose whole prompt would take closest to that time.
    """
    admitted, group, tolerance = timeline.admitted, work.group, timeline.step / 2
    by_admission = np.argsort(admitted, kind="stable")
    latest = np.full(len(work.end), -np.inf)
    np.maximum.at(latest, group, admitted)
    # A request is in every group from the first that admitted someone with it or after it, up to its own.
    joins = np.minimum(np.searchsorted(np.maximum.accumulate(latest), admitted - tolerance), group)
    request, present = ranges(joins[by_admission], group[by_admission] + 1)
    order = np.argsort(present, kind="stable")
    request, present = by_admission[request[order]], present[order]
    edges = np.searchsorted(present, np.arange(len(work.end) + 1))
    alone = np.diff(edges)[present] == 1
    time = np.bincount(request[alone], work.work[present[alone]], len(timeline)).astype(np.float64)
    for k in np.flatnonzero(np.diff(edges) > 1).tolist():
        rows = request[edges[k] : edges[k + 1]]
        rest = work.work[k]
        for level in (expected[rows] * (group[rows] == k), likely[rows]):
            owed = np.maximum(level - time[rows], 0)
            owed *= min(rest / max(owed.sum(), 1e-12), 1)
            time[rows] += owed
            rest -= owed.sum()
        room = np.maximum(whole[rows] - time[rows], 0)
        chunked = (group[rows] > k) | (admitted[rows] < latest[k] - tolerance)
        likeliest = np.lexsort((np.abs(room - rest) * ~chunked, ~chunked))
        before = np.cumsum(room[likeliest]) - room[likeliest]
        time[rows[likeliest]] += np.clip(rest - before, 0, room[likeliest])
    return time
