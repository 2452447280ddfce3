"""Finds arrivals that were held back and then stamped together, which would pass for a burst.

A request's arrival is when the API server got to it. After a pause there, or anywhere before it, the spans
show a gap in the arrivals and then about as many at once as the gap lacks. A real burst follows no gap.
"""

from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.core.thresholds import MIN_FOR_PATTERN
from taillens_diagnosis.fit.timeline import NEIGHBOURS, RequestTimeline

_CATCH_UP = 0.25  # of a gap's length: the time after it in which an API server takes in what waited
_TOLERANCE = 2  # times more or fewer than the gap lacks may then arrive
_MIN_HELD_ANSWERS = 2  # to show that the API server stood still; one may be a slow client's


class HeldArrivals(NamedTuple):
    gaps: Intervals
    in_frontend: Mask  # for each gap: the engine finished answers in it, which left only at its end
    earlier_by: Floats  # for each request, had they come evenly

    @property
    def frontend_pauses(self) -> Intervals:
        return Intervals(*(edge[self.in_frontend] for edge in self.gaps))


def find_held_arrivals(timeline: RequestTimeline) -> HeldArrivals:
    arrival, found, earlier_by = timeline.arrival, [], np.zeros(len(timeline))
    gaps = np.diff(arrival)
    usual_gaps = (arrival[NEIGHBOURS:] - arrival[:-NEIGHBOURS])[:-1] / NEIGHBOURS
    # By chance one gap in 3,000 lacks so many arrivals.
    for last in np.flatnonzero(gaps[NEIGHBOURS:] > MIN_FOR_PATTERN * usual_gaps) + NEIGHBOURS:
        start, end, gap = arrival[last], arrival[last + 1], gaps[last]
        caught_up = end + _CATCH_UP * gap
        bunch = slice(last + 1, int(np.searchsorted(arrival, caught_up)))
        size = bunch.stop - bunch.start
        # The extra arrivals after the gap, as a share of those that it lacks.
        made_up = size * usual_gaps[last - NEIGHBOURS] / gap - _CATCH_UP
        if made_up > _TOLERANCE:
            continue
        in_frontend = _holds_answers(timeline, start, end)
        # Clients that send in waves leave such gaps all the time.
        sudden = gap > _TOLERANCE * gaps[last - NEIGHBOURS : last].max()
        if in_frontend or (made_up > 1 / _TOLERANCE and sudden):
            evenly = np.linspace(start, caught_up, size + 2)[1:-1]
            earlier_by[bunch] = np.maximum(arrival[bunch] - evenly, 0)
            found.append((start, end, in_frontend))
    starts, ends, frontend = np.array(found).reshape(-1, 3).T
    return HeldArrivals(Intervals(starts, ends), frontend > 0, earlier_by)


def _holds_answers(timeline: RequestTimeline, start: float, end: float) -> bool:
    """Whether requests that the engine finished in this gap left only at its end, and none in its middle."""
    margin = _CATCH_UP * (end - start)
    left = timeline.end[(timeline.finish > start) & (timeline.finish < end - margin)]
    left = left[left > start + margin]
    return bool(len(left) >= _MIN_HELD_ANSWERS and (abs(left - end) < margin).all())
