"""Whether one side's engine is slower, judged without a model: for a side that could not be fitted."""

import numpy as np

from taillens_diagnosis.compare.replays import LIKE_REQUESTS, Slowdown, like_for_like
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import LARGEST_TEST, MIN_EFFECT
from taillens_diagnosis.core.traffic import Traffic

_MOMENTS = np.linspace(0.1, 0.9, 5)  # of a request's decode, at which its batch is counted


def observed_slowdown(quick: Traffic, slow: Traffic) -> Slowdown | None:
    """Prefill among prompts of like length, and decode against batches that were at least as large."""
    quick, slow = _timed(quick), _timed(slow)
    if min(len(quick), len(slow)) < LIKE_REQUESTS:
        return None
    prefill = like_for_like(quick.prompt_tokens, quick.prefill, slow.prompt_tokens, slow.prefill)
    order = np.argsort(batches := _batch_tokens(quick))
    first = np.searchsorted(batches[order], _batch_tokens(slow))
    matched = first <= len(quick) - LIKE_REQUESTS
    if matched.mean() < 1 / 4:
        return None
    usual = np.median(_pace(quick)[order][first[matched, None] + np.arange(LIKE_REQUESTS)], axis=1)
    decode = float(np.median(_pace(slow)[matched] / usual))
    # Both must be slower, since cache misses would slow only prefill.
    return Slowdown(decode, prefill) if min(decode, prefill) > MIN_EFFECT else None


def _timed(own: Traffic) -> Traffic:
    timed = own.completed & (own.prefill > 0) & (_pace(own) > 0) & (own.arrival >= 0)
    return own.take(np.flatnonzero(timed & (own.prompt_tokens > 0))[:LARGEST_TEST])


def _pace(traffic: Traffic) -> Floats:
    return traffic.decode / traffic.token_gaps


def _batch_tokens(traffic: Traffic) -> Floats:
    """For each request, the mean context of all that decoded beside it on its replica."""
    first, tokens = traffic.arrival + traffic.ttft, traffic.prompt_tokens + traffic.output_tokens / 2
    found, (codes, _) = np.zeros(len(traffic)), traffic.codes("replica")
    for own in (codes == code for code in np.unique(codes)):
        since, length = first[own], traffic.decode[own]
        at = [
            concurrency_at(since, since + length, since + share * length, tokens[own]) for share in _MOMENTS
        ]
        found[own] = np.mean(at, axis=0)
    return found
