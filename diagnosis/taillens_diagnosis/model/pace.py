"""Finds slow steps: stretches in which the same work takes lastingly longer than usual."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from taillens_diagnosis.arrays import Floats, Ints, Mask, lower_quantile, ranges, runs
from taillens_diagnosis.intervals import Intervals, union
from taillens_diagnosis.model.fit import refit
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs, Pace

_SLOW = 1.3  # identical runs drift by up to about 15% from second to second
_LASTING = 3  # bins
_WITNESSES = 4
_STEEPEST = 2.0
_NEIGHBOURS = 4
_MOSTLY = 0.7


def pace_of(stalls: Intervals, slow: Intervals | None = None, factors: Floats | None = None) -> Pace:
    slow = slow or Intervals()
    since = np.unique(np.concatenate([[-np.inf, np.inf], *stalls, *slow]))
    factor = np.ones(len(since))
    for stretches, values in ((slow, factors), (stalls, np.full(len(stalls.start), np.inf))):
        if values is not None and len(values):
            k = stretches.holding(since)
            factor = np.where((k >= 0) & (since < stretches.end[k]), values[k], factor)
    return Pace(since, factor)


def find_slow(scene: Scene, stalls: Intervals, reliable: Mask, horizon: float) -> tuple[Scene, Intervals]:
    """The scene with the slowness built in and its costs refitted to the rest, and the slow bins."""
    slowed, stretches, confirmed = _look(scene, stalls, reliable, horizon)
    if confirmed < _MOSTLY and len(stretches.start):
        # The incident had bent the first fit, so that ordinary stretches looked slow too.
        costs = _costs_outside(replace(scene, costs=slowed.costs), stretches, reliable)
        slowed, stretches, _ = _look(replace(scene, costs=costs), stalls, reliable, horizon)
    return slowed, stretches


def _costs_outside(scene: Scene, stretches: Intervals, reliable: Mask) -> Costs:
    trace = scene.trace
    calm = reliable & (stretches.covered(trace.arrival, trace.finish) == 0)
    if calm.sum() < _WITNESSES:
        return scene.costs
    return refit(refit(replace(scene, trace=replace(trace, timed=calm)))).costs


def _look(scene: Scene, stalls: Intervals, reliable: Mask, horizon: float) -> tuple[Scene, Intervals, float]:
    """As `find_slow`, with the share of the suspected bins that proved slow."""
    trace = scene.trace
    width = max(lower_quantile(trace.finish - trace.first, 0.25), 20 * trace.step)
    bins, ratios = _ratios(scene, reliable, width)
    if len(bins) < 2 * _LASTING:
        return scene, Intervals(), 1.0
    smooth = pd.Series(ratios).rolling(_LASTING, center=True, min_periods=2).median().to_numpy()
    # If the slow part was most of the trace, the fit took it for the usual.
    quick = lower_quantile(smooth, 0.15)
    usual = quick if quick * _SLOW < 0.95 else 1.0
    # At either end of a trace, requests share their steps with others that it does not hold.
    margin = lower_quantile(trace.finish - trace.first, 0.5)
    surely = (
        (smooth > usual * _SLOW) & (bins * width >= margin) & ((bins + 1) * width <= horizon - margin / 2)
    )
    slow = np.zeros(len(bins), dtype=np.bool_)
    for first, stop in zip(*runs(smooth > usual * (1 + _SLOW) / 2), strict=True):
        if surely[first:stop].sum() >= _LASTING:
            inside = (trace.first < (bins[stop - 1] + 1) * width) & (trace.finish > bins[first] * width)
            slow[first:stop] = inside.sum() >= _WITNESSES
    if not slow.any() or slow.all():
        return scene, Intervals(), 1.0

    # Bins without a witness are as slow as those on both sides, if they are few or the engine was busy.
    starts, following = bins.astype(np.float64), np.roll(bins, -1).astype(np.float64)
    busy = union(trace.admitted, trace.finish).covered(starts * width, following * width) / width
    bridged = np.r_[slow[1:], False] & (following - starts - busy <= _LASTING)
    stretches = Intervals(starts[slow] * width, np.where(bridged, following, starts + 1)[slow] * width)
    near = _near(trace, union(*stretches))
    search = _Search(
        stalls, stretches, bins[slow], np.maximum(smooth[slow] / usual, 1.0), reliable[near], width
    )

    scene = replace(scene, costs=scene.costs.scaled(usual))
    factors = search.factors(scene.take(near))
    scene = replace(scene, costs=_costs_outside(search.paced(scene, factors), stretches, reliable))
    factors = search.factors(scene.take(near))
    kept = (search.mean_by_run(factors) > (1 + _SLOW) / 2)[search.run]
    stretches = Intervals(stretches.start[kept], stretches.end[kept])
    return replace(scene, pace=pace_of(stalls, stretches, factors[kept])), stretches, float(kept.mean())


def _near(trace: Trace, stretches: Intervals) -> Ints:
    """The requests in flight in these stretches, those beside them, and so on: enough to replay the first."""
    for _ in range(_NEIGHBOURS):
        rows = np.flatnonzero(stretches.covered(trace.arrival, trace.finish) > 0)
        stretches = union(
            np.r_[trace.arrival[rows], stretches.start], np.r_[trace.finish[rows], stretches.end]
        )
    return rows


@dataclass(frozen=True)
class _Search:
    """For how much slower steps must be in each slow bin, for decodes to come out `shape` times slower.

    Slower steps gather larger batches, which slows them further, and without bound near saturation.
    So each run of bins gets its power of `shape` by bisection, before single bins are adjusted.
    """

    stalls: Intervals
    stretches: Intervals
    bins: Ints  # of the stretches
    shape: Floats
    reliable: Mask
    width: float

    @cached_property
    def run(self) -> Ints:
        return union(*self.stretches).holding(self.stretches.start)

    def mean_by_run(self, values: Floats) -> Floats:
        return np.bincount(self.run, values) / np.bincount(self.run)

    def factors(self, scene: Scene) -> Floats:
        # Under a growing backlog, the shape is that of the backlog, and the steps' slowness may be even.
        even = np.exp(self.mean_by_run(np.log(self.shape)))[self.run]
        found = [(base**power, power) for base in (even, self.shape) for power in [self._power(scene, base)]]
        tried = [self.paced(scene, factors) for factors, _ in found]
        errors = [self._error(each) for each in tried]
        best = int(np.argmin(errors))
        (factors, power), paced, error = found[best], tried[best], errors[best]
        for _ in range(3):
            late = np.interp(self.bins, *_ratios(paced, self.reliable, self.width))
            adjusted = np.maximum(factors * late ** (0.7 * np.minimum(power, 1)), 1.0)
            paced = self.paced(scene, adjusted)
            if (smaller := self._error(paced)) >= error:
                break
            factors, error = adjusted, smaller
        return factors

    def paced(self, scene: Scene, factors: Floats) -> Scene:
        return replace(scene, pace=pace_of(self.stalls, self.stretches, factors))

    def _error(self, paced: Scene) -> float:
        return float(np.abs(self._misses(paced)[1]).sum())

    def _power(self, scene: Scene, base: Floats) -> Floats:
        run = self.run
        low, high = np.zeros(run[-1] + 1), np.full(run[-1] + 1, _STEEPEST)
        for _ in range(7):
            power = (low + high) / 2
            met, misses = self._misses(self.paced(scene, base ** power[run]))
            too_quick = np.bincount(met, misses, len(power)) > 0
            low, high = np.where(too_quick, power, low), np.where(too_quick, high, power)
        return np.asarray(((low + high) / 2)[run])

    def _misses(self, paced: Scene) -> tuple[Ints, Floats]:
        """For each request in each run of bins: that run, and how much longer it took than modelled."""
        trace, times = paced.trace, paced.times
        request, run, _ = union(*self.stretches).overlaps(trace.admitted, trace.finish)
        misses = (paced.finish - trace.admitted - times.finish + times.admitted)[request]
        return run, np.where(self.reliable[request], misses, 0)


def _ratios(scene: Scene, reliable: Mask, width: float) -> tuple[Ints, Floats]:
    """The bins of time in which someone decoded, and their median of observed over modelled decode time."""
    trace, times, finish = scene.trace, scene.times, scene.finish
    length = finish - trace.first
    usable = np.flatnonzero(reliable & (length > 4 * trace.step) & (length < 40 * width))
    ratio = length[usable] / np.maximum((times.finish - times.first)[usable], trace.step)
    low, high = ((edge[usable] / width + 0.5).astype(np.int64) for edge in (trace.first, finish))
    witness, bins = ranges(low, high)
    medians = pd.Series(ratio[witness]).groupby(bins).median()
    return medians.index.to_numpy(dtype=np.int64), np.asarray(medians, dtype=np.float64)
