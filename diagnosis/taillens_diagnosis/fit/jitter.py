"""Fits the noise in launch times. The costs describe the usual step; a P99 also holds the slow ones."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.sampling import sample
from taillens_diagnosis.simulator.noise import launch_noise
from taillens_diagnosis.simulator.workload import Times

_SPREADS = (0.0, 0.12, 0.21, 0.3)  # of the launch noise; the result is interpolated, so this is its range
_SPEEDS = (0.94, 0.98, 1.02, 1.06)  # likewise, for the factor on all costs
_SPREAD_SEEDS, _MEAN_SEEDS, _QUEUE_SEEDS = (0, 1), (2, 3), (4, 5, 6)  # no stage reuses another's noise
_MAX_LOG_ERROR = 0.25  # a request further from its replay was preempted, which a pinned replay leaves out
_DAMPING = 0.7  # exponent on a correction: slower steps also queue, so a full one overshoots
_DRIFT_PARTS = 8  # with more, each part's median is noisy; with fewer, drift averages out
_MAX_PROMPT_QUANTILE = 0.95  # longer prompts are left out, as their tail is not noise
_LONG_QUANTILE = 0.9
_LONG_RATIO = 4.0  # so are those who met a prompt of this many times that quantile
_MAX_OVER_MEDIAN = 2.0  # and those who took this many times the median
_QUANTILES = (0.5, 0.9, 0.95, 0.98)  # the tail's shape is the others over the first


def with_jitter(whole: FittedReplay) -> FittedReplay:
    """With the spread that gives the latencies their observed tails, and costs that keep their mean."""
    rows, scored = sample(whole.timeline)
    fitted = whole.take(rows)
    timeline = fitted.timeline
    if not scored.any():
        return whole
    spread = _spread(fitted, scored)

    real = (fitted.finish - timeline.admitted)[scored]
    for seed in _MEAN_SEEDS:
        times = fitted.replay_pinned(launch_noise(spread, seed))
        modelled = (times.finish - times.admitted)[scored]
        log_error = np.log(np.maximum(real, timeline.step) / np.maximum(modelled, timeline.step))
        usual = np.abs(log_error) < _MAX_LOG_ERROR
        if modelled[usual].sum() > 0:
            speed = float(real[usual].sum() / modelled[usual].sum()) ** _DAMPING
            fitted = replace(fitted, costs=fitted.costs.scaled(speed))
    if fitted.pinned.any():
        fitted = replace(fitted, costs=fitted.costs.scaled(_speed_of_queue(fitted, scored, spread)))
    return replace(whole, costs=fitted.costs, jitter=spread)


def drift(fitted: FittedReplay) -> float:
    """The spread of the engine's speed from one part of the run to the next."""
    timeline, times = fitted.timeline, fitted.times
    real = np.maximum(fitted.finish - timeline.admitted, timeline.step)
    modelled = np.maximum(times.finish - times.admitted, timeline.step)
    errors = np.log(real / modelled)[timeline.timed]
    parts = np.array_split(errors, min(_DRIFT_PARTS, len(errors)))
    return float(np.std([np.median(part) for part in parts]))


def _spread(fitted: FittedReplay, scored: Mask) -> float:
    """Judged on the requests that met no long prompt or limit, whose tail is the noise alone."""
    timeline = fitted.timeline
    tokens, noiseless = timeline.computed, fitted.times

    def latencies(times: Times) -> tuple[Floats, Floats]:
        return times.first - fitted.start, (times.finish - times.first) / np.maximum(timeline.decode_steps, 1)

    usable = scored & (tokens <= np.quantile(tokens, _MAX_PROMPT_QUANTILE))
    long = tokens > _LONG_RATIO * np.quantile(tokens, _LONG_QUANTILE)
    long_prefills = union(timeline.admitted[long], timeline.first[long])
    usable &= long_prefills.covered(timeline.arrival, timeline.finish) == 0
    for each in latencies(noiseless):
        usable &= each <= _MAX_OVER_MEDIAN * np.median(each[scored])
    if not usable.any():
        return 0.0

    def shape(times: Times) -> Floats:
        logs = np.log(
            np.quantile(np.maximum(latencies(times), timeline.step / 2)[:, usable], _QUANTILES, axis=1)
        )
        return np.asarray(logs[1:] - logs[0])

    real = shape(fitted.observed)
    wider = [
        np.mean([shape(fitted.replay_pinned(launch_noise(each, seed))) - real for seed in _SPREAD_SEEDS])
        for each in _SPREADS
    ]
    return float(np.interp(0, np.maximum.accumulate(wider), _SPREADS))


def _speed_of_queue(fitted: FittedReplay, scored: Mask, spread: float) -> float:
    """Behind a limit, the length of the queue measures the engine's speed more finely than any step."""
    free = replace(fitted, pinned=np.zeros_like(fitted.pinned))

    def later(speed: float) -> float:
        slowed = replace(free, costs=fitted.costs.scaled(speed))
        replays = (slowed.replay_pinned(launch_noise(spread, seed)) for seed in _QUEUE_SEEDS)
        return float(np.mean([(times.finish - fitted.finish)[scored] for times in replays]))

    return float(np.interp(0, np.maximum.accumulate([later(speed) for speed in _SPEEDS]), _SPEEDS))
