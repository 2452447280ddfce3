"""Seeded noise in launch times. The costs describe the usual step; a P99 also holds the unlucky ones."""

from functools import lru_cache

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask

_BLOCKING_SHARE = 0.1  # of launches. Spans cannot show it; vLLM's step logs do
_LAUNCHES = 8191  # before the noise repeats; a prime, so that it does not line up with the traffic
_BUSY_LAUNCHES = 25  # a busy CPU slows this many in a row
_OWN_WEIGHT = 1.55  # of each launch's own uniform noise, whose variance is then 0.8
_BUSY_WEIGHT = 0.77  # of the uniform noise that a row of launches shares, whose variance is then 0.2


def launch_noise(spread: float, seed: int) -> Floats:
    return 1 + spread * _unit_noise(seed)


@lru_cache(maxsize=64)
def blocking_launches(seed: int) -> Mask:
    return np.random.default_rng([seed, 1]).random(_LAUNCHES) < _BLOCKING_SHARE


@lru_cache(maxsize=64)
def _unit_noise(seed: int) -> Floats:
    """Bounded, as launch times are."""
    random = np.random.default_rng(seed)
    busy = np.repeat(random.uniform(-1, 1, _LAUNCHES // _BUSY_LAUNCHES + 1), _BUSY_LAUNCHES)[:_LAUNCHES]
    return _OWN_WEIGHT * random.uniform(-1, 1, _LAUNCHES) + _BUSY_WEIGHT * busy
