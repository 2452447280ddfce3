"""Candidate values for the discrete settings, which gradient descent cannot find."""

from collections.abc import Callable, Iterator

import numpy as np

from taillens_diagnosis.core.arrays import lower_quantile
from taillens_diagnosis.core.thresholds import PEAK
from taillens_diagnosis.fit.problem import batch_sizes
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Settings

Candidates = Iterator[tuple[Costs, Settings]]

_LIMIT_POWERS = range(4, 22)  # 16 to 2M tokens; each candidate costs a replay, so all ranges here are bounded
_BUDGET_RANGE = np.array([1 / 512, 4])  # times the longest prompt; above 1, prompts still share a budget
_MANY_CHUNKS = 4  # steps for the median prompt, from which its prefill time is mostly a count of steps
_GRAPH_QUANTILES = (0.05, 0.98)  # of prompt lengths: a capture size shows only with prompts on both sides
_EAGER_START = 0.7  # of the one launch cost fitted so far: where the search starts; empirical
_GRAPH_START = 0.95  # likewise, for a launch from a CUDA graph
# A shared prefix is part of the shortest prompts, and matters only if they are not far below the median.
_MAX_PROMPT_RATIO = 3
_PREFIX_FRACTIONS = np.array([0.25, 0.5, 0.75, 0.95])  # of the shortest prompts
_PREFIX_ADJUSTMENTS = np.array([0.85, 1.15])  # times the current prefix, to land between those fractions
_EXPERTS_HALF_READ_AT = (5.0, 11.0, 22.0)  # tokens, where each picks one expert in 8, in 16 or in 32
_EXPERTS_START = 0.8  # of the cost of a batch, that a search first puts down to experts
_CAPS_PER_BUDGET = (2, 4, 8)  # how many capped prompts fill the token budget


def _powers_of_two(low: float, high: float) -> list[float]:
    """People set token limits to these, or leave them off."""
    return [*(2.0**power for power in _LIMIT_POWERS if low <= 2**power <= high), np.inf]


def _budgets(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    tokens = timeline.computed
    steps_in_prefill = (timeline.first - timeline.admitted) / timeline.step
    cheap = costs._replace(prefill_token=0.0, attention=0.0, prefill_launch=0.0)  # the steps are the time
    for budget in _powers_of_two(*(_BUDGET_RANGE * tokens.max())):
        candidate = settings._replace(max_num_batched_tokens=budget)
        yield costs, candidate
        if not settings.chunked_prefill and budget < tokens.max():
            candidate = candidate._replace(chunked_prefill=True)
            yield costs, candidate
        chunks = lower_quantile(tokens, 0.5) / budget
        if chunks > 1:
            yield cheap, candidate
        if chunks > _MANY_CHUNKS and not timeline.cached.any():
            # Fewer steps than the prompt needs mean a cached prefix.
            prefix = lower_quantile(tokens - budget * steps_in_prefill, 0.5)
            yield cheap, candidate._replace(shared_prefix_tokens=max(np.floor(prefix), 0.0))


def _graph_sizes(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    tokens, launch = timeline.computed, costs.prefill_launch
    costs = costs._replace(eager_launch=launch * _EAGER_START, prefill_launch=launch * _GRAPH_START)
    for size in _powers_of_two(*(lower_quantile(tokens, q) for q in _GRAPH_QUANTILES))[:-1]:
        yield costs, settings._replace(max_cudagraph_capture_size=size)


def _prefixes(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    usual, shortest = np.quantile(timeline.prompt, [0.5, 1 - PEAK], method="lower")
    now = settings.shared_prefix_tokens
    if shortest < usual / _MAX_PROMPT_RATIO or timeline.cached.any():
        return
    for prefix in np.floor(np.r_[shortest * _PREFIX_FRACTIONS, now * _PREFIX_ADJUSTMENTS]):
        if max(prefix, now) < usual:
            rescaled = costs._replace(prefill_token=costs.prefill_token * (usual - now) / (usual - prefix))
            yield rescaled, settings._replace(shared_prefix_tokens=float(prefix))


def _prefill_caps(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    budget = settings.max_num_batched_tokens
    if np.isfinite(budget):
        for n in _CAPS_PER_BUDGET:
            for cap, total in ((budget / n, budget), (budget, budget * n)):
                yield costs, settings._replace(long_prefill_token_threshold=cap, max_num_batched_tokens=total)


def _schedulers(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    """Whether decodes share a step with prefills shows in the times. The other rules show only at a limit."""
    other = "mixed_chunks" if settings.scheduler == "prefill_first" else "prefill_first"
    yield costs, settings._replace(scheduler=other, chunked_prefill=True)


def _expert_counts(timeline: RequestTimeline, costs: Costs, settings: Settings) -> Candidates:
    """Each starts with the usual batch's cost unchanged."""
    batch = max(float(np.median(batch_sizes(timeline))) - 1, 1)
    moved = costs.sequence * batch
    for half_read_at in _EXPERTS_HALF_READ_AT:
        experts = _EXPERTS_START * moved / (1 - 0.5 ** (batch / half_read_at))
        bent = costs._replace(experts=experts, sequence=(1 - _EXPERTS_START) * costs.sequence)
        yield bent, settings._replace(experts_half_read_at=half_read_at)


CANDIDATES: dict[str, Callable[[RequestTimeline, Costs, Settings], Candidates]] = {
    "max_num_batched_tokens": _budgets,
    "scheduler": _schedulers,
    "experts_half_read_at": _expert_counts,
    "max_cudagraph_capture_size": _graph_sizes,
    "shared_prefix_tokens": _prefixes,
    "long_prefill_token_threshold": _prefill_caps,
}
