"""Recognises static batching: requests start together, and nobody joins until all are done."""

from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.arrays import Floats, Ints
from taillens_diagnosis.intervals import Intervals
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Settings


@dataclass(frozen=True)
class Batches:
    """Groups of requests that were admitted together, in order."""

    index: Ints  # of each request's batch
    size: Ints
    start: Floats
    end: Floats
    oldest: Floats  # when its first member was queued

    @classmethod
    def of(cls, trace: Trace) -> "Batches":
        order = np.argsort(trace.admitted, kind="stable")
        opens = np.diff(trace.admitted[order], prepend=-np.inf) > trace.step / 2
        index = np.empty_like(order)
        index[order] = np.cumsum(opens) - 1
        heads = np.flatnonzero(opens)
        return cls(
            index,
            np.bincount(index),
            trace.admitted[order][heads],
            np.maximum.reduceat(trace.finish[order], heads),
            np.minimum.reduceat(trace.queued[order], heads),
        )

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

    def look_static(self, trace: Trace) -> bool:
        joined = self.start < self.free_since - 2 * trace.step
        waited = self.start - self.oldest > 2 * trace.step
        idled = self.start - np.maximum(self.free_since, self.oldest) > 2 * trace.step
        signs = (waited & (self.size > 1)).sum() + idled.sum() + 2 * self._holds(trace)
        return bool(joined.mean() <= 0.02 and signs >= 2)

    def longest(self, tokens: Floats) -> Floats:
        longest = np.zeros(len(self.size))
        np.maximum.at(longest, self.index, tokens)
        return longest

    def idle_share(self, trace: Trace, member: int) -> float:
        """Of the token slots in that request's batch, those that were padding or held a finished request."""
        members = np.flatnonzero(self.index == self.index[member])
        prompt, output = trace.prompt[members], trace.output[members]
        return float(1 - (prompt + output).mean() / (prompt.max() + output.max()))

    def settings(self, trace: Trace) -> Settings:
        largest = int(self.size.max())
        left_behind = self.waiting_since[1:] < self.start[:-1] - trace.step
        full = self.size == largest
        capped = (full[:-1] & left_behind).any() or (largest > 1 and full.sum() > max(2, len(full) / 4))
        timed_out = (self.start > self.free_since + 2 * trace.step) & ~(full & capped)
        waits = (self.start - self.oldest)[timed_out]
        return Settings(
            static=True,
            max_num_seqs=float(largest) if capped else np.inf,
            max_wait=float(np.quantile(waits, 0.5, method="lower")) if timed_out.any() else 0.0,
            held=self._holds(trace),
        )

    def _holds(self, trace: Trace) -> bool:
        """Whether the shorter answers of a batch leave only with its longest."""
        shorter = trace.output < self.longest(trace.output)[self.index] - 2
        return bool(shorter.any() and (trace.end >= self.end[self.index] - trace.step)[shorter].mean() > 0.5)
