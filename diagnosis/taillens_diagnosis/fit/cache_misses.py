"""Finds the prefixes that were recomputed although they used to hit, or a last turn had left them."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import bdtrc

from taillens_diagnosis.core.arrays import Floats, Mask, change_point, lower_quantile, rolling_mean
from taillens_diagnosis.core.thresholds import CHANCE, FEW, MATERIAL, MIN_REPEATS, PEAK, UNDISTURBED
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.prefix_cache import left_by_last_turn
from taillens_diagnosis.fit.timeline import NEIGHBOURS, RequestTimeline

NOTICEABLE_STEPS = 2  # recomputing that took less time than this is within the noise of an inferred count
_KEPT_PREFIX = 0.2  # of its prompt: a miss that still hit this much was evicted, and not rewritten
_USUAL_SHARE = 1 / 3  # of the requests so far: a hit rate that held for fewer is not the usual one
SIMILAR_PROMPTS = (0.25, 1.25)  # the usual hit, as a share of the prompts, for them to be the same traffic
_MIN_RISE = 3.0  # times the earlier share of misses, for a rise to count


class Misses(NamedTuple):
    usually_cached: Floats  # each request's cached tokens, had the cache gone on hitting
    widespread: Mask  # missed because of the cache's state, and not for something in its own prompt
    evicted: Mask  # a larger cache would have held it
    certain: bool = True  # otherwise they may be new prompts after a shared prefix


def find_misses(fitted: FittedReplay, usual_tokens: float) -> Misses:
    """`usual_tokens` is what the cache held for a request in another run."""
    timeline = fitted.timeline
    cached, nobody = timeline.cached, np.zeros(len(timeline), dtype=np.bool_)
    if not cached.any() and not usual_tokens:
        return Misses(cached, nobody, nobody)
    noticeable = NOTICEABLE_STEPS * timeline.step / max(fitted.costs.prefill_token, 1e-30)
    repeated = left_by_last_turn(timeline)
    forgotten = repeated - cached > noticeable
    kept_prefix = cached > _KEPT_PREFIX * timeline.prompt
    evicted = (repeated > cached) & kept_prefix & ((forgotten & kept_prefix).sum() >= MIN_REPEATS)
    often = forgotten.sum() > MATERIAL * (repeated > 0).sum()
    earlier = np.maximum(_while_most_miss(timeline, usual_tokens), _after_a_rise(timeline, noticeable))
    if not repeated.any() and not (earlier > cached).any():
        return _perhaps_evicted(timeline, kept_prefix, noticeable)
    usual = np.where(forgotten | evicted, repeated, np.where(repeated > 0, cached, earlier))
    return Misses(usual, (usual > cached) & ((earlier > cached) | evicted | often), evicted)


def _perhaps_evicted(timeline: RequestTimeline, kept_prefix: Mask, noticeable: float) -> Misses:
    """Without sessions: many prompts hit only in part, while others that are as long hit nearly whole."""
    usual = lower_quantile(timeline.computed, UNDISTURBED)
    heavy = timeline.computed > usual + noticeable
    partial = heavy & kept_prefix
    if partial.mean() >= FEW:
        as_long = timeline.prompt >= np.median(timeline.prompt[partial])
        if (~heavy[as_long]).mean() > MATERIAL:
            return Misses(
                np.where(partial, timeline.prompt - usual, timeline.cached),
                partial,
                partial & False,
                certain=False,
            )
    return Misses(timeline.cached, partial & False, partial & False)


def _while_most_miss(timeline: RequestTimeline, usual_tokens: float) -> Floats:
    """Where the hits around a request have fallen to under half of what they had been for a while."""
    recent, prompts = (rolling_mean(each, NEIGHBOURS) for each in (timeline.cached, timeline.prompt))
    held = sliding_window_view(np.r_[np.zeros(NEIGHBOURS - 1), recent], NEIGHBOURS).min(axis=1)
    so_far = np.cumsum(timeline.cached) / np.arange(1, len(timeline) + 1)
    held, so_far = np.maximum.accumulate([held, so_far], axis=1)
    usual = np.maximum(held * (so_far > _USUAL_SHARE * held), usual_tokens)
    low, high = SIMILAR_PROMPTS
    lost = (recent < usual / 2) & (usual >= low * prompts) & (usual <= high * prompts)
    return np.where(lost, np.clip(np.floor(usual), timeline.cached, timeline.prompt - 1), timeline.cached)


def _after_a_rise(timeline: RequestTimeline, noticeable: float) -> Floats:
    """Where, from some moment on, clearly more of the same kind of prompts miss."""
    hit = timeline.cached > timeline.computed
    if hit.sum() < NEIGHBOURS:
        return timeline.cached
    usual = lower_quantile(timeline.computed[hit], UNDISTURBED)
    shortest, longest = np.quantile(timeline.prompt[hit], [1 - PEAK, PEAK])  # the others are new traffic
    heavy = timeline.computed > usual + noticeable
    missed = heavy & (timeline.prompt >= shortest) & (timeline.prompt <= longest)
    cut = change_point(missed, rise=True)
    before, after = missed[:cut], missed[cut:]
    if min(len(before), len(after)) < NEIGHBOURS or hit[:cut].mean() < 0.5:
        return timeline.cached
    if after.mean() < max(_MIN_RISE * before.mean(), FEW):
        return timeline.cached
    if bdtrc(after.sum() - 1, missed.sum(), len(after) / len(missed)) > CHANCE:
        return timeline.cached
    lost = heavy & (np.arange(len(timeline)) >= cut) & (timeline.prompt <= longest * SIMILAR_PROMPTS[1])
    return np.where(lost, np.maximum(np.floor(timeline.prompt - usual), timeline.cached), timeline.cached)
