"""Which requests are long. That depends on the traffic around them, never on a fixed count."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, known, lower_quantile

_MOST_RANKS = 50_000  # of more lengths than this, evenly spaced ranks stand for all
_LONG_RATIO = 8  # times the median
_MAX_LONG_SHARE = 0.4  # of the requests: the ordinary one is never long
_MIN_SEPARATION = 0.8  # share of the variance between two groups; halving one bell curve gives 0.64


def long_above(tokens: Floats) -> float:
    """The length above which a request is much longer than the short ones."""
    lengths = known(tokens)
    lengths.sort()
    ranks = np.linspace(0, len(lengths) - 1, min(_MOST_RANKS, len(lengths)))
    lengths = np.maximum(lengths[ranks.round().astype(np.int64)], 1)
    if len(lengths) < 2:
        return np.inf
    return _otsu_split(lengths) or _multiple_of_median(lengths)


def _otsu_split(lengths: Floats) -> float | None:
    """Otsu's split, for traffic of two clear kinds."""
    logs = np.log(lengths)
    below = np.arange(1, len(logs))
    sums = np.cumsum(logs)[:-1]
    distance = (logs.sum() - sums) / (len(logs) - below) - sums / below
    between = below * (len(logs) - below) / len(logs) ** 2 * distance**2
    cut = int(between.argmax())
    clear = between[cut] >= _MIN_SEPARATION * logs.var() and distance[cut] >= np.log(_LONG_RATIO * 0.75)
    return _midpoint(lengths, cut) if clear and cut + 1 >= len(logs) * (1 - _MAX_LONG_SHARE) else None


def _multiple_of_median(lengths: Floats) -> float:
    """A multiple of the median, moved into a wide gap nearby so that it does not cut through a group."""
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
    return max(_midpoint(lengths, cut), _LONG_RATIO / 2 * median)


def _midpoint(lengths: Floats, cut: int) -> float:
    return float(np.floor(np.sqrt(lengths[cut] * lengths[cut + 1])))
