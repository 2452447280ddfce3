"""Who delayed whom: shares each request's `mixed_batch` time among the long requests that it met."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask, ranges
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.fit.model import Model


@dataclass(frozen=True)
class Holds:
    """The intervals in which long requests held the engine, in order of their start."""

    culprit: Ints
    start: Floats
    end: Floats
    density: Floats  # the share of the interval that went to this culprit


@dataclass(frozen=True)
class Blame:
    victim: Ints
    culprit: Ints
    delay: Floats


class Culprits(NamedTuple):
    """An entry for each request that delayed any of a group."""

    by_prompt: Mask  # long for its prompt, else for its answer
    tokens: Floats
    delay_ms: Floats


@dataclass(frozen=True)
class Exposure:
    holds: Holds
    since: Floats
    until: Floats
    exposed: Mask  # in flight while a long request held the engine
    downstream: Mask  # came after one, with no idle moment between

    @classmethod
    def of(cls, model: Model, long: Mask, own_prefill: Floats, own_total: Floats) -> "Exposure":
        timeline = model.fitted.timeline
        holds = _holds(model, long, own_total if model.batches else own_prefill)
        since = timeline.arrival
        until = (
            timeline.end
            if model.batches
            else model.step_log.last_step_end(timeline)
            if model.step_log
            else timeline.finish
        )
        exposed = ~long & (union(holds.start, holds.end).covered(since, until) > 0)
        busy = union(since, until) if long.any() else Intervals()
        latest = np.searchsorted(holds.start, until) - 1
        downstream = ~long & (latest >= 0)
        downstream[downstream] = busy.holding(holds.start[latest[downstream]]) == busy.holding(
            since[downstream]
        )
        return cls(holds, since, until, exposed, downstream)

    def blame(self, delay: Floats) -> Blame:
        """In proportion to the time spent under each. With none, the backlog is the latest one's."""
        holds, victims = self.holds, np.flatnonzero(delay > 0)
        since, until = self.since[victims], self.until[victims]
        stop = np.searchsorted(holds.start, until)
        first = np.minimum(np.searchsorted(np.maximum.accumulate(holds.end), since), stop - 1)
        k, hold = ranges(first, stop)
        met = np.minimum(until[k], holds.end[hold]) - np.maximum(since[k], holds.start[hold])
        weight = np.maximum(met, 0) * holds.density[hold]
        weight[(np.bincount(k, weight)[k] == 0) & (hold == stop[k] - 1)] = 1
        share = weight / np.bincount(k, weight)[k]
        pairs, pair = np.unique(
            (victims[k] * len(delay) + holds.culprit[hold])[share > 0], return_inverse=True
        )
        victim, culprit = np.divmod(pairs, len(delay))
        return Blame(victim, culprit, np.bincount(pair, share[share > 0]) * delay[victim])


def _holds(model: Model, long: Mask, own: Floats) -> Holds:
    timeline, step_log = model.fitted.timeline, model.step_log
    culprit = np.flatnonzero(long)
    start, end, work = timeline.admitted[culprit], timeline.first[culprit], own[culprit]
    if model.batches:
        end = model.batches.end[model.batches.index[culprit]]
    elif step_log:
        prefilled = long[step_log.request] & (step_log.prefill_tokens != 0)
        culprit, step = step_log.request[prefilled], step_log.step[prefilled]
        tokens = np.nan_to_num(step_log.prefill_tokens[prefilled], nan=1.0)
        start, end, work = (
            step_log.start[step],
            step_log.end[step],
            own[culprit] * tokens / np.bincount(culprit, tokens)[culprit],
        )
    order = np.argsort(start, kind="stable")
    density = work / np.maximum(end - start, work)
    return Holds(culprit[order], start[order], end[order], density[order])
