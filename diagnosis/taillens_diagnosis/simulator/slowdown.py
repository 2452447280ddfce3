"""Follows a slowdown profile as a replay's time advances."""

import numpy as np

from taillens_diagnosis.simulator.compiled import compiled
from taillens_diagnosis.simulator.engine import SlowdownProfile


@compiled
def resume(slowdown: SlowdownProfile, interval: int, now: float) -> tuple[int, float]:
    """The interval that holds `now`, and `now` itself or the end of the stall that it lies in."""
    while now >= slowdown.since[interval + 1] or np.isinf(slowdown.factor[interval]):
        interval += 1
        now = max(now, slowdown.since[interval])
    return interval, now
