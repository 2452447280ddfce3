"""Data-parallel ranks can step together. One then stands still while another prefills a long prompt."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from taillens_diagnosis.core.arrays import Ints, Mask
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.thresholds import MAJORITY, MIN_REPEATS
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.search import fit_error, refit

_RANK = re.compile(r"/dp\d+$")
_BY_CHANCE = 1e-3  # how unlikely that many must be
_MIN_STALLED = 0.25  # of the peer's long prefills; the search for stalls misses the shorter ones
_NONE = np.empty(0, dtype=np.int64)


class LongPrefills(NamedTuple):
    """Those of a group of peers."""

    replicas: tuple[str, ...] = ()
    replica: Ints = _NONE  # a place in `replicas`
    start_ns: Ints = _NONE
    end_ns: Ints = _NONE

    def take(self, rows: Mask | Ints) -> "LongPrefills":
        return LongPrefills(self.replicas, self.replica[rows], self.start_ns[rows], self.end_ns[rows])


def with_lockstep(
    model: Model, name: str, prefills: LongPrefills
) -> tuple[Model, Intervals, tuple[str, ...]]:
    """The model without the stalls that were a peer's prefills, those prefills, and those peers."""
    timeline, stalls = model.fitted.timeline, model.stalls
    if not len(stalls.start):
        return model, Intervals(), ()
    start, end = (
        (each - timeline.clock.origin_ns) / timeline.clock.unit_ns
        for each in (prefills.start_ns, prefills.end_ns)
    )
    busy = union(timeline.admitted, timeline.finish)
    felt = busy.covered(start, end) > 0
    partners = [
        place
        for place, peer in enumerate(prefills.replicas)
        if peer != name
        and (own := felt & (prefills.replica == place)).any()
        and _together(stalls, union(start[own], end[own]), busy, _RANK.sub("", peer) == _RANK.sub("", name))
    ]
    if not partners:
        return model, Intervals(), ()
    theirs = felt & np.isin(prefills.replica, partners)
    # A rank still takes a step for each of the peer's, and the last of them is its own.
    held = union(start[theirs], end[theirs] - timeline.step)
    explained = _coinciding(stalls, held)
    own_stalls = Intervals(stalls.start[~explained], stalls.end[~explained])
    names = tuple(prefills.replicas[place] for place in partners)
    stopped = union(*np.c_[np.array(own_stalls), np.array(held)])
    fitted = refit(replace(model.fitted, slowdown=model.fitted.slowdown.with_stalls(stopped)))
    if (error := fit_error(timeline, fitted.times)) <= model.error:
        return replace(model, fitted=fitted, error=error, stalls=own_stalls), held, names
    return replace(model, stalls=own_stalls), Intervals(stalls.start[explained], stalls.end[explained]), names


def _coinciding(stalls: Intervals, prefills: Intervals) -> Mask:
    return prefills.covered(*stalls) >= MAJORITY * (stalls.end - stalls.start)


def _together(stalls: Intervals, prefills: Intervals, busy: Intervals, one_engine: bool) -> bool:
    coincidences = int(_coinciding(stalls, prefills).sum())
    if one_engine:
        return coincidences > 0
    chance = prefills.covered(*busy).sum() / (busy.end - busy.start).sum()
    return bool(
        coincidences >= max(MIN_REPEATS, _MIN_STALLED * len(prefills.start))
        and bdtrc(coincidences - 1, len(stalls.start), min(chance, 1)) < _BY_CHANCE
    )
