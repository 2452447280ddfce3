"""Replays a load in any order."""

import numpy as np

from taillens_diagnosis.arrays import Floats
from taillens_diagnosis.replay import schedulers
from taillens_diagnosis.replay.engine import Costs, Load, Pace, Settings, Times

USUAL_PACE = Pace()
_NO_NOISE = np.ones(1)


def warm_up() -> None:
    """Compiles the schedulers, which takes seconds once after an install, or loads them from the cache."""
    one = np.ones(1)
    load, costs = (
        Load(one, one, one * 0, one, np.zeros(1, dtype=np.int64)),
        Costs(*[1.0] * len(Costs._fields)),
    )
    schedulers.alone(load, costs, Settings())
    for static in (False, True):
        replay(load, costs, Settings(static=static))


def replay(
    load: Load, costs: Costs, settings: Settings, pace: Pace = USUAL_PACE, noise: Floats = _NO_NOISE
) -> Times:
    scheduler = schedulers.static if settings.static else schedulers.continuous
    if not len(load.entry):
        return Times(*[load.entry] * len(Times._fields))
    if (load.entry[1:] >= load.entry[:-1]).all():
        return scheduler(load, costs, settings, pace, noise)
    order = np.argsort(load.entry, kind="stable")
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return Times(*(column[back] for column in scheduler(load.take(order), costs, settings, pace, noise)))
