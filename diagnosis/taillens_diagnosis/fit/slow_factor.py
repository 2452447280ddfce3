"""Measures how many times as long slow steps took, for the report.

The replay's own factors take up the model's error at the large batches that slow steps gather, and so depend
on the window. This finds the one factor that replays the decodes which met the lightest load.
"""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.intervals import Intervals, concurrency_at
from taillens_diagnosis.core.thresholds import UNDISTURBED
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.slow_steps import BISECTIONS
from taillens_diagnosis.fit.timeline import MIN_FOR_COSTS, MIN_OUTPUT_TOKENS
from taillens_diagnosis.simulator.engine import SlowdownProfile

_LAST_PART = 0.25  # of a slow interval: it may be only the backlog, which drains at the usual speed
_MAX_FACTOR = 16.0  # slower steps look like stalls


def slow_factor(model: Model, start: float, end: float) -> float:
    """Of one slow interval. Where too few requests show it, the replay's own."""
    fitted, timeline = model.fitted, model.fitted.timeline
    since = timeline.arrival[timeline.finish > start].min(initial=start)
    near = fitted.take(np.flatnonzero((timeline.finish > since) & (timeline.arrival < end)))
    first, finish = near.timeline.first, near.finish
    used = (first >= start) & (finish <= end - _LAST_PART * (end - start))
    used &= near.timeline.timed & (near.timeline.output > MIN_OUTPUT_TOKENS)
    if used.sum() < MIN_FOR_COSTS:
        factors = fitted.slowdown.with_stalls(Intervals()).at(np.linspace(start, end, endpoint=False))
        return float(np.median(factors))
    load = concurrency_at(near.timeline.admitted, finish, finish)
    used &= load <= np.quantile(load[used], UNDISTURBED)
    low, high, slow = 1.0, _MAX_FACTOR, Intervals(np.array([start]), np.array([end]))
    for _ in range(BISECTIONS):
        factor = float(np.sqrt(low * high))
        times = replace(near, slowdown=SlowdownProfile.of(model.stalls, slow, np.array([factor]))).times
        too_quick = np.median((finish - first - times.finish + times.first)[used]) > 0
        low, high = (factor, high) if too_quick else (low, factor)
    return float(np.sqrt(low * high))
