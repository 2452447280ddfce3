"""Who was overtaken in the queue, and whether priorities explain it."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.thresholds import MIN_REPEATS, NEARLY_ALL
from taillens_diagnosis.fit.timeline import SLACK_STEPS, RequestTimeline


def overtaken(timeline: RequestTimeline) -> Mask:
    """Those that waited while a request that came after them was admitted.

    A busy front end stamps a first token late, and the admission with it. So this takes the earliest
    admission that a request's own wait allows, and the latest for the other.
    """
    earliest = timeline.arrival + timeline.admitted - timeline.queued
    ahead = earliest - timeline.admitted[_first_admitted_after(timeline)]
    passed = timeline.timed & (ahead > SLACK_STEPS * timeline.step)
    return np.asarray(passed & (passed.sum() >= MIN_REPEATS))


def time_overtaken(timeline: RequestTimeline) -> Floats:
    """Of each wait, what came after a later arrival got in. Until then it was waiting its turn."""
    return np.maximum(timeline.admitted - timeline.admitted[_first_admitted_after(timeline)], 0)


def honoured_priority(timeline: RequestTimeline, stated: Floats, passed: Mask) -> Ints:
    """Lowest first. vLLM serves the lowest value first and SGLang the highest, and only when told to.

    Where the stated ones do not explain the order, those that were overtaken are taken to have a worse one.
    """
    overtaker = _first_admitted_after(timeline)[passed]
    for sign in (1, -1) if passed.any() else ():
        priority = sign * np.nan_to_num(stated)
        if (priority[overtaker] < priority[passed]).mean() >= NEARLY_ALL:
            return np.unique(priority, return_inverse=True)[1].astype(np.int64)
    return passed.astype(np.int64)


def _first_admitted_after(timeline: RequestTimeline) -> Ints:
    """Among the requests that arrived after each was queued, the one admitted first; else itself."""
    admitted, places, count = timeline.admitted, np.arange(len(timeline)), len(timeline)
    is_least = admitted == np.minimum.accumulate(admitted[::-1])[::-1]
    least = np.minimum.accumulate(np.where(is_least, places, count)[::-1])[::-1]
    later = np.searchsorted(timeline.arrival, timeline.queued, "right")
    return np.where(later < count, least[np.minimum(later, count - 1)], places)
