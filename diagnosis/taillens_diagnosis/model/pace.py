"""Finds slow steps: stretches in which the same work takes lastingly longer than usual."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from taillens_diagnosis.arrays import Floats, Ints, Mask, lower_quantile, ranges, runs
from taillens_diagnosis.intervals import Intervals
from taillens_diagnosis.model.fit import refit
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.replay.engine import Pace

_SLOW = 1.3  # identical runs drift by up to about 15% from second to second
_LASTING = 3  # bins
_WITNESSES = 4
_STEEPEST = 2.0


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
    trace = scene.trace
    width = max(lower_quantile(trace.finish - trace.first, 0.25), 20 * trace.step)
    bins, ratios = _ratios(scene, reliable, width)
    if len(bins) < 2 * _LASTING:
        return scene, Intervals()
    smooth = pd.Series(ratios).rolling(_LASTING, center=True, min_periods=2).median().to_numpy()
    # If the slow part was most of the trace, the fit took it for the usual.
    quick = lower_quantile(smooth, 0.15)
    usual = quick if quick * _SLOW < 0.95 else 1.0
    slow = np.zeros(len(bins), dtype=np.bool_)
    # At either end of a trace, requests share their steps with others that it does not hold.
    margin = lower_quantile(trace.finish - trace.first, 0.5)
    surely = (
        (smooth > usual * _SLOW) & (bins * width >= margin) & ((bins + 1) * width <= horizon - margin / 2)
    )
    for first, stop in zip(*runs(smooth > usual * (1 + _SLOW) / 2), strict=True):
        inside = (trace.first < (bins[stop - 1] + 1) * width) & (trace.finish > bins[first] * width)
        if surely[first:stop].sum() >= _LASTING and inside.sum() >= _WITNESSES:
            slow[first:stop] = True
    if not slow.any() or slow.all():
        return scene, Intervals()

    # A bin in which nobody decoded is as slow as those on both sides of it.
    bridged = np.r_[slow[1:] & (np.diff(bins) <= _LASTING), False]
    edges = np.stack([bins, np.where(bridged, np.roll(bins, -1), bins + 1)]).astype(np.float64)
    stretches = Intervals(*edges[:, slow] * width)
    calm = replace(trace, timed=reliable & (stretches.covered(trace.arrival, trace.finish) == 0))
    run = np.cumsum(np.diff(slow, prepend=False) & slow)[slow] - 1

    def misses(trial: Scene, factors: Floats) -> Floats:
        paced = replace(trial, pace=pace_of(stalls, stretches, factors))
        return np.log(_ratios(paced, reliable, width)[1][slow])

    shape = np.maximum(smooth[slow] / usual, 1.0)
    scene = replace(scene, costs=scene.costs.scaled(usual))
    factors = _factors(partial(misses, scene), shape, run)
    if calm.timed.sum() >= _WITNESSES:
        slowed = replace(scene, trace=calm, pace=pace_of(stalls, stretches, factors))
        scene = replace(scene, costs=refit(refit(slowed)).costs)
        factors = _factors(partial(misses, scene), shape, run)
    kept = (np.bincount(run, factors) / np.bincount(run) > (1 + _SLOW) / 2)[run]
    stretches = Intervals(stretches.start[kept], stretches.end[kept])
    return replace(scene, pace=pace_of(stalls, stretches, factors[kept])), stretches


def _factors(misses: Callable[[Floats], Floats], shape: Floats, run: Ints) -> Floats:
    """How much slower steps must be in each bin, for decodes to come out `shape` times slower.

    Slower steps gather larger batches, which slows them further, and without bound near saturation.
    So each run of bins gets its power of `shape` by bisection, before single bins are adjusted.
    """

    def solved(base: Floats) -> tuple[Floats, Floats, Floats]:
        low, high = np.zeros(run[-1] + 1), np.full(run[-1] + 1, _STEEPEST)
        for _ in range(7):
            power = (low + high) / 2
            too_quick = np.bincount(run, misses(base ** power[run])) > 0
            low, high = np.where(too_quick, power, low), np.where(too_quick, high, power)
        power = ((low + high) / 2)[run]
        return power, base**power, misses(base**power)

    # Under a growing backlog, the shape is that of the backlog, and the steps' slowness may be even.
    even = np.exp(np.bincount(run, np.log(shape)) / np.bincount(run))[run]
    power, factors, missed = min(map(solved, (even, shape)), key=lambda found: np.abs(found[2]).sum())
    for _ in range(3):
        adjusted = np.maximum(factors * np.exp(0.7 * np.minimum(power, 1) * missed), 1.0)
        if np.abs(now_missed := misses(adjusted)).sum() >= np.abs(missed).sum():
            break
        factors, missed = adjusted, now_missed
    return factors


def _ratios(scene: Scene, reliable: Mask, width: float) -> tuple[Ints, Floats]:
    """The bins of time in which someone decoded, and their median of observed over modelled decode time."""
    trace, times = scene.trace, scene.retrace()
    finish = trace.end if scene.settings.held else trace.finish
    length = finish - trace.first
    usable = np.flatnonzero(reliable & (length > 4 * trace.step) & (length < 40 * width))
    ratio = length[usable] / np.maximum((times.finish - times.first)[usable], trace.step)
    low, high = ((edge[usable] / width + 0.5).astype(np.int64) for edge in (trace.first, finish))
    witness, bins = ranges(low, high)
    medians = pd.Series(ratio[witness]).groupby(bins).median()
    return medians.index.to_numpy(dtype=np.int64), np.asarray(medians, dtype=np.float64)
