"""Whether a percentile moved by more than chance, and by how much it may have.

A percentile is higher on one side if, for some latency between the two, a larger share of that
side is slower. That turns the question into one about shares, whose clustered variance is known.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from taillens_diagnosis.compare.clusters import BURST_WEIGHT, Shares, z_score
from taillens_diagnosis.compare.pairs import paired_z
from taillens_diagnosis.compare.results import LEAST_MS, Outcome, Percentile
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, known
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import DRIFT, MIN_REPEATS
from taillens_diagnosis.measure.percentiles import Ranked

FEWEST = {50: 10, 95: 20, 99: 50}  # requests on each side, for each percentile
BEYOND_CHANCE = 3.0  # standard errors; well above the usual 2, as nine percentiles are tested at once
BEYOND_CHANCE_UNPAIRED = 3.5  # at 3, one in 125 simulated pairs with a few long prompts differed by chance
Z_95 = 1.96  # standard errors on either side of a 95% interval
_MANY = 200  # requests on each side, to test the median between bursts too
_STEP = 0.01  # between thresholds, as a logarithm


@dataclass(frozen=True)
class Latencies:
    """One metric of one side."""

    count: int
    percentiles_ms: dict[int, float]
    first: int  # the lowest threshold, in steps
    slower: Shares  # than each threshold: all of them at the first, none at the last
    evenly: Shares  # the same, with a burst counting no more than any other interval

    @classmethod
    def of(cls, ms: Floats, block: Ints) -> "Latencies | None":
        if (unknown := np.isnan(ms)).any():
            ms, block = ms[~unknown], block[~unknown]
        if not len(ms):
            return None
        steps = _steps(ms)
        first, blocks = int(steps.min()), int(block.max()) + 1
        width = int(steps.max()) - first + 2
        steps += block * width - first
        counts = np.bincount(steps, minlength=blocks * width).reshape(blocks, width)
        slower = counts[:, ::-1].cumsum(axis=1)[:, ::-1].astype(np.float64)
        exact = dict(zip(FEWEST, map(Ranked(ms).percentile, FEWEST), strict=True))
        totals = slower[:, 0]
        weights = np.minimum(BURST_WEIGHT * np.median(totals[totals > 0]) / np.maximum(totals, 1), 1)
        even = slower * weights[:, None]
        return cls(len(ms), exact, first, Shares.of(slower, totals), Shares.of(even, even[:, 0]))

    def above(self, steps: Ints) -> Shares:
        return self.slower.at(steps - self.first)

    def between_bursts(self) -> tuple["Latencies", int]:
        """These latencies with the bursts weighed down, and their median in steps."""
        return replace(self, slower=self.evenly), self.first + int((self.evenly.share > 0.5).sum()) - 1


@dataclass(frozen=True)
class PercentileTest:
    figure: Percentile
    z: float  # the change, in standard errors
    z_if_doubled: float  # the same, had the candidate's percentile been twice the base's


def compare_percentile(
    metric: Metric,
    percentile: int,
    base: Latencies,
    candidate: Latencies,
    min_effect: float,
    min_z: float = BEYOND_CHANCE,
    paired: tuple[Floats, Floats, Ints] | None = None,
) -> PercentileTest:
    """`paired` are the same requests' latencies on each side, and their blocks."""
    before, after = (max(side.percentiles_ms[percentile], LEAST_MS) for side in (base, candidate))
    low, high = _steps(np.array([before, after])).tolist()
    ratio = after / before
    drift = round(np.log1p(speed_drift(min_effect)) / _STEP)
    z, z_if_doubled = _z_scores(base, candidate, low, high, drift)
    if percentile == 50 and min(base.count, candidate.count) >= _MANY:
        # Bursts can hold enough requests to blur even the median. A shift between them is evidence too.
        (old, old_median), (new, new_median) = base.between_bursts(), candidate.between_bursts()
        even_z, even_if_doubled = _z_scores(old, new, old_median, new_median, drift)
        agrees = np.sign(high - low) * (new_median - old_median) * _STEP > np.log1p(min_effect)
        z, z_if_doubled = max(z, even_z * agrees), max(z_if_doubled, even_if_doubled)
    if paired:
        old_ms, new_ms, block = paired
        quick, slow = (old_ms, new_ms) if ratio > 1 else (new_ms, old_ms)
        allowed = latency_drift(min_effect)
        # Either test will do: of the pairs around the percentile, or of all that pass its lower value.
        for chosen in (_around(old_ms * new_ms, percentile), np.maximum(old_ms, new_ms) > min(before, after)):
            z = max(z, paired_z(quick, slow, block, chosen, allowed))
        doubled = new_ms * 2 / ratio
        chosen = np.maximum(old_ms, doubled) > before
        z_if_doubled = max(z_if_doubled, paired_z(old_ms, doubled, block, chosen, allowed))
    if min(1 / (1 + min_effect), max(1 - min_effect, 0.5)) <= ratio <= 1 + min_effect:
        outcome = Outcome.SAME
    elif z < min_z or min(base.count, candidate.count) < FEWEST[percentile]:
        outcome = Outcome.UNPROVEN
    else:
        outcome = Outcome.WORSE if ratio > 1 else Outcome.BETTER
    below, above = _interval(base, candidate, percentile)
    ms = base.percentiles_ms[percentile], candidate.percentiles_ms[percentile]
    least = ratio * math.exp(-below) - 1 if math.isfinite(below) else None
    most = ratio * math.exp(above) - 1 if math.isfinite(above) else None
    figure = Percentile(metric, percentile, *ms, ratio - 1, least, most, outcome, None)
    return PercentileTest(figure, z, z_if_doubled)


def speed_drift(min_effect: float) -> float:
    return min(min_effect / 2, DRIFT)


def latency_drift(min_effect: float) -> float:
    """Twice that of the speed, since slower steps also make larger batches."""
    return min(min_effect / 2, 2 * DRIFT)


def _around(values: Floats, percentile: int) -> Mask:
    """Twice as many as lie above the percentile, so that they lie on both sides of it."""
    return values >= (np.percentile(known(values), 2 * percentile - 100) if len(known(values)) else np.inf)


def _z_scores(base: Latencies, candidate: Latencies, low: int, high: int, drift: int) -> tuple[float, float]:
    """The slower side is first made `drift` steps quicker: runs differ so much by chance."""
    quick, slow = (base, candidate) if high >= low else (candidate, base)
    z = _max_z(quick, slow, min(low, high), max(low, high) - drift, -drift)
    doubled = low + round(np.log(2) / _STEP) - drift
    return z, _max_z(base, candidate, low, doubled, doubled - high)


def _steps(ms: Floats) -> Ints:
    return np.floor(np.log(np.maximum(ms, LEAST_MS)) / _STEP).astype(np.int64)


def _max_z(quick: Latencies, slow: Latencies, low: int, high: int, shift: int = 0) -> float:
    between = np.arange(min(low + 1, high), high + 1)
    return max(float(z_score(quick.above(between), slow.above(between - shift)).max()), 0.0)


def _interval(base: Latencies, candidate: Latencies, percentile: int) -> tuple[float, float]:
    """How far the ratio's logarithm may lie below and above. The sides' errors add in squares."""
    (old_below, old_above), (new_below, new_above) = (
        _woodruff_interval(side, percentile) for side in (base, candidate)
    )
    return float(np.hypot(new_below, old_above)), float(np.hypot(new_above, old_below))


def _woodruff_interval(side: Latencies, percentile: int) -> tuple[float, float]:
    """Woodruff's interval: Wilson's for the clustered share beyond the percentile, read as latencies."""
    slower, tail = side.slower, 1 - percentile / 100
    at = int(_steps(np.array([side.percentiles_ms[percentile]]))[0]) - side.first
    # The few requests beyond a high percentile hide how they cluster, so look a little below it too.
    near = (slower.share >= tail / 2) & (slower.share <= min(2 * tail, 0.6))
    clustered = (slower.variance[near] / (slower.share * (1 - slower.share))[near]).max(initial=0)
    z2_over_n = Z_95**2 * max(clustered, 1 / slower.independent)
    spread = np.sqrt(z2_over_n * tail * (1 - tail) + z2_over_n**2 / 4)
    most, least = ((tail + z2_over_n / 2 + each) / (1 + z2_over_n) for each in (spread, -spread))
    lowest, highest = int((slower.share >= most).sum()) - 1, int((slower.share > least).sum())
    # With too few clusters beyond it, the true percentile may lie above all that was seen.
    return (
        max(at - lowest, 1) * _STEP if (1 - most) * side.count >= 0.5 else np.inf,
        max(highest - at, 1) * _STEP if tail * Z_95**2 / z2_over_n >= MIN_REPEATS else np.inf,
    )
