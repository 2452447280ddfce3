"""Fits an engine to a client's times, which do not say when a request was admitted.

Each is taken to be admitted just in time for its first token. The costs are then fitted without the waits,
and a limit is accepted only if a replay with it gives those waits.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from taillens_diagnosis.core.arrays import Floats, Mask, lower_quantile
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import AT_LIMIT, KV_FULL, MATERIAL, PEAK, QUICK, USUAL_TOKENS_A_STEP
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.limits import Admissions, Limit
from taillens_diagnosis.fit.problem import batch_sizes
from taillens_diagnosis.fit.search import Start, fit, fit_error, refit
from taillens_diagnosis.fit.timeline import MIN_FOR_COSTS, MIN_OUTPUT_TOKENS, SLACK_STEPS, RequestTimeline
from taillens_diagnosis.simulator.replay import replay
from taillens_diagnosis.simulator.workload import Times

_LIMIT_QUANTILES = (0.5, 0.8, 0.95, 1.0)  # of what the engine held when they ended: the values to try
_SLOT_STEPS = 8  # a prefill's fitted time may be too short by this much, as a slow launch takes several
_SPEEDS = (0.96, 1.0, 1.04)  # times the fitted costs: near saturation their error moves a wait by far more
_CLEARLY_BETTER = 0.6  # times the error of the rival explanation


def fit_at_client(
    unfitted: FittedReplay, kv_full: bool | None, starts: Sequence[Start]
) -> tuple[FittedReplay, Limit | None]:
    """`kv_full` is what other evidence says."""
    timeline = unfitted.timeline
    met, held = (_held_at(unfitted, moments) for moments in (timeline.arrival, timeline.first))

    def limited(fitted: FittedReplay, **limits: float) -> FittedReplay:
        fitted = fitted.with_limits(**limits)
        return behind(fitted, fitted.settings.max_num_seqs, fitted.settings.kv_cache_tokens)

    def behind(fitted: FittedReplay, sequences: float, tokens: float) -> FittedReplay:
        # Chosen by what each met on arriving. Chosen by their waits, the others would be the quick ones only.
        pinned = (met.sequences > sequences) | (met.tokens > KV_FULL * tokens)
        fitted = replace(fitted, pinned=pinned)
        return _readmitted(fit(fitted.with_requests(admitted=_as_slots_came_free(fitted)), starts))

    # Without the waits, a small token budget cannot be told from slow prefills, so it is not tried yet.
    rough = replace(unfitted, stated=unfitted.stated | {"max_num_batched_tokens"})
    rough = behind(rough, np.quantile(held.sequences, PEAK), np.quantile(held.tokens, PEAK))
    waited = timeline.timed & rough.pinned & _waited(rough.timeline, timeline.step)
    limit = _limit(rough, waited, held, kv_full) if waited.sum() >= MIN_FOR_COSTS else None
    fitted = limited(unfitted)
    if limit:
        rough = replace(rough, settings=unfitted.settings, stated=unfitted.stated)
        rival, fitted = fitted, limited(rough, **{limit.name: limit.value})
        # A small budget gives long waits too, but leaves no hard edge in what the engine holds.
        seen = kv_full or (
            _spread(held.held(limit.name), waited) < AT_LIMIT
            and _in_engine(fitted) < _in_engine(rival) / _CLEARLY_BETTER
        )
        if not seen and _error(fitted, waited) > _CLEARLY_BETTER * _error(rival, waited):
            fitted, limit = rival, None
    return _readmitted(refit(fitted)), limit


def _in_engine(fitted: FittedReplay) -> float:
    return fit_error(fitted.timeline, fitted.times)


def _spread(held: Floats, waited: Mask) -> float:
    """By what share the engine's peak exceeded what it usually held while requests waited."""
    return float(np.quantile(held, PEAK) / np.median(held[waited]) - 1)


def _waited(times: RequestTimeline | Times, step: float) -> Mask:
    return np.asarray(times.admitted - times.queued > SLACK_STEPS * step)


def _held_at(fitted: FittedReplay, moments: Floats) -> Admissions:
    """What the engine would have held, had it admitted each request then."""
    timeline = replace(fitted.timeline, queued=moments - SLACK_STEPS * fitted.timeline.step, admitted=moments)
    return Admissions.of(timeline, fitted.settings)


def _limit(fitted: FittedReplay, waited: Mask, at_first: Admissions, kv_full: bool | None) -> Limit | None:
    """The one that would explain those waits, if one would."""
    admissions = Admissions.of(fitted.timeline, fitted.settings)
    name, ambiguous = _likelier_limit(at_first, waited, kv_full)
    if name in fitted.stated:
        return None
    values = np.quantile(admissions.held(name)[waited], _LIMIT_QUANTILES, method="lower")
    least = np.quantile(at_first.held(name), PEAK, method="lower")
    tried = np.unique(np.maximum(values, least).round()).tolist()
    errors = {each: _error(fitted.with_limits(**{name: each}), waited) for each in tried}
    value = min(errors, key=errors.__getitem__)
    explains = kv_full or errors[value] < _CLEARLY_BETTER * _error(fitted, waited)
    if name == "max_num_seqs":
        value = float(least)  # the count that was seen; one more only makes up for an error in the costs
        # Memory that is reserved in advance preempts nobody, but unlike a cap it often leaves a slot empty.
        empty = (fitted.timeline.admitted - _slots_free(fitted.timeline, value))[waited]
        ambiguous |= bool(np.mean(empty > _SLOT_STEPS * fitted.timeline.step) > MATERIAL)
    return Limit(name, value, ambiguous) if explains else None


def _likelier_limit(at_first: Admissions, waited: Mask, kv_full: bool | None) -> tuple[str, bool]:
    """The one that the engine seldom exceeded, and whether the other would look the same."""
    sequences, tokens = _spread(at_first.sequences, waited), _spread(at_first.tokens, waited)
    if kv_full or tokens < _CLEARLY_BETTER * sequences:
        return "kv_cache_tokens", False
    # Requests of one length fill a cap and a KV cache alike.
    return "max_num_seqs", kv_full is None and (tokens < AT_LIMIT or sequences > _CLEARLY_BETTER * tokens)


def _error(fitted: FittedReplay, waited: Mask) -> float:
    """Of the TTFT's logarithm in a free replay, over those that waited in it or in the run."""
    timeline, errors = fitted.timeline, []
    for speed in _SPEEDS:
        times = replay(
            fitted.workload, replace(fitted, costs=fitted.costs.scaled(speed)), clients=timeline.loop
        )
        modelled, seen = (each.first - each.entry + timeline.step for each in (times, timeline))
        who = waited | (timeline.timed & _waited(times, timeline.step))
        errors.append(float(np.abs(np.log(modelled / seen))[who].mean()))
    return min(errors)


def with_admissions(timeline: RequestTimeline) -> RequestTimeline:
    """Before any fit. Prompts are computed in the order of their first tokens, each as late as it can be."""
    step, order = timeline.step, np.argsort(timeline.first, kind="stable")
    work = timeline.computed * _token_cost(timeline)
    together = np.cumsum(np.diff(timeline.first[order], prepend=-np.inf) > step / 2)
    done = np.cumsum(work[order])
    latest = np.minimum.accumulate((timeline.first[order] - done)[::-1])[::-1] + done - work[order]
    start = np.empty(len(timeline))
    start[order] = latest[np.searchsorted(together, together)]
    # An empty prefill takes its own step, and with async scheduling the one before.
    fixed = np.clip(lower_quantile(start - timeline.arrival, QUICK), step, 2 * step)
    admitted = np.clip(start - fixed, timeline.arrival, timeline.first)
    # An arrival waits for the running step, and a prefill makes that long.
    running = concurrency_at(admitted, timeline.first, timeline.arrival) > (admitted == timeline.arrival)
    firsts = np.r_[timeline.first[order], np.inf]
    queued = np.where(running, firsts[np.searchsorted(firsts, timeline.arrival)], timeline.arrival)
    return replace(timeline, queued=np.minimum(queued, admitted), admitted=admitted)


def _readmitted(fitted: FittedReplay) -> FittedReplay:
    """With each prefill as long as in the replay, and the fitted time on the way to the engine."""
    timeline, times = fitted.timeline, fitted.times
    entry = np.minimum(timeline.arrival + fitted.costs.frontend_overhead, timeline.first)
    admitted = np.clip(timeline.first - (times.first - times.admitted), entry, timeline.first)
    admitted = _as_slots_came_free(fitted.with_requests(entry=entry, admitted=admitted))
    queued = np.clip(entry + times.queued - timeline.entry, entry, admitted)
    return fitted.with_requests(entry=entry, queued=queued, admitted=admitted)


def _as_slots_came_free(fitted: FittedReplay) -> Floats:
    """Behind a cap the ends show the admissions, unless the engine was too busy to take the slot then."""
    timeline = fitted.timeline
    free = _slots_free(timeline, fitted.settings.max_num_seqs)
    took = (free > timeline.entry) & (free < timeline.first)
    took &= timeline.admitted - free < _SLOT_STEPS * timeline.step
    return np.where(took & fitted.pinned, free, timeline.admitted)


def _slots_free(timeline: RequestTimeline, cap: float) -> Floats:
    """When each request's slot came free."""
    free = np.full(len(timeline), -np.inf)
    if cap < len(timeline):
        free[np.argsort(timeline.first, kind="stable")[int(cap) :]] = np.sort(timeline.finish)[: -int(cap)]
    return free


def _token_cost(timeline: RequestTimeline) -> float:
    """From how much the prompts that came during an answer lengthened it. Quick first tokens bound it."""
    tokens, step = timeline.computed, timeline.step
    longer = timeline.timed & (tokens >= np.median(tokens[timeline.timed]))
    most = lower_quantile(((timeline.first - timeline.arrival) / tokens)[longer], QUICK)
    usable = timeline.timed & (timeline.output > MIN_OUTPUT_TOKENS)
    if not usable.any():
        return most
    steps, decode = timeline.decode_steps, np.maximum(timeline.finish - timeline.first, step)
    met = _prefilled_by(timeline, timeline.finish + step / 2) - _prefilled_by(
        timeline, timeline.first + step / 2
    )
    columns = (np.c_[steps, steps * batch_sizes(timeline), met] / decode[:, None])[usable]
    found = nnls(columns, np.ones(len(columns)))[0][-1] or step / USUAL_TOKENS_A_STEP
    return float(min(found, most))


def _prefilled_by(timeline: RequestTimeline, moments: Floats) -> Floats:
    return concurrency_at(timeline.first, np.full(len(timeline), np.inf), moments, timeline.computed)
