"""An engine as the simulator sees it: its costs, its settings, and when it ran slowly."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.simulator.costs import Costs

LIMITS = ("max_num_batched_tokens", "long_prefill_token_threshold", "max_num_seqs", "kv_cache_tokens")


class Settings(NamedTuple):
    """How the engine schedules. A limit that is absent, or never reached, is infinite."""

    max_num_batched_tokens: float = np.inf
    long_prefill_token_threshold: float = np.inf
    max_num_seqs: float = np.inf
    kv_cache_tokens: float = np.inf
    scheduler: str = "running_first"  # one of `policies.POLICIES`
    chunked_prefill: bool = True  # otherwise a prompt waits for a step with room for all of it
    draft_tokens: float = 0.0  # that each decode takes of the budget, beside its own
    shared_kv_tokens: float = 0.0  # of the KV cache, which the prefixes that requests share take
    evicts_sessions: bool = False  # a turn hits only what the cache still holds of its session's last turn
    experts_half_read_at: float = np.inf  # tokens in a step; see `costs.gpu_time`
    min_attention_context: float = 4000.0  # for the fit: attention is not half of the time sooner
    async_scheduling: bool = False  # the next step is launched while this one runs
    max_cudagraph_capture_size: float = np.inf
    shared_prefix_tokens: float = 0.0  # that every prompt finds in the cache, where nothing records hits
    static: bool = False  # static batches, in place of the scheduler
    max_wait: float = 0.0  # for a static batch to fill
    return_with_batch: bool = False  # a static batch answers only when all of it is done
    packed: bool = False  # a static batch's padding costs its tokens, but no attention


class Queues(NamedTuple):
    """How requests are sorted while they wait."""

    bucket_edges: tuple[int, ...] = ()  # the longest prompt in each bucket but the last
    separate: bool = False  # offline requests wait for the real-time ones

    def bucket(self, prompt: Floats) -> Ints:
        return np.searchsorted(self.bucket_edges, prompt).astype(np.int64)


class SlowdownProfile(NamedTuple):
    """From `since[k]` on, GPU time is `factor[k]` times the usual. An infinite factor is a stall."""

    since: Floats = np.array([-np.inf, np.inf])
    factor: Floats = np.array([1.0, 1.0])

    @classmethod
    def of(
        cls, stalls: Intervals, slow: Intervals | None = None, factors: Floats | None = None
    ) -> "SlowdownProfile":
        slow = slow or Intervals()
        since = np.unique(np.concatenate([[-np.inf, np.inf], *stalls, *slow]))
        factor = np.ones(len(since))
        for intervals, values in ((slow, factors), (stalls, np.full(len(stalls.start), np.inf))):
            if values is not None and len(values):
                k = intervals.holding(since)
                factor = np.where((k >= 0) & (since < intervals.end[k]), values[k], factor)
        return cls(since, factor)

    def with_stalls(self, stalls: Intervals) -> "SlowdownProfile":
        """In place of its own stalls, each of which goes at the speed that came before it."""
        running = np.isfinite(self.factor)
        steady = SlowdownProfile(self.since[running], self.factor[running])
        since = np.union1d(steady.since, np.concatenate(stalls))
        return SlowdownProfile(since, steady.at(since) * SlowdownProfile.of(stalls).at(since))

    def at(self, moments: Floats) -> Floats:
        return self.factor[np.searchsorted(self.since, moments, "right") - 1]


NO_SLOWDOWN = SlowdownProfile()


@dataclass(frozen=True)
class Engine:
    costs: Costs
    settings: Settings
    slowdown: SlowdownProfile = NO_SLOWDOWN
    queues: Queues = field(default_factory=Queues)
    jitter: float = 0.0  # the spread of launch times
    stated: frozenset[str] = frozenset()  # the settings that were recorded or given, not inferred
    assumed: frozenset[str] = frozenset()  # those that are only a default, since nothing showed them

    def in_units_of(self, unit: float) -> "Engine":
        """With every time multiplied by `unit`."""
        return Engine(
            Costs(*(float(cost * unit) for cost in self.costs)),
            self.settings._replace(max_wait=self.settings.max_wait * unit),
            self.slowdown._replace(since=self.slowdown.since * unit),
            self.queues,
            self.jitter,
            self.stated,
            self.assumed,
        )

    def with_limits(self, **limits: float) -> Self:
        return replace(self, settings=self.settings._replace(**limits))  # type: ignore[arg-type]
