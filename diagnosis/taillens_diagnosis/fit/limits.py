"""Finds the limit that held requests in the queue: a cap on sequences, or the KV cache.

Behind a limit, a waiting request gets in just when another ends. A cap then keeps the count of running
requests flat. If the count varies, what they compete for is memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.intervals import concurrency_at, union
from taillens_diagnosis.core.thresholds import (
    AT_LIMIT,
    MIN_EFFECT,
    MIN_FOR_MEDIAN,
    MIN_REPEATS,
    MOST,
    PEAK,
    SAME,
)
from taillens_diagnosis.fit.timeline import ONE_STEP, RequestTimeline
from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.policies.prefill_first import LEAST_RATIO, MOST_ALLOWANCE

_NEAR = 0.8  # of a limit: tokens in flight are estimates, and a preempted request still counts in them
_HIGH = 0.6  # a wait at under this share of the engine's peak load is not for a limit
_MIN_IDLE_WAIT = 0.1  # of the waiting: a token budget holds requests only while prompts are being computed
_AT_A_LIMIT = 0.7  # of the waiting must be at a cap, or end as another request does
_FLAT_TOKENS = 0.08  # mean deviation of the tokens in flight; one request in a large batch
_CAPACITY_QUANTILE = 0.95  # of the tokens while others wait: an admission leaves up to a request's worth free
_MOSTLY_RESERVED = 2.0  # reserved over used tokens, from which max_tokens makes all requests look alike
# An engine that held this many times a limit had another one. Requests are counted, tokens only estimated.
OVER_LIMIT = {"max_num_seqs": SAME, "kv_cache_tokens": MIN_EFFECT}
# Of a request's max_tokens, the share that each policy keeps free.
_RESERVES = {"prefill_first": 2 * LEAST_RATIO, "mixed_chunks": 2 * LEAST_RATIO, "reserve_max_tokens": 1.0}


class Limit(NamedTuple):
    name: str  # a field of `Settings`
    value: float
    ambiguous: bool = False  # the other limit would look the same


@dataclass(frozen=True)
class Admissions:
    """What the engine held just after each request was let in."""

    step: float
    moment: Floats
    wait: Floats
    delayed: Mask
    idle_wait: Floats  # of each wait, the time in which no prompt was being computed
    freed: Mask  # let in just as another request ended
    sequences: Floats
    used_tokens: Floats
    tokens: Floats  # with those that the policy reserves

    @classmethod
    def of(cls, timeline: RequestTimeline, settings: Settings) -> "Admissions":
        admitted, first, finish, step = timeline.admitted, timeline.first, timeline.finish, timeline.step
        wait = admitted - timeline.queued
        delayed = (wait > step) & timeline.own
        if not delayed.any():
            return cls(step, admitted, wait, delayed, wait * 0, delayed, wait * 0, wait * 0, wait * 0)
        idle_wait = wait - union(admitted - step, first).covered(timeline.queued, admitted)
        ends = np.r_[-np.inf, np.sort(finish)]
        freed = admitted - ends[np.searchsorted(ends, admitted + step / 4) - 1] < ONE_STEP * step
        moments = admitted + step / 4
        rate = (timeline.output - 1) / np.maximum(finish - first, step)
        growing, since = (concurrency_at(first, finish, moments, weight) for weight in (rate, rate * first))
        output = moments * growing - since
        prompts = settings.shared_kv_tokens + concurrency_at(
            admitted, finish, moments, timeline.prompt - timeline.shared
        )
        share = _RESERVES.get(settings.scheduler, 0.0)
        most = timeline.max_tokens if share == 1 else np.minimum(timeline.max_tokens, MOST_ALLOWANCE)
        reserved = share * np.maximum(concurrency_at(admitted, finish, moments, most) - output, 0)
        sequences = concurrency_at(admitted, finish, moments)
        return cls(
            step,
            admitted,
            wait,
            delayed,
            idle_wait,
            freed,
            sequences,
            prompts + output,
            prompts + output + reserved,
        )

    def take(self, rows: Mask) -> "Admissions":
        return replace(self, **{name: each[rows] for name, each in vars(self).items() if name != "step"})

    def held(self, limit: str) -> Floats:
        return self.sequences if limit == "max_num_seqs" else self.tokens

    def behind(self, limit: str, settings: Settings) -> Mask:
        value, held = getattr(settings, limit), self.held(limit)
        # SGLang's reserve swings between a tenth and seven tenths of the output to come.
        roughly = self.freed & (held >= _HIGH * value) & (limit == "kv_cache_tokens")
        return np.asarray(self.delayed & ((held >= _NEAR * value) | roughly))

    def limit(self, kv_full: bool | None, in_order: bool, whole_run: bool = True) -> Limit | None:
        """The limit that would explain the waits, if one would. `kv_full` is what the samples say.

        With `whole_run`, the engine must also never have held much more.
        """
        if not self.delayed.any():
            return None
        high = self.delayed & np.any(
            [each >= _HIGH * np.quantile(each, PEAK) for each in (self.sequences, self.tokens)],
            axis=0,
        )
        high = high if whole_run else self.delayed
        occasions = len(np.unique(np.round(self.moment[high] / self.step)))
        if occasions < MIN_REPEATS:  # a backlog that merely spills is let in at once
            return None
        weights, sequences, tokens = self.wait[high], self.sequences[high], self.tokens[high]
        count, held = (_quantile(values, weights, 0.5) for values in (sequences, tokens))
        waits_idly = self.idle_wait[high].sum() > _MIN_IDLE_WAIT * weights.sum()
        # An engine that is always computing a prompt has no idle waits, but many late admissions.
        if not (waits_idly or kv_full or min(occasions, count) >= MIN_FOR_MEDIAN):
            return None
        top_count, top_tokens = (
            np.quantile(each, PEAK) * whole_run for each in (self.sequences, self.tokens)
        )
        at_count = np.average(np.abs(sequences - count) <= np.floor(AT_LIMIT * count), weights=weights)
        # On a client's clock, a request can seem to start just before the one in the only slot ends.
        capped = at_count >= _AT_A_LIMIT and top_count <= max(OVER_LIMIT["max_num_seqs"] * count, 2)
        flat = np.average(np.abs(tokens / held - 1), weights=weights) <= max(_FLAT_TOKENS, 0.5 / count)
        flat &= top_tokens <= held * max(OVER_LIMIT["kv_cache_tokens"], 1 + 1 / count)
        freed = waits_idly and np.average(self.freed[high], weights=weights) >= _AT_A_LIMIT
        reserves = held > _MOSTLY_RESERVED * _quantile(self.used_tokens[high], weights, 0.5)
        capacity = Limit("kv_cache_tokens", float(np.ceil(_quantile(tokens, weights, _CAPACITY_QUANTILE))))
        if kv_full and (flat or not capped):
            return capacity
        if capped:
            cap = _quantile(sequences, weights, MOST)
            return Limit("max_num_seqs", cap, ambiguous=bool(reserves and flat and in_order))
        # A policy that reserves memory is full while its gauge is low.
        return capacity if (flat or freed) and in_order and (kv_full is not False or reserves) else None


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))
