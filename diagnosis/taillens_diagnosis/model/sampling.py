"""Bounds the cost of a fit, however long the trace."""

import numpy as np

from taillens_diagnosis.arrays import Ints, Mask
from taillens_diagnosis.model.trace import Trace

WHOLE = 2000  # a trace up to this many requests is fitted whole
_BLOCKS, _BLOCK = 6, 130
_CONTEXT = 300


def sample(trace: Trace) -> tuple[Ints, Mask]:
    """The rows to replay, and which of them to score.

    Blocks of neighbours, spread evenly and around the longest prompts, which alone show what those
    cost. The requests that overlap a block are replayed with it, but not scored.
    """
    if len(trace) <= WHOLE:
        return np.arange(len(trace)), trace.timed
    tokens = trace.prompt - trace.cached
    halves = np.array_split(np.arange(len(trace)), 2)
    centres = [
        *np.linspace(0, len(trace), 2 * _BLOCKS + 1)[1::2],
        *(half[tokens[half].argmax()] for half in halves),
    ]
    replayed, scored = np.zeros((2, len(trace)), dtype=np.bool_)
    for centre in centres:
        low = int(np.clip(centre - _BLOCK // 2, 0, len(trace) - _BLOCK))
        high, earliest = low + _BLOCK, max(low - _CONTEXT, 0)
        before = earliest + int((trace.finish[earliest : low + 1] >= trace.arrival[low]).argmax())
        after = min(int(np.searchsorted(trace.arrival, trace.finish[low:high].max())), high + _CONTEXT)
        replayed[before : max(after, high)] = scored[low:high] = True
    return np.flatnonzero(replayed), (scored & trace.timed)[replayed]
