"""Fits the noise in launch times. The costs describe the usual step; a P99 also holds the unlucky ones."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from taillens_diagnosis.arrays import Floats, Mask
from taillens_diagnosis.model.sampling import sample
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.replay.engine import Costs

_SPREADS = (0.0, 0.08, 0.16, 0.24, 0.32, 0.4)
_LEVELS = (0.75, 0.9, 0.95, 0.98)
_BLOCKING = 0.1  # of launches. Spans cannot show it; step logs of vLLM do
_LENGTH, _SPELL = 8191, 25  # launches


@lru_cache(maxsize=64)
def _normal(seed: int) -> Floats:
    """Half of the variance comes in spells: a busy CPU slows several launches in a row."""
    random = np.random.default_rng(seed)
    spells = np.repeat(random.standard_normal(_LENGTH // _SPELL + 1), _SPELL)[:_LENGTH]
    return (random.standard_normal(_LENGTH) + spells) / float(np.sqrt(2))


def noise(spread: float, seed: int) -> Floats:
    return np.exp(spread * _normal(seed))


@lru_cache(maxsize=64)
def blocks(seed: int) -> Mask:
    return np.random.default_rng([seed, 1]).random(_LENGTH) < _BLOCKING


def fit_jitter(whole: Scene) -> tuple[Costs, float]:
    """The spread that gives prefills their observed tail, and the costs that then keep the mean time."""
    rows, scored = sample(whole.trace)
    scene = whole.take(rows)
    trace = scene.trace
    short = scored & (trace.prompt - trace.cached <= np.quantile(trace.prompt - trace.cached, 0.9))
    if not short.any():
        return scene.costs, 0.0
    start = np.where(scene.pinned, trace.admitted, trace.arrival + scene.lag)

    def shape(first: Floats) -> Floats:
        logs = np.log(np.quantile(np.maximum(first - start, trace.step)[short], [0.5, *_LEVELS]))
        return np.asarray(logs[1:] - logs[0])

    observed = shape(trace.first)
    misses = [np.abs(shape(scene.retrace(noise(each, 0)).first) - observed).sum() for each in _SPREADS]
    spread = _SPREADS[int(np.argmin(misses))]

    # A preempted request stands still for a reason that a pinned replay does not have.
    finish = trace.end if scene.settings.held else trace.finish
    for seed in (1, 2):
        times = scene.retrace(noise(spread, seed))
        real, modelled = (finish - trace.admitted)[scored], (times.finish - times.admitted)[scored]
        usual = np.abs(np.log(np.maximum(real, trace.step) / np.maximum(modelled, trace.step))) < 0.25
        if usual.any() and modelled[usual].sum() > 0:
            speed = float(real[usual].sum() / modelled[usual].sum()) ** 0.7  # slower steps also queue
            scene = replace(scene, costs=scene.costs.scaled(speed))
    return scene.costs, spread
