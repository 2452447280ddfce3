"""Bounds the cost of a fit, however long the trace."""

import numpy as np

from taillens_diagnosis.core.arrays import Ints, Mask
from taillens_diagnosis.fit.timeline import RequestTimeline

WHOLE = 2000  # a trace up to this many requests is fitted whole
_BLOCKS = 6  # with two more at the longest prompts, about 1,000 requests are scored
_BLOCK = 130  # requests in a row
_CONTEXT = 300  # requests replayed on either side of a block, at most: a backlog could reach them all


def sample(timeline: RequestTimeline) -> tuple[Ints, Mask]:
    """The rows to replay, and which of them to score.

    Blocks of neighbours, spread evenly and around the longest prompts, which alone show what those
    cost. The requests that overlap a block are replayed with it, but not scored.
    """
    if len(timeline) <= WHOLE:
        return np.arange(len(timeline)), timeline.timed
    tokens = timeline.computed
    halves = np.array_split(np.arange(len(timeline)), 2)
    centres = [
        *np.linspace(0, len(timeline), 2 * _BLOCKS + 1)[1::2],
        *(half[tokens[half].argmax()] for half in halves),
    ]
    replayed, scored = np.zeros((2, len(timeline)), dtype=np.bool_)
    for centre in centres:
        low = int(np.clip(centre - _BLOCK // 2, 0, len(timeline) - _BLOCK))
        high, earliest = low + _BLOCK, max(low - _CONTEXT, 0)
        before = earliest + int((timeline.finish[earliest : low + 1] >= timeline.arrival[low]).argmax())
        after = min(int(np.searchsorted(timeline.arrival, timeline.finish[low:high].max())), high + _CONTEXT)
        replayed[before : max(after, high)] = scored[low:high] = True
    return np.flatnonzero(replayed), (scored & timeline.timed)[replayed]
