"""Long prompts and cache misses: more prompt tokens to compute, for no more requests."""

from typing import NamedTuple

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import FEW, MAJORITY, MIN_FOR_MEDIAN, MOST, NEARLY_ALL, SIGMAS
from taillens_diagnosis.core.words import count, round_down
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.load import MIN_INTERVALS, SHARE_S, Load

_LONGER = 4  # times the length of most prompts, from which one is long
_LONG_TTFTS = 2  # a long prompt's prefill takes this many usual TTFTs, or nobody notices it
_SIGMAS_AT_GAP = 3  # of extra prompt tokens suffice beside a long gap between tokens, which is evidence too
_ONE_PROMPT_S = 20  # between scrapes: over a longer time, many ordinary prompts look like one long one
_MOST_BLOCKS = 100  # of requests, each with its hit rate; each is compared with all before it
_MISS_RATIO = 2  # a fall in hits multiplies the share of the prompts that is computed by this


class _Long(NamedTuple):
    tokens: Floats
    prompts: Floats
    shortest: float  # in tokens
    # Whether their whole length is ordinary, so that they are long only for missing the cache.
    ordinary: bool | None


def take_prompts(account: Account, gaps: Floats) -> None:
    """A fall in hits makes prompts long, and long prompts lower the hit rate, so both are weighed here."""
    load = account.load
    if np.isnan(load.token_s) or len(load.step) < MIN_INTERVALS:
        return
    long = _long_by_histogram(load) or _long_by_tokens(load, gaps)
    missed = _take_fall_in_hits(account, long)
    tokens = long.tokens * ~missed * load.history.unbroken
    if not tokens.any():
        return
    prompts = long.prompts * (tokens > 0)
    many = f"about {count(max(round(prompts.sum()), 1), 'prompt')}"
    size = f"{round_down(long.shortest):,}+ tokens"
    if long.ordinary is None:
        cause, evidence = Cause.UNEXPLAINED, f"{many} had {size} to compute, being long or missing the cache"
    elif long.ordinary:
        cause, evidence = Cause.PREFIX_CACHE_MISS, f"{many} had {size} to compute, where most such are cached"
    else:
        cause, evidence = Cause.MIXED_BATCH, f"{many} of {size} came among much shorter ones"
    account.take_pauses(cause, np.minimum(tokens * load.token_s, load.history.seconds), prompts, evidence)


def _mostly_cached(load: Load) -> bool:
    return bool(load.cached.sum() > MAJORITY * load.prompt.sum())


def _long_by_histogram(load: Load) -> _Long | None:
    history = load.history
    whole = history.histograms.get(Signal.PROMPT_BUCKET)
    cached = _mostly_cached(load)
    histogram = history.histograms.get(Signal.COMPUTED_BUCKET) or (None if cached else whole)
    if histogram is None or not histogram.counts.any():
        return None
    low = histogram.lower_edges
    middle = np.sqrt(low * np.minimum(histogram.edges, 2 * low))
    long = low >= _LONGER * histogram.edges[histogram.bucket_of(MOST)]
    long &= middle * load.token_s >= _LONG_TTFTS * load.usual_ttft
    counts = histogram.counts * long
    tokens, prompts = (
        history.earlier(each, load.lifetime_s) for each in (counts @ middle, counts.sum(axis=1))
    )
    shortest = low[histogram._replace(counts=counts).bucket_of(0.25)]
    ordinary = False
    if cached and whole and np.array_equal(whole.edges, histogram.edges):
        uncached = np.nan_to_num(ratio(counts.sum(axis=0), whole.counts.sum(axis=0))) >= MAJORITY
        ordinary = bool((counts @ (middle * uncached)).sum() < (1 - MOST) * tokens.sum())
    return _Long(tokens, prompts, float(shortest), ordinary)


def _long_by_tokens(load: Load, gaps: Floats) -> _Long:
    """A prompt is admitted and counted in different intervals, so its neighbours must not make up for it."""
    history, usual = load.history, load.usual_prompt
    extra = load.computed - usual * load.prompts
    wide, prompts = (history.around(each, 3 * history.spacing_s) for each in (extra, load.prompts))
    extra = np.minimum(extra, wide)
    # Ordinary prompts are taken to vary by as much as their mean.
    long = extra > SIGMAS * usual * np.sqrt(np.maximum(load.prompts, 1))
    at_gap = load.near(gaps > 0) & (wide > _SIGMAS_AT_GAP * usual * np.sqrt(prompts))
    at_gap &= (extra > wide / 2) & ~history.near(long)
    extra, long = np.where(at_gap, wide, extra), long | at_gap
    long &= ~load.near(load.surge) & (history.spacing_s <= _ONE_PROMPT_S)
    long &= extra * load.token_s >= _LONG_TTFTS * load.usual_ttft
    shortest = float(np.quantile(extra[long], 0.25)) if long.any() else 0.0
    unclear = _mostly_cached(load) and shortest < _LONGER * load.prompt.sum() / max(load.admitted.sum(), 1)
    return _Long(extra * long, long.astype(np.float64), shortest, None if unclear else False)


def fell_from(miss: float) -> float:
    """The share of the prompt tokens that must be computed now, for the hits to have fallen."""
    return max(_MISS_RATIO * miss, miss + FEW)


def _take_fall_in_hits(account: Account, long: _Long) -> Mask:
    """Each block of requests is compared with earlier ones only, since a cache starts cold."""
    load = account.load
    total = np.cumsum(load.admitted)
    size = max(MIN_FOR_MEDIAN, total[-1] / _MOST_BLOCKS)
    _, block = np.unique(
        np.minimum(total - load.admitted, max(total[-1] - size, 0)) // size, return_inverse=True
    )
    requests, prompt, cached, new = (
        np.bincount(block, each).astype(np.float64)
        for each in (load.prompts, load.prompt, load.cached, long.tokens * (long.ordinary is False))
    )
    miss, each_cached = 1 - ratio(cached, prompt), ratio(cached, requests)
    before, cached_before = np.full((2, len(miss)), np.nan)
    for place in range(1, len(miss)):
        best = np.argsort(miss[:place])[(place - 1) // 4]
        before[place], cached_before[place] = miss[best], each_cached[best]
    without_new = 1 - ratio(cached, np.maximum(prompt - 1.5 * new, cached))
    least = np.array([fell_from(each) for each in before])
    # Long new prompts lower the hit rate too, but not the cached tokens of a request.
    fell = (without_new >= least) | ((miss >= least) & (each_cached < NEARLY_ALL * cached_before))
    if load.history.spacing_s * len(block) / len(miss) < SHARE_S:  # one brief block is not enough
        fell &= np.r_[False, fell[:-1]] | np.r_[fell[1:], False]
    if fell.any():
        was, now = 1 - np.median(before[fell]), cached[fell].sum() / prompt[fell].sum()
        evidence = f"the prefix cache's hit rate fell from {was:.0%} to {now:.0%} of the prompt tokens"
        missed_s = np.nan_to_num((miss - before) * fell)[block] * load.prompt * load.token_s
        missed_s = np.minimum(missed_s, load.history.seconds)
        account.take_pauses(Cause.PREFIX_CACHE_MISS, missed_s, load.admitted * fell[block], evidence)
        account.take(Cause.PREFIX_CACHE_MISS, fell[block], evidence)
    return np.asarray(fell[block])
