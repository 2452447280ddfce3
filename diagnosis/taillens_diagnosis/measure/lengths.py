"""Which requests are long. That depends on the traffic around them, never on a fixed count."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, known, lower_quantile

_MOST_RANKS = 50_000  # of more lengths than this, evenly spaced ranks stand for all
_LONG_RATIO = 8  # times the median


def long_above(tokens: Floats) -> float:
    """A multiple of the median, moved into a wide gap nearby so that it does not cut through a group."""
    lengths = known(tokens)
    lengths.sort()
    ranks = np.linspace(0, len(lengths) - 1, min(_MOST_RANKS, len(lengths)))
    lengths = np.maximum(lengths[ranks.round().astype(np.int64)], 1)
    if len(lengths) < 2:
        return np.inf
    median = lower_quantile(lengths, 0.5)
    ratios = lengths[1:] / lengths[:-1]
    near = (
        (lengths[1:] >= 0.75 * _LONG_RATIO * median)
        & (lengths[:-1] <= 3 * _LONG_RATIO * median)
        & (ratios >= 1.5)
    )
    if not near.any():
        return _LONG_RATIO * median
    cut = int(np.where(near, ratios, 0).argmax())
    return max(float(np.floor(np.sqrt(lengths[cut] * lengths[cut + 1]))), _LONG_RATIO / 2 * median)
