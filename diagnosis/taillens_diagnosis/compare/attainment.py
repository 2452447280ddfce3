"""Whether attainment of the SLO moved: by over a point, and by more than chance and the drift between runs.

Under a tight SLO a few percent of drift moves attainment by many points. So the side that misses more
is judged against bounds that are looser by that drift.
"""

from dataclasses import dataclass, replace

import numpy as np

from taillens_diagnosis.compare import histograms
from taillens_diagnosis.compare.clusters import Shares, z_score
from taillens_diagnosis.compare.outcomes import UNKNOWN, proportion
from taillens_diagnosis.compare.pairs import Pairs, paired_z
from taillens_diagnosis.compare.percentiles import BEYOND_CHANCE, Z_95, latency_drift, speed_drift
from taillens_diagnosis.compare.results import Outcome, Proportion, SloAttainment
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.measure.metrics import limits_ms, meets
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.selection import Scrapes

_POINT = 0.01  # of attainment: the least change that counts
_LEAST_JUDGED = 0.5  # of a side's requests must record the latencies that the SLO bounds


@dataclass(frozen=True)
class Attainment:
    slo: Slo
    base: Bounds | None  # equal bounds, unless they come from a histogram; None if unknown
    candidate: Bounds | None
    proportion: Proportion = UNKNOWN
    direction: Outcome | None = None  # of a change of over a point that drift does not explain
    z: float = 0.0  # that change, in standard errors
    may_be_drift: bool = False  # the change lies within one bucket of a histogram

    @property
    def moved(self) -> Outcome | None:
        return self.direction if self.z >= BEYOND_CHANCE and not self.may_be_drift else None

    @property
    def likely(self) -> Outcome | None:
        """A change that may be chance, but matters: across the target, or a probable fall below it."""
        base, candidate = self.is_met(self.base), self.is_met(self.candidate)
        probable = self.z >= Z_95 and not self.may_be_drift
        fell_below = probable and self.direction is Outcome.WORSE and not candidate
        return self.direction if fell_below or {base, candidate} == {True, False} else None

    @property
    def figures(self) -> SloAttainment:
        return SloAttainment(str(self.slo), self.slo.target, self.base, self.candidate)

    def is_met(self, side: Bounds | None) -> bool | None:
        if side is None or side.low < self.slo.target <= (side.high or 0):
            return None
        return side.low >= self.slo.target


def of_requests(base: Side, candidate: Side, slo: Slo, pairs: Pairs | None, min_effect: float) -> Attainment:
    sides, drift = (base, candidate), latency_drift(min_effect)
    over = [_over_bound(side, slo) for side in sides]

    def met(number: int, allowed: float = 0) -> Shares:
        judged = ~np.isnan(over[number])
        return Shares.of_flags(over[number][judged] <= 1 + allowed, sides[number].block[judged])

    before, after = (met(k) if np.mean(~np.isnan(over[k])) >= _LEAST_JUDGED else None for k in (0, 1))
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
    old, new, drift = (
        figures.attainment(base, slo),
        figures.attainment(candidate, slo),
        latency_drift(min_effect),
    )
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
    found = against(slo)
    if not any(was and now and now > (1 + drift) * was for was, now in means):
        looser = {metric: ms * (1 + drift) for metric, ms in slo.limits_ms.items()}
        allowed = against(replace(slo, limits_ms=looser))
        found = replace(found, may_be_drift=True) if found.moved and not allowed.moved else allowed
    return _with_outcome(found)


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
