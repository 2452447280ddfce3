"""What is normal for a scope, and whether some slots are beyond it.

The evidence is how many separate slots are bad, never how bad one of them is: a slot weighs no more
for holding a burst, and its share of slow requests is capped. One burst then cannot pass for a regression.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.alerts.rules import Kind, Rule
from taillens_diagnosis.alerts.slots import BINS, SLOT_NS, STEP, Slots, between, ms_at, slots_in, stop_of
from taillens_diagnosis.compare.clusters import BURST_WEIGHT, long_run_sum
from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_FOR_P99, MIN_REPEATS

PERCENTILES = (50, 95, 99)
FIGURES = tuple((metric, percentile) for metric in Metric for percentile in PERCENTILES)
TAILS = np.array([1 - percentile / 100 for _, percentile in FIGURES])
LEARNS_IN_S = 300  # of traffic, to show how much it varies

_METRIC = np.repeat(np.arange(len(Metric)), len(PERCENTILES))
_CAP = 4  # a slot counts up to this many times the slow requests that its percentile allows


@dataclass(frozen=True)
class Level:
    """Several shares over some slots."""

    share: tuple[float, ...]
    variance: tuple[float, ...]
    weight: tuple[float, ...]


@dataclass(frozen=True)
class Reference:
    since_ns: int  # its latest five minutes or less, to compare an incident with
    until_ns: int
    crowd: float  # the most requests that a slot counts for
    usual_ms: tuple[float, ...]  # of each figure; 0 where the metric is not reported
    bins: tuple[int, ...]  # where each figure's slow requests begin
    level: Level


def outside(numbers: Ints, ranges_ns: Iterable[tuple[int, int]]) -> Mask:
    """Which of these slots touch none of the ranges."""
    calm = np.ones(len(numbers), dtype=np.bool_)
    for since_ns, until_ns in ranges_ns:
        calm &= (numbers < since_ns // SLOT_NS) | (numbers > until_ns // SLOT_NS)
    return calm


def learn(rule: Rule, calm: Slots) -> Reference | None:
    """For a regression rule, of the latencies; else of the time held by long requests."""
    if calm["requests"].sum() < MIN_FOR_P99:
        return None
    crowd, stop = max(BURST_WEIGHT * float(np.median(calm["requests"])), MIN_REPEATS), stop_of(calm)
    edges = int(between(calm, stop - slots_in(LEARNS_IN_S), stop)["number"][0]) * SLOT_NS, stop * SLOT_NS
    if rule.kind is not Kind.REGRESSION:
        return Reference(*edges, crowd, (), (), level_of(*held(calm, crowd)))
    places = percentile_places(calm, crowd)
    too_slow = np.nan_to_num(places, nan=BINS) + np.log1p(rule.above) / STEP
    bins = np.minimum(np.ceil(too_slow - 0.5), BINS - 1).astype(np.int64)
    capped, _, weights = slow(calm, crowd, bins)
    usual = tuple(0.0 if np.isnan(place) else ms_at(place) for place in places)
    return Reference(*edges, crowd, usual, tuple(bins.tolist()), level_of(capped, weights))


def percentile_places(slots: Slots, crowd: float) -> Floats:
    """Each figure, in bins, read off the histogram."""
    slower = np.einsum("s,smb->mb", np.minimum(crowd / slots["requests"], 1), slots["slower"])
    places = np.full(len(FIGURES), np.nan)
    for figure, (metric, tail) in enumerate(zip(_METRIC, TAILS, strict=True)):
        if (counts := np.r_[slower[metric], 0])[0]:
            at = int((counts >= tail * counts[0]).sum()) - 1
            places[figure] = at + (counts[at] - tail * counts[0]) / (counts[at] - counts[at + 1])
    return places


def slow(slots: Slots, crowd: float, bins: Ints) -> tuple[Floats, Floats, Floats]:
    """For each slot and figure: its slow requests capped, the same uncapped, and all its requests."""
    over, timed = (slots["slower"][:, _METRIC, at].astype(np.float64) for at in (bins, 0))
    scale = np.minimum(crowd / slots["requests"], 1)[:, None]
    capped = np.minimum(over, np.maximum(_CAP * TAILS * timed, MIN_REPEATS))
    return capped * scale, over * scale, timed * scale


def held(slots: Slots, crowd: float) -> tuple[Floats, Floats]:
    """For each slot: the held share of the short requests' time, times its weight; and that weight."""
    weight = np.where(slots["short_ms"] > 0, np.minimum(slots["requests"], crowd), 0)
    share = slots["held_ms"] / np.maximum(slots["short_ms"], 1e-9)
    return (share * weight)[:, None], weight[:, None]


def level_of(hits: Floats, weights: Floats) -> Level:
    weight = np.maximum(weights.sum(axis=0), 1e-9)
    share = hits.sum(axis=0) / weight
    variance = np.maximum(long_run_sum(hits - weights * share) / weight**2, share * (1 - share) / weight)
    return Level(*(tuple(each.tolist()) for each in (share, variance, weight)))


def excess(now: Level, usual: Level, throughout: float) -> Floats:
    """In standard errors, by the lower of two tests.

    One asks whether the baseline ever swings so far in so short a time. The other asks whether the
    window is bad throughout, and not for one or two events; its bar is `throughout` times the first's.
    """
    share, variance, weight = map(np.array, (now.share, now.variance, now.weight))
    usual_share, usual_variance, usual_weight = map(np.array, (usual.share, usual.variance, usual.weight))
    expected = np.maximum(usual_variance * usual_weight / weight, 1 / weight**2)
    error = np.maximum(np.sqrt(usual_variance + expected), throughout * np.sqrt(usual_variance + variance))
    return np.asarray((share - usual_share) / error)
