"""Finds slow steps: intervals in which the same work takes lastingly longer than usual."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_diagnosis.core.arrays import (
    Floats,
    Ints,
    Mask,
    group_medians,
    lower_quantile,
    ranges,
    rolling_median,
    true_ranges,
)
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.thresholds import (
    DRIFT,
    MAJORITY,
    MIN_FOR_P99,
    MIN_REPEATS,
    SLOW,
    UNDISTURBED,
)
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.search import refit
from taillens_diagnosis.fit.timeline import MIN_FOR_COSTS, ROUNDS, RequestTimeline
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import SlowdownProfile

_STILL_SLOW = (1 + SLOW) / 2  # hysteresis: a slow interval extends as far as this ratio holds
_MIN_BIN_STEPS = 20
# If the fastest bins are under the model by more than a slowdown, the fit took the slow part for the usual.
_FAST_QUANTILE = 0.15
_REFIT_ROUNDS = 4  # of descent: the incident may have pulled the first fit far off
_NEIGHBOUR_HOPS = 4  # more replay an interval more exactly, but take longer
_MAX_POWER = 2.0
_OVERRUN = 0.1  # of a run of slow bins, under a backlog; simulated slowdowns of 4 to 5 times show 8 to 17%
BISECTIONS = 7  # these find an exponent or a factor to within about 1%
_DAMPING = 0.7  # slower steps also make a queue, so a full correction overshoots


def find_slow(
    fitted: FittedReplay, stalls: Intervals, reliable: Mask, horizon: float
) -> tuple[FittedReplay, Intervals]:
    """The replay with the slowness built in and its costs refitted to the rest, and the slow bins."""
    slowed, intervals = _detect(fitted, stalls, reliable, horizon)
    # The incident biased the first fit, which can hide its edges or make other intervals look slow.
    before = 0.0
    for _ in range(ROUNDS):
        if (length := (intervals.end - intervals.start).sum()) <= (1 + DRIFT) * before:
            break
        # Where it has just grown, more of it may be hidden, so a wide margin is worth fewer requests.
        enough = min(MAJORITY * len(fitted.timeline), MIN_FOR_P99 if before else np.inf)
        around = _widened(intervals, fitted.timeline, enough)
        before, costs = length, _costs_outside(slowed, around, reliable)
        slowed, intervals = _detect(replace(fitted, costs=costs), stalls, reliable, horizon)
    return slowed, intervals


def _widened(intervals: Intervals, timeline: RequestTimeline, enough: float) -> Intervals:
    """With a margin, or else with the gaps between near ones, if that leaves enough requests to fit to."""
    start, end = union(*intervals)
    around = union(start - (end - start), end + (end - start))
    # A biased fit can hide the middle of one slow interval, and show its two ends.
    opens = np.diff(around.holding(start), prepend=-1) > 0
    bridged = Intervals(start[opens], end[np.roll(opens, -1)])
    for wider, least in ((around, enough), (bridged, MIN_FOR_COSTS)):
        if (wider.covered(timeline.arrival, timeline.finish) == 0).sum() > least:
            return wider
    return intervals


def _costs_outside(fitted: FittedReplay, intervals: Intervals, reliable: Mask) -> Costs:
    timeline = fitted.timeline
    outside = reliable & (intervals.covered(timeline.arrival, timeline.finish) == 0)
    if outside.sum() < MIN_FOR_COSTS:
        return fitted.costs
    return refit(replace(fitted, timeline=replace(timeline, timed=outside)), _REFIT_ROUNDS).costs


def _detect(
    fitted: FittedReplay, stalls: Intervals, reliable: Mask, horizon: float
) -> tuple[FittedReplay, Intervals]:
    timeline = fitted.timeline
    # A bin is as wide as a short decode, which cannot resolve less.
    width = max(lower_quantile(timeline.finish - timeline.first, UNDISTURBED), _MIN_BIN_STEPS * timeline.step)
    bins, ratios = _ratios(fitted, reliable, width)
    if len(bins) < 2 * MIN_REPEATS:
        return fitted, Intervals()
    smooth = rolling_median(ratios, MIN_REPEATS)
    quick = lower_quantile(smooth, _FAST_QUANTILE)
    usual = quick if quick * SLOW < 1 - DRIFT else 1.0
    # At either end of a trace, requests share their steps with others that it does not hold.
    margin = lower_quantile(timeline.finish - timeline.first, 0.5)
    interior = (bins * width >= margin) & ((bins + 1) * width <= horizon - margin / 2)
    surely = (smooth > usual * SLOW) & interior
    slow = np.zeros(len(bins), dtype=np.bool_)
    for first, stop in zip(*true_ranges(smooth > usual * _STILL_SLOW), strict=True):
        if surely[first:stop].sum() >= MIN_REPEATS:
            inside = (timeline.first < (bins[stop - 1] + 1) * width) & (timeline.finish > bins[first] * width)
            slow[first:stop] = inside.sum() >= MIN_FOR_COSTS  # or one late request could pass for it
    if not slow.any() or slow.all():
        return fitted, Intervals()

    # Bins in which nobody decoded are as slow as those on both sides, if they are few or the engine was busy.
    starts, following = bins.astype(np.float64), np.roll(bins, -1).astype(np.float64)
    busy = union(timeline.admitted, timeline.finish).covered(starts * width, following * width) / width
    bridged = np.r_[slow[1:], False] & (following - starts - busy <= MIN_REPEATS)
    intervals = Intervals(starts[slow] * width, np.where(bridged, following, starts + 1)[slow] * width)
    near = _near(timeline, union(*intervals))
    shape = np.maximum(smooth[slow] / usual, 1.0)
    search = _FactorSearch(stalls, intervals, bins[slow], shape, reliable[near], width)

    fitted = replace(fitted, costs=fitted.costs.scaled(usual))
    factors = search.factors(fitted.take(near))
    fitted = replace(fitted, costs=_costs_outside(search.slowed(fitted, factors), intervals, reliable))
    factors = search.factors(fitted.take(near))
    kept = (search.mean_by_run(factors) > _STILL_SLOW)[search.run]
    intervals = Intervals(intervals.start[kept], intervals.end[kept])
    slowdown = SlowdownProfile.of(stalls, intervals, factors[kept])
    return replace(fitted, slowdown=slowdown), intervals


def _near(timeline: RequestTimeline, intervals: Intervals) -> Ints:
    """The requests in flight in these intervals, those beside them, and so on: enough to replay the first."""
    for _ in range(_NEIGHBOUR_HOPS):
        rows = np.flatnonzero(intervals.covered(timeline.arrival, timeline.finish) > 0)
        intervals = union(
            np.r_[timeline.arrival[rows], intervals.start], np.r_[timeline.finish[rows], intervals.end]
        )
    return rows


@dataclass(frozen=True)
class _FactorSearch:
    """Finds each slow bin's factor on step time, given that decodes took `shape` times their modelled time.

    Slower steps gather larger batches, which slows them further, and without bound near saturation.
    So each run of bins gets its power of `shape` by bisection, before single bins are adjusted.
    """

    stalls: Intervals
    intervals: Intervals
    bins: Ints  # of the intervals
    shape: Floats
    reliable: Mask
    width: float

    @cached_property
    def run(self) -> Ints:
        return union(*self.intervals).holding(self.intervals.start)

    def mean_by_run(self, values: Floats) -> Floats:
        return np.bincount(self.run, values) / np.bincount(self.run)

    def factors(self, fitted: FittedReplay) -> Floats:
        # Under a growing backlog, the shape is that of the backlog, and the steps' slowness may be even.
        even = np.exp(self.mean_by_run(np.log(self.shape)))[self.run]
        # The backlog's long decodes also make a run look slow for a while after its end.
        sizes = np.bincount(self.run)
        to_go = (np.cumsum(sizes)[self.run] - np.arange(len(even))) / sizes[self.run]
        ended = np.where(to_go > _OVERRUN, even, 1.0)
        found = [
            (base**power, power)
            for base in (even, self.shape, ended)
            for power in [self._bisect_power(fitted, base)]
        ]
        tried = [self.slowed(fitted, factors) for factors, _ in found]
        errors = [self._error(each) for each in tried]
        best = int(np.argmin(errors))
        (factors, power), slowed, error = found[best], tried[best], errors[best]
        for _ in range(ROUNDS):
            late = np.interp(self.bins, *_ratios(slowed, self.reliable, self.width))
            adjusted = np.maximum(factors * late ** (_DAMPING * np.minimum(power, 1)), 1.0)
            slowed = self.slowed(fitted, adjusted)
            if (smaller := self._error(slowed)) >= error:
                break
            factors, error = adjusted, smaller
        return factors

    def slowed(self, fitted: FittedReplay, factors: Floats) -> FittedReplay:
        return replace(fitted, slowdown=SlowdownProfile.of(self.stalls, self.intervals, factors))

    def _error(self, slowed: FittedReplay) -> float:
        return float(np.abs(self._residuals(slowed)[1]).sum())

    def _bisect_power(self, fitted: FittedReplay, base: Floats) -> Floats:
        run = self.run
        low, high = np.zeros(run[-1] + 1), np.full(run[-1] + 1, _MAX_POWER)
        for _ in range(BISECTIONS):
            power = (low + high) / 2
            met, residuals = self._residuals(self.slowed(fitted, base ** power[run]))
            too_quick = np.bincount(met, residuals, len(power)) > 0
            low, high = np.where(too_quick, power, low), np.where(too_quick, high, power)
        return np.asarray(((low + high) / 2)[run])

    def _residuals(self, slowed: FittedReplay) -> tuple[Ints, Floats]:
        """For each request in each run of bins: that run, and how much longer it took than modelled."""
        timeline, times = slowed.timeline, slowed.times
        request, run, _ = union(*self.intervals).overlaps(timeline.admitted, timeline.finish)
        residuals = (slowed.finish - timeline.admitted - times.finish + times.admitted)[request]
        return run, np.where(self.reliable[request], residuals, 0)


def _ratios(fitted: FittedReplay, reliable: Mask, width: float) -> tuple[Ints, Floats]:
    """The bins of time in which someone decoded, and their median of observed over modelled decode time."""
    timeline, times, finish = fitted.timeline, fitted.times, fitted.finish
    length = finish - timeline.first
    usable = np.flatnonzero(reliable)
    ratio = length[usable] / np.maximum((times.finish - times.first)[usable], timeline.step)
    low, high = ((edge[usable] / width + 0.5).astype(np.int64) for edge in (timeline.first, finish))
    request, bins = ranges(low, high)
    return group_medians(bins, ratio[request])
