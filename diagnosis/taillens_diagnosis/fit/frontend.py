"""Tells time in the front end from waiting for the running step. Both fall before the queue."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, ranges
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.fit.timeline import SLACK_STEPS, RequestTimeline


def lag(timeline: RequestTimeline, frontend_overhead: float, events: Floats, stalls: Intervals) -> Floats:
    """Each request's time before the queue that no running step can account for.

    The scheduler takes in arrivals between steps. So that wait is within one silence of the engine,
    and is brief unless a prefill or a stall filled the silence.
    """
    if timeline.at_client:  # which cannot tell it from a wait in the queue
        return np.zeros(len(timeline))
    before = timeline.queued - timeline.arrival - frontend_overhead
    slow = np.flatnonzero(before > SLACK_STEPS * timeline.step)
    since, until = timeline.arrival[slow], timeline.queued[slow]
    long_steps = union(np.r_[timeline.admitted, stalls.start], np.r_[timeline.first, stalls.end])
    busy = long_steps.covered(since, until)

    edges = np.r_[-np.inf, events, np.inf]
    owner, k = ranges(np.searchsorted(edges, since, side="right") - 1, np.searchsorted(edges, until))
    silence = np.zeros(len(slow))
    np.maximum.at(silence, owner, np.minimum(edges[k + 1], until[owner]) - np.maximum(edges[k], since[owner]))

    lags = np.zeros(len(timeline))
    lags[slow] = np.maximum(before[slow] - np.minimum(silence, busy + timeline.step) - timeline.step, 0)
    return lags
