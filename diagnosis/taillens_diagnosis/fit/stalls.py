"""Finds stalls: silences, with work pending, that no prefill explains."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask, lower_quantile
from taillens_diagnosis.core.intervals import Intervals, concurrency_at, union
from taillens_diagnosis.core.thresholds import MIN_REPEATS, MOST, STALL_STEPS, UNDISTURBED
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.search import fit_error
from taillens_diagnosis.fit.timeline import SLACK_STEPS

# Empirical. Looser values report prefills and slow steps as stalls; stricter ones miss stalls.
_LATE_ERRORS = 2  # fit errors by which a request counts as late
_MIN_LATE = 2  # requests in flight that must be late
_LATE_FRACTION = 0.75  # and their share: a stall delays all of them
_ROWS_BEFORE = 10  # neighbouring requests, which show the engine's speed at the time
_ROWS_AFTER = 30
_NEIGHBOUR_QUANTILE = 0.3  # low, because the stall's backlog delays some of them
_NO_ARRIVAL_FACTOR = 2  # on the threshold: if no arrival was kept waiting, the delay may be an earlier one
_START_QUANTILE = 0.9  # of the latencies: for this long after the start, unseen requests may be running
_START_FACTOR = 4  # so a stall must be this many times longer then
PAUSE_STEPS = 10  # that an arrival waited: a shorter pause cannot show, even if it is frequent


def find_stalls(fitted: FittedReplay, events: Floats, reliable: Mask, horizon: float) -> Intervals:
    """`events` are the moments at which the engine was seen to make progress, searched up to `horizon`.
    Only `reliable` requests are evidence: a preempted one stands still while the engine does not.

    Silence alone proves nothing, since spans say nothing between a first and a last token. In a
    stall every request in flight also comes out later than modelled, by the same amount.
    """
    search, step = _StallSearch(fitted, reliable), fitted.timeline.step
    found: list[tuple[float, float]] = []
    for start, end in search.silences(events, horizon):
        # The first silence after a stall is the engine catching up.
        catching_up = any(0 <= start - resumed < search.shortest for _, resumed in found)
        if not catching_up and (length := search.measure(start, end)):
            found.append((end - step - length, end - step))
    return union(*np.array(found).T) if found else Intervals()


def possible_pauses(fitted: FittedReplay, events: Floats, horizon: float) -> Intervals:
    """Silences that kept an arrival out of the engine for longer than any prefill in them explains.

    Frequent pauses make everyone late, and so hide each other from `find_stalls`. These are only
    candidates: a slow front end looks the same, until a fit with them is tried.
    """
    timeline, least = fitted.timeline, PAUSE_STEPS * fitted.timeline.step
    events = np.union1d(events, timeline.admitted)  # the scheduler ran then
    silent = np.flatnonzero((np.diff(events) > least) & (events[:-1] < horizon))
    start, end = events[silent], events[silent + 1] - timeline.step
    free = np.flatnonzero(~fitted.pinned & (timeline.hold == 0))
    if not len(free):
        return Intervals()
    first = free[np.minimum(np.searchsorted(timeline.arrival[free], start), len(free) - 1)]
    arrival = timeline.arrival[first]
    prefill = fitted.times.first - fitted.times.admitted
    prefilling = concurrency_at(timeline.admitted, timeline.first, (arrival + end) / 2, prefill)
    waited = (arrival >= start) & (timeline.admitted[first] >= end) & (end - arrival > least + prefilling)
    waited &= union(timeline.admitted, timeline.finish).covered(arrival, end) > 0
    waited &= np.isfinite(fitted.slowdown.at(end - least / 2))
    if waited.sum() < MIN_REPEATS:
        return Intervals()
    # It began between the last progress and that arrival.
    began = arrival - np.minimum((arrival - start) / 2, least)
    began, end = began[waited], end[waited]
    # Real pauses have ordinary steps between them. Silences that follow each other are slow steps.
    in_a_row = np.median(began[1:] - end[:-1]) < np.median(end - began)
    return Intervals() if in_a_row else Intervals(began, end)


class _StallSearch:
    def __init__(self, fitted: FittedReplay, reliable: Mask) -> None:
        timeline = self.timeline = fitted.timeline
        self.fitted, self.reliable = fitted, reliable
        self.error, self.shortest = fit_error(timeline, fitted.times), STALL_STEPS * timeline.step
        # With speculation each request's length is uncertain by itself, and only their median is evidence.
        self.averaged = fitted.settings.draft_tokens > 0
        self.since = np.where(fitted.pinned, timeline.admitted, timeline.arrival)
        self.observed, self.modelled = timeline.finish - self.since, fitted.times.finish - self.since
        self.slowdown = self.observed / np.maximum(self.modelled, timeline.step)
        self.start_up = lower_quantile(self.modelled, _START_QUANTILE)
        self.latest_finish = np.maximum.accumulate(timeline.finish)
        by_first = np.argsort(timeline.first, kind="stable")
        self.firsts = timeline.first[by_first]
        self.prefill_work = timeline.computed[by_first] * fitted.costs.prefill_token

    def silences(self, events: Floats, horizon: float) -> Floats:
        """The start and end of each long silence in which most requests are late, longest first."""
        silent = np.flatnonzero((np.diff(events) > self.shortest) & (events[:-1] < horizon))
        late = (
            self.observed - self.modelled
            > self.shortest / 2 + _LATE_ERRORS * self.error * self.observed * (not self.averaged)
        )
        pending, overdue = (
            concurrency_at(self.since[who], self.timeline.finish[who], events[silent + 1] - self.shortest / 2)
            for who in (self.reliable, self.reliable & late)
        )
        silent = silent[
            (overdue >= _MIN_LATE) & (overdue >= (0.5 if self.averaged else _LATE_FRACTION) * pending)
        ]
        silent = silent[np.argsort(events[silent] - events[silent + 1], kind="stable")]
        return np.column_stack([events[silent], events[silent + 1]])

    def measure(self, start: float, end: float) -> float:
        """The length of the stall in a silence, or 0. It is taken off `observed`, so that it counts once."""
        timeline, cutoff = self.timeline, end - self.shortest / 2
        low, high = np.searchsorted(self.latest_finish, end), np.searchsorted(timeline.arrival, cutoff)
        near = np.arange(max(int(low) - _ROWS_BEFORE, 0), min(int(high) + _ROWS_AFTER, len(timeline)))
        inside = (self.since[near] < cutoff) & (timeline.finish[near] >= end)
        in_flight, others = near[self.reliable[near] & inside], near[self.reliable[near] & ~inside]
        if not len(in_flight):
            return 0.0
        excess = self._excess(in_flight, others)
        present = end - np.maximum(self.since[in_flight], start)
        # One that lost most of its time in the silence came after the stall began.
        came_during = (excess >= MOST * present) & (self.since[in_flight] > start)
        lengths = np.where(came_during, present.max(), excess)
        length = min(
            lower_quantile(lengths, 0.5 if self.averaged else UNDISTURBED),
            float(present.max()) - timeline.step,
        )
        rest = self.observed[in_flight] - np.minimum(length, present)
        if length < self._threshold(start, in_flight, rest, self._prefill_time(start, end, near)):
            return 0.0
        self.observed[in_flight] = rest
        return length

    def _excess(self, in_flight: Ints, others: Ints) -> Floats:
        """How late each request is, beyond what its neighbours were late by."""
        enough = len(others) >= MIN_REPEATS
        slowdown = max(lower_quantile(self.slowdown[others], _NEIGHBOUR_QUANTILE), 1.0) if enough else 1.0
        return np.asarray(self.observed[in_flight] - slowdown * self.modelled[in_flight])

    def _prefill_time(self, start: float, end: float, near: Ints) -> float:
        """The longest prefill in the silence, or all that end with it: a backlog is prefilled at once."""
        timeline, times = self.timeline, self.fitted.times
        rows = near[(timeline.admitted[near] < end) & (timeline.first[near] > start)]
        low, high = self.firsts.searchsorted(start, "right"), self.firsts.searchsorted(end + timeline.step)
        return float(
            (times.first[rows] - times.admitted[rows]).max(initial=self.prefill_work[low:high].sum())
        )

    def _threshold(self, start: float, in_flight: Ints, rest: Floats, prefill: float) -> float:
        """The shortest stall that slow or crowded steps and prefills cannot explain."""
        local_step = lower_quantile(
            rest / (self.timeline.decode_steps[in_flight] + 1 + SLACK_STEPS), UNDISTURBED
        )
        threshold = max(self.shortest, STALL_STEPS * local_step, MOST * prefill)
        waits = (self.timeline.admitted - self.since)[in_flight[self.since[in_flight] > start]]
        if self.averaged and not (waits > max(self.shortest / 2, prefill)).any():
            # With nobody kept waiting, poor draft acceptance alone can double a few requests' time.
            threshold = max(threshold, float(np.median(self.modelled[in_flight])))
        threshold *= 1 if (self.since[in_flight] > start).any() else _NO_ARRIVAL_FACTOR
        return threshold * (_START_FACTOR if start < self.start_up else 1)
