"""Prefill and decode pools: each replica's role, and the load of one that only prefills."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.thresholds import QUICK, SAME
from taillens_diagnosis.measure.samples import ONE_TOKEN
from taillens_diagnosis.scrapes.history import Histogram, History, ratio
from taillens_diagnosis.scrapes.load import Load, quantile

BACKLOG_S = 15  # of scrapes, over which a prefill queue is judged: chance bunches a few prompts
_ALL_LOADED = 0.99  # of the uncached prompt tokens: host memory never holds a conversation's new turn
_USUAL_PREFILLS = 2  # a request takes its own, and waits out the running one


class PrefillLoad(Load):
    """Its steps have no usual length, and a prompt is admitted to wait out the others of its step.

    So its pace is the time of a prompt token, and any time beyond the usual prefills counts as waiting.
    """

    only_prefills = True

    def step_over(self, seconds: float, without: Mask | None = None) -> Floats:
        return np.full(len(self.history.seconds), np.nan)

    @cached_property
    def token_s(self) -> float:
        """The lower of two bounds: by the latency at quiet times, and by the clock at the busiest."""
        history = self.history
        latency_s = history.gained(Signal.PREFILL_SUM, Signal.E2E_SUM)
        quiet = quantile(ratio(latency_s, self.computed * (latency_s > 0)), QUICK)
        busiest = quantile(history.ratio_around(history.seconds, self.computed, BACKLOG_S), 0)
        return float(np.nan_to_num(np.fmin(quiet, busiest)))

    @cached_property
    def usual_ttft(self) -> float:
        return _USUAL_PREFILLS * self.token_s * self.usual_prompt

    @cached_property
    def lifetime_s(self) -> float:
        return self.usual_ttft or self.history.spacing_s

    @cached_property
    def counts_tokens_late(self) -> bool:
        return False  # a request ends with its first token

    @cached_property
    def spent_s(self) -> Floats:
        """Not by E2E, which in SGLang includes waits for the decode replica."""
        return self.queued_s + self.history.counters.get(Signal.PREFILL_SUM, self.token_s * self.computed)

    @cached_property
    def running_s(self) -> Floats:
        return np.minimum(self.spent_s, _USUAL_PREFILLS * self.token_s * self.computed)

    @cached_property
    def waiting_s(self) -> Floats:
        return self.spent_s - self.running_s


def loads_of(histories: Sequence[History]) -> list[Load]:
    """Labels alone do not make pools: llm-d calls a replica that does both halves `decode`."""
    prefill_tokens, other_tokens = Counter[str | None](), Counter[str | None]()
    for each in histories:
        tokens = prefill_tokens if _only_prefills(each) else other_tokens
        tokens[each.model] += round(each.gained(Signal.PROMPT_TOKENS).sum())

    def decodes(history: History) -> bool:
        loaded, prefilled = history.gained(Signal.LOADED_TOKENS).sum(), prefill_tokens.get(history.model)
        if Signal.LOADED_TOKENS in history.counters and not history.role:
            uncached = (history.gained(Signal.PROMPT_TOKENS) - history.gained(Signal.PREFIX_HITS)).sum()
            return bool(loaded and (prefilled or loaded >= _ALL_LOADED * uncached))
        if history.role:
            return bool(loaded or prefilled is not None or Signal.PREALLOCATING in history.gauges)
        return bool(prefilled and abs(other_tokens[history.model] / prefilled - 1) <= SAME - 1)

    decoders = {each.replica: each.model for each in histories if not _only_prefills(each) and decodes(each)}
    return [
        PrefillLoad(replace(each, role="prefill" if each.model in decoders.values() else each.role))
        if _only_prefills(each)
        else Load(replace(each, role="decode" if each.replica in decoders else None))
        for each in histories
    ]


def counts_in_whole(prefill: Load, signal: Signal) -> bool:
    """Both halves count a request and its tokens. Only the times up to the first token add up."""
    kind, _, part = signal.rpartition("_")
    # SGLang's prefill replica observes no TTFT, since its decode replica times the whole request.
    in_turn = kind in ("ttft", "e2e") and prefill.history.gained(Signal.TTFT_COUNT).any()
    return signal is Signal.FAILED or (part != "count" and bool(in_turn or kind in ("queue", "prefill")))


def of_both_halves(first: Histogram, last: Histogram) -> Histogram:
    """Bounds on a sum of two times that hold however the halves pair up. Not every request has a first."""
    total = last.counts.sum()
    over = [np.minimum(each.counts.sum() - np.cumsum(each.counts[0]), total) for each in (first, last)]

    def histogram(edges: Floats, above: Floats) -> Histogram:
        return Histogram(edges, -np.diff(np.minimum(above, total), prepend=total)[None, :])

    # A sum is over a limit at least as often as either half, and only if one is over its part of it.
    edges, *places = np.intersect1d(first.edges, last.edges, return_indices=True)
    least = histogram(edges, np.maximum(over[0][places[0]], over[1][places[1]]))
    sums, place = np.unique(np.add.outer(first.edges, last.edges).round(9), return_inverse=True)
    most = np.full(len(sums), total)
    np.minimum.at(most, place.ravel(), np.add.outer(*over).ravel())
    return least._replace(at_most=histogram(sums, np.minimum.accumulate(most)))


def _only_prefills(history: History) -> bool:
    output, completed = (history.gained(each).sum() for each in (Signal.OUTPUT_TOKENS, Signal.COMPLETED))
    return history.role == "prefill" or (not history.role and 0 < output < ONE_TOKEN * completed)
