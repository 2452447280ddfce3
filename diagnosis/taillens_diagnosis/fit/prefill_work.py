"""Measures the GPU time that prefills took, from the spans alone and without counting any tokens."""

from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, lower_quantile, rolling_median
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.core.thresholds import FASTEST
from taillens_diagnosis.fit.timeline import MIN_OUTPUT_TOKENS, NEIGHBOURS, ROUNDS, RequestTimeline

_EMPTY_STEPS = (1, 3)  # an empty prefill takes its own step, perhaps the one in flight, and a launch
_FREE_STEPS = 0.4  # of a step: a prefill hides this much of its work behind the loading of the weights


@dataclass(frozen=True)
class PrefillWork:
    """Requests whose first tokens came out together are a group. Its work is the time beyond one step."""

    group: Ints  # of each request
    end: Floats  # of each group, in order
    work: Floats  # of each group
    step: Floats  # a decode step's time around each group
    most: Floats  # for each request, all the time that its own prefill could have taken

    @classmethod
    def of(cls, timeline: RequestTimeline, stalls: Intervals) -> "PrefillWork":
        order = np.argsort(timeline.first, kind="stable")
        heads = np.flatnonzero(np.diff(timeline.first[order], prepend=-np.inf) > timeline.step / 2)
        group = np.empty_like(order)
        group[order] = np.searchsorted(heads, np.arange(len(order)), "right") - 1
        end, start = timeline.first[order][heads], np.minimum.reduceat(timeline.admitted[order], heads)

        def running(since: Floats, until: Floats) -> Floats:
            return until - since - stalls.covered(since, until)

        prefill = running(timeline.admitted, timeline.first)
        since_last = running(np.r_[start[0] - timeline.step, end[:-1]], end)
        step = np.full(len(end), timeline.step)
        for again in reversed(range(ROUNDS + 1)):  # the step time needs the work, and the work the step time
            empty = np.clip(lower_quantile(prefill / step[group], FASTEST), *_EMPTY_STEPS) * step
            work = np.maximum(np.minimum(since_last - step, running(start, end) - empty), 0)
            if again:
                step = _step_times(timeline, running(timeline.first, timeline.finish), end, work)
        free = _FREE_STEPS * step
        return cls(group, end, work + free, step, np.maximum(prefill - empty[group], 0) + free[group])


def _step_times(timeline: RequestTimeline, decode: Floats, end: Floats, work: Floats) -> Floats:
    """Around each moment in `end`, the rolling median of the decodes' time per step, less the prefills."""
    done = np.r_[0, np.cumsum(work)]
    since, until = (
        np.searchsorted(end, each + timeline.step / 2) for each in (timeline.first, timeline.finish)
    )
    usable = timeline.timed & (timeline.output > MIN_OUTPUT_TOKENS)
    if not usable.any():
        return np.full(len(end), timeline.step)
    middle = (timeline.first + timeline.finish)[usable] / 2
    per_step = (decode - done[until] + done[since])[usable] / timeline.decode_steps[usable]
    order = np.argsort(middle, kind="stable")
    smooth = rolling_median(per_step[order], NEIGHBOURS)
    return np.maximum(np.interp(end, middle[order], smooth), timeline.step / 2)
