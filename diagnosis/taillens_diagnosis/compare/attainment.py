"""Whether attainment of the SLO moved: by over a point, and by more than chance and the drift between runs.

Under a tight SLO a few percent of drift moves attainment by many points. So the side that misses more
is judged against bounds that are looser by that drift.
"""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.compare import histograms
from taillens_diagnosis.compare.clusters import Shares, z_score
from taillens_diagnosis.compare.outcomes import proportion
from taillens_diagnosis.compare.pairs import Pairs, paired_z
from taillens_diagnosis.compare.percentiles import BEYOND_CHANCE, latency_drift, speed_drift
from taillens_diagnosis.compare.results import UNKNOWN, Outcome
from taillens_diagnosis.compare.side import AnySide, Side
from taillens_diagnosis.compare.verdict import Attainment
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.thresholds import MAJORITY, MIN_FOR_P99
from taillens_diagnosis.measure.metrics import goodput, limits_ms, meets
from taillens_diagnosis.measure.stated import stated_attainment
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.selection import Scrapes

_POINT = 0.01  # of attainment: the least change that counts
_UNTESTED_POINTS = 0.04  # the least in a summary: that between its P95 and its P99


def of_requests(base: Side, candidate: Side, slo: Slo, pairs: Pairs | None, min_effect: float) -> Attainment:
    sides, drift = (base, candidate), latency_drift(min_effect)
    over = [_over_bound(side, slo) for side in sides]

    def met(number: int, allowed: float = 0) -> Shares:
        judged = ~np.isnan(over[number])
        return Shares.of_flags(over[number][judged] <= 1 + allowed, sides[number].block[judged])

    before, after = (met(k) if np.mean(~np.isnan(over[k])) >= MAJORITY else None for k in (0, 1))
    shares = proportion(before, after)
    old, new = (None if each is None else Bounds(each, each) for each in (shares.base, shares.candidate))
    if old is None or new is None:
        return Attainment(slo, old, new, shares)
    quick, slow = (0, 1) if new.low < old.low else (1, 0)
    z = float(z_score(met(slow, speed_drift(min_effect)), met(quick))[0])
    if pairs:
        fewer, more = over[quick][pairs[quick]], over[slow][pairs[slow]]
        z = max(z, paired_z(fewer, more, base.block[pairs.base], np.maximum(fewer, more) > 1, drift))
    apart = met(quick).share[0] - met(slow, drift).share[0] > _POINT
    direction = Outcome.WORSE if slow else Outcome.BETTER
    return _with_outcome(Attainment(slo, old, new, shares, direction if apart else None, z))


def of_scrapes(base: Scrapes, candidate: Scrapes, slo: Slo, min_effect: float) -> Attainment:
    """The least that one side can have met, against the most that the other can have."""
    old, new = (figures.attainment(side, slo) for side in (base, candidate))
    if old is None or new is None:
        return Attainment(slo, old, new)
    quick, slow = (base, candidate) if new.low < old.low else (candidate, base)
    least, _ = histograms.attainment_shares(quick, slo)

    def against(bounds: Slo) -> Attainment:
        _, most = histograms.attainment_shares(slow, bounds)
        direction = Outcome.WORSE if slow is candidate else Outcome.BETTER
        apart = least.share[0] - most.share[0] > _POINT
        return Attainment(
            slo, old, new, UNKNOWN, direction if apart else None, float(z_score(most, least)[0])
        )

    # A looser bound lets a whole bucket more pass, so it is used only where no mean rules drift out.
    means = [[figures.mean_ms(side, metric) for side in (quick, slow)] for metric in slo.limits_ms]
    found, drift = against(slo), latency_drift(min_effect)
    if not any(was and now and now > (1 + drift) * was for was, now in means):
        allowed = against(_looser(slo, drift))
        found = replace(found, may_be_drift=True) if found.moved and not allowed.moved else allowed
    return _with_outcome(found)


def of_summaries(base: AnySide, candidate: AnySide, slo: Slo, min_effect: float) -> Attainment:
    """The share that met a bound lies between the stated percentiles on either side of it."""

    def met(side: AnySide, bounds: Slo) -> Bounds:
        if isinstance(side, Side) and (exact := goodput(side.traffic, bounds, None)):
            return Bounds(exact.attainment, exact.attainment)
        return stated_attainment(side.summary, bounds)[0]

    old, new = met(base, slo), met(candidate, slo)
    quick, slow = (old, candidate) if new.low < old.low else (new, base)
    most = met(slow, _looser(slo, latency_drift(min_effect))).high or 0
    enough = min(side.summary.completed or 0 for side in (base, candidate)) >= MIN_FOR_P99
    if not enough or quick.low - most < _UNTESTED_POINTS:
        return Attainment(slo, old, new)
    direction = Outcome.WORSE if slow is candidate else Outcome.BETTER
    return _with_outcome(Attainment(slo, old, new, UNKNOWN, direction, BEYOND_CHANCE))


def _looser(slo: Slo, drift: float) -> Slo:
    return replace(slo, limits_ms={metric: ms * (1 + drift) for metric, ms in slo.limits_ms.items()})


def most_missed(quick: Side, slow: Side, slo: Slo) -> Metric:
    """The latency whose bound is missed most often on the slower side, beyond the other side's misses."""

    def missed(side: Side, metric: Metric) -> float:
        return float(np.mean(side.traffic.metric_ms(metric) > limits_ms(side.traffic, slo, metric)))

    return max(Metric, key=lambda metric: missed(slow, metric) - missed(quick, metric))


def _with_outcome(found: Attainment) -> Attainment:
    outcome = found.moved or (Outcome.UNPROVEN if found.direction else Outcome.SAME)
    return replace(found, proportion=replace(found.proportion, outcome=outcome))


def _over_bound(side: Side, slo: Slo) -> Floats:
    """Each request's highest latency, in times its bound. Infinite if it failed, and NaN if it is unknown."""
    traffic = side.traffic
    times = np.fmax.reduce([traffic.metric_ms(metric) / limits_ms(traffic, slo, metric) for metric in Metric])
    _, judged = meets(traffic, slo)
    return np.where(judged, np.where(traffic.completed, np.nan_to_num(times), np.inf), np.nan)
