"""Builds a trace's stalls and slow steps into its model, and tells one from the other."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.thresholds import MATERIAL, MOST, SIGMAS
from taillens_diagnosis.fit import frontend
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.search import refit
from taillens_diagnosis.fit.slow_steps import find_slow
from taillens_diagnosis.fit.stalls import find_stalls, possible_pauses
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.engine import SlowdownProfile

_RECENT_SILENCES = 5  # before a stall, which show how long one usually is
_MIN_STALL_RATIO = 4  # times those: a backlog of slow steps lengthens silences too, but gradually
_LONG_QUEUE_STEPS = 100  # a client may well give up after so long a wait
_BETTER_FIT = 0.75  # of the error without them, for short pauses to be real


class Observations(NamedTuple):
    events: Floats  # the moments at which the engine was seen to make progress
    for_stalls: Mask  # the requests that are usable as evidence of each
    for_slow_steps: Mask
    horizon: float  # until when the trace holds all the engine's work


def find_anomalies(fitted: FittedReplay, observed: Observations) -> tuple[FittedReplay, Intervals, Intervals]:
    """The replay with them built in, its stalls, and its slow bins."""
    stalls = find_stalls(fitted, observed.events, observed.for_stalls, observed.horizon)
    explained, slow = _with_stalls(fitted, stalls, observed)
    spurious = (union(*slow).covered(*stalls) > 0) & ~_sudden(stalls, observed.events, fitted.timeline.step)
    if spurious.any():
        stalls = Intervals(stalls.start[~spurious], stalls.end[~spurious])
        explained, slow = _with_stalls(fitted, stalls, observed)
    if len((pauses := possible_pauses(explained, observed.events, observed.horizon)).start):
        every = union(*np.c_[np.array(stalls), np.array(pauses)])
        paused, still_slow = _with_stalls(fitted, every, observed)
        if _error(paused) < _BETTER_FIT * _error(explained):
            return paused, every, still_slow
    return explained, stalls, slow


def apart_from_failures(
    slow: Intervals, timeline: RequestTimeline, failed: Floats | None
) -> tuple[Intervals, Intervals]:
    """The slow bins that are the engine's, and the intervals that a surge of failed requests explains.

    A request that its client gave up on may have been computed in part, which the replay cannot know.
    Where `failed` arrivals are not visible, a long queue is taken for a sign of them.
    """
    runs, every = union(*slow), np.sort(np.r_[timeline.arrival, [] if failed is None else failed])
    queued = timeline.arrival[timeline.admitted - timeline.queued > _LONG_QUEUE_STEPS * timeline.step]

    def among(moments: Floats, since: Floats, until: Floats) -> Floats:
        return np.subtract(np.searchsorted(moments, until), np.searchsorted(moments, since), dtype=np.float64)

    arrived, length = among(every, *runs), runs.end - runs.start
    usual = (len(every) - arrived.sum()) / max(np.ptp(every) - length.sum(), 1e-9)
    # Later in a surge few arrivals are served, so it may show only within a latency of the start.
    near = [among(every, runs.start + each, runs.start + each + 1) for each in (-1.0, -0.5, 0.0)]
    surge = _are_many(arrived, usual * length) | _are_many(np.max(near, axis=0), usual + 0 * length)
    # So many failed that their prompts alone could slow the steps as much as a fault.
    surge &= among(np.sort(queued if failed is None else failed), *runs) > MATERIAL * arrived
    abandoned = Intervals(runs.start[surge], runs.end[surge])
    kept = abandoned.covered(*slow) == 0
    return Intervals(slow.start[kept], slow.end[kept]), abandoned


def _are_many(arrived: Floats, usual: Floats) -> Mask:
    return np.asarray(arrived > usual + SIGMAS * np.sqrt(usual))


def _error(fitted: FittedReplay) -> float:
    """Of the time in decode, which the front end cannot lengthen. A mean, since few may have met a pause."""
    timeline, times = fitted.timeline, fitted.times
    errors = np.abs(timeline.finish - timeline.first - (times.finish - times.first))
    return float(errors[timeline.timed].mean())


def _sudden(stalls: Intervals, events: Floats, step: float) -> Mask:
    """Whether each stall is much longer than the silences just before it."""
    if not len(stalls.start):
        return np.zeros(0, dtype=np.bool_)
    lengths = np.diff(events)
    ends, lengths = events[1:][lengths > step / 2], lengths[lengths > step / 2]
    before = (lengths[:count][-_RECENT_SILENCES:] for count in np.searchsorted(ends, stalls.end))
    usual = np.array([np.quantile(each, MOST) if len(each) else 0.0 for each in before])
    return np.asarray(stalls.end - stalls.start > _MIN_STALL_RATIO * usual)


def _with_stalls(
    fitted: FittedReplay, stalls: Intervals, observed: Observations
) -> tuple[FittedReplay, Intervals]:
    lag = frontend.lag(fitted.timeline, fitted.costs.frontend_overhead, observed.events, stalls)
    timeline = fitted.timeline.entering_after(lag)
    if len(stalls.start):
        fitted = refit(replace(fitted, timeline=timeline, slowdown=SlowdownProfile.of(stalls)))
    elif not np.array_equal(timeline.entry, fitted.timeline.entry):
        fitted = replace(fitted, timeline=timeline)
    return find_slow(fitted, stalls, observed.for_slow_steps, observed.horizon)
