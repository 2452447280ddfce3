"""Recognises static batching: requests start together, and nobody joins until all are done."""

from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.core.thresholds import MIN_REPEATS
from taillens_diagnosis.fit.timeline import SLACK_STEPS, RequestTimeline
from taillens_diagnosis.simulator.engine import Settings

_MAX_JOINED = 0.02  # of the batches may start during another; under continuous batching most do
_MIN_SIGNS = 2  # batches that waited, since one may be chance; holding finished answers is enough alone
_CAP_FRACTION = 0.25  # of the batches: more than this at the largest size mean a cap, not chance


@dataclass(frozen=True)
class Batches:
    """Groups of requests that were admitted together, in order."""

    index: Ints  # of each request's batch
    size: Ints
    start: Floats
    end: Floats
    oldest: Floats  # when its first member was queued

    @classmethod
    def of(cls, timeline: RequestTimeline) -> "Batches":
        order = np.argsort(timeline.admitted, kind="stable")
        opens = np.diff(timeline.admitted[order], prepend=-np.inf) > timeline.step / 2
        index = np.empty_like(order)
        index[order] = np.cumsum(opens) - 1
        heads = np.flatnonzero(opens)
        end = np.maximum.reduceat(timeline.finish[order], heads)
        oldest = np.minimum.reduceat(timeline.queued[order], heads)
        return cls(index, np.bincount(index), timeline.admitted[order][heads], end, oldest)

    @property
    def free_since(self) -> Floats:
        return np.concatenate([[-np.inf], np.maximum.accumulate(self.end)[:-1]])

    @property
    def waiting_since(self) -> Floats:
        """When the oldest request that had not run before each batch was queued."""
        return np.minimum.accumulate(self.oldest[::-1])[::-1]

    def idle_waits(self) -> Intervals:
        """When requests waited although the engine had nothing to run."""
        since = np.maximum(self.free_since, self.waiting_since)
        return Intervals(since[since < self.start], self.start[since < self.start])

    def look_static(self, timeline: RequestTimeline) -> bool:
        joined = self.start < self.free_since - SLACK_STEPS * timeline.step
        waited = self.start - self.oldest > SLACK_STEPS * timeline.step
        idled = self.start - np.maximum(self.free_since, self.oldest) > SLACK_STEPS * timeline.step
        signs = (waited & (self.size > 1)).sum() + idled.sum() + _MIN_SIGNS * self._returns_together(timeline)
        return bool(joined.mean() <= _MAX_JOINED and signs >= _MIN_SIGNS)

    def longest(self, tokens: Floats) -> Floats:
        longest = np.zeros(len(self.size))
        np.maximum.at(longest, self.index, tokens)
        return longest

    def idle_share(self, timeline: RequestTimeline, member: int) -> float:
        """Of the token slots in that request's batch, those that were padding or held a finished request."""
        members = np.flatnonzero(self.index == self.index[member])
        prompt, output = timeline.prompt[members], timeline.output[members]
        return float(1 - (prompt + output).mean() / (prompt.max() + output.max()))

    def settings(self, timeline: RequestTimeline) -> Settings:
        largest = int(self.size.max())
        left_behind = self.waiting_since[1:] < self.start[:-1] - timeline.step
        full = self.size == largest
        often_full = largest > 1 and full.sum() >= MIN_REPEATS and full.mean() > _CAP_FRACTION
        capped = often_full or (full[:-1] & left_behind).any()
        timed_out = (self.start > self.free_since + SLACK_STEPS * timeline.step) & ~(full & capped)
        waits = (self.start - self.oldest)[timed_out]
        return Settings(
            static=True,
            max_num_seqs=float(largest) if capped else np.inf,
            max_wait=float(np.quantile(waits, 0.5, method="lower")) if timed_out.any() else 0.0,
            return_with_batch=self._returns_together(timeline),
        )

    def _returns_together(self, timeline: RequestTimeline) -> bool:
        """Whether the shorter answers of a batch leave only with its longest."""
        shorter = timeline.output < self.longest(timeline.output)[self.index] - SLACK_STEPS
        held = timeline.end >= self.end[self.index] - timeline.step
        return bool(shorter.any() and held[shorter].mean() > 0.5)
