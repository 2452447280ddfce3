"""A fault that only one side shows is evidence, even if it struck once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import pdtrc

from taillens_diagnosis.compare.outcomes import MAX_P_VALUE
from taillens_diagnosis.compare.percentiles import FEWEST
from taillens_diagnosis.compare.replays import Replays
from taillens_diagnosis.compare.results import Outcome, Percentile
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.verdict import Change
from taillens_diagnosis.core.arrays import known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import FEW
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.findings.outside import time_outside
from taillens_diagnosis.ledger.causes import FAULTS

FAULT_FRACTION = 0.25  # of a tail's time, or of a change in it, from which a fault leads
_TIMES_AS_HELD = 2  # as on the other side, for time outside the server to be new


def usual_faults(base: Side, candidate: Side, replays: Replays | None) -> frozenset[Cause]:
    """Where both sides have bursts, the larger one tipping into overload or a limit is nothing new."""
    if not (_has_bursts(base) and _has_bursts(candidate)):
        return frozenset()
    limits = (Cause.SLOT_LIMIT, Cause.KV_PRESSURE) if replays and replays.same_limits else ()
    return frozenset({Cause.OVERLOAD, *limits})


def with_fault(
    result: Percentile, base: Analysis, candidate: Analysis, usual: frozenset[Cause]
) -> Percentile:
    if result.outcome is not Outcome.UNPROVEN or result.percentile != 99:
        return result
    worse = result.change > 0
    quick, slow = (base, candidate) if worse else (candidate, base)
    # A fault's absence means little in a short run, and a cure needs a run of about the same length.
    if len(quick.selection.traffic) < max(FEWEST[99], 0 if worse else len(slow.selection.traffic) / 4):
        return result
    fault = _new_fault(quick, slow, result.metric, usual)
    return (
        replace(result, outcome=Outcome.WORSE if worse else Outcome.BETTER, fault=fault) if fault else result
    )


def outside_the_server(base: Side, candidate: Side) -> Iterator[Change]:
    """Requests or chunks that are held on one side, where the other side could have shown that too."""
    for own, other, outcome in ((candidate, base, Outcome.WORSE), (base, candidate, Outcome.BETTER)):
        if not (own.analysis and other.analysis):
            return
        found, usual = own.analysis.diagnosis, other.analysis.diagnosis
        if found.outside:
            waited = [usual.gateway and usual.gateway.held_ms, usual.client and usual.client.unseen_e2e_ms]
            new = any(each and _TIMES_AS_HELD * each.p99 < found.outside.tail_held_ms for each in waited)
        else:
            new = not usual.bursts and (usual.client or usual).metrics.itl_ms is not None
        if new and (said := time_outside(found)):
            who = "candidate" if outcome is Outcome.WORSE else "base"
            text = f"only with the {who}, {said.text[0].lower()}{said.text[1:-1]}"
            overrules = found.outside is not None
            yield Change(Cause.FRONTEND, text, None, 0, outcome, remedy=said.remedy, overrules=overrules)


def new_fault_in_scrapes(quick: Side, slow: Side) -> Cause | None:
    """That only the slower side's scrapes show, where its requests got no causes of their own."""
    if not (quick.analysis and slow.analysis):
        return None
    found, usual = slow.analysis.diagnosis.finding, quick.analysis.diagnosis.finding
    seen = found.fault and found.evidence in (Evidence.SAMPLED, Evidence.METRICS)
    return found.cause if seen and found.cause is not usual.cause else None


def _new_fault(quick: Analysis, slow: Analysis, metric: Metric, usual: frozenset[Cause]) -> Cause | None:
    """One that `quick` never shows, and that makes up most of what `slow`'s tail takes longer."""
    before, after = quick.tail_causes(metric), slow.tail_causes(metric)
    if not before or not after or unmodelled(quick):
        return None
    # Sums, since a long run would hide a rare fault in its means. The front end costs every request a little.
    seen, shown = _summed(quick), _summed(slow)
    # A ledger always puts a little down to each cause.
    new = [
        cause
        for cause in FAULTS
        if cause not in usual
        and before[cause] < FEW * after[cause]
        and (cause is Cause.FRONTEND or seen[cause] < FEW * shown[cause])
    ]
    lost, whole = sum(after[cause] for cause in new), sum(after.values())
    if new and lost >= max(FAULT_FRACTION * whole, (whole - sum(before.values())) / 2):
        return max(new, key=lambda cause: after[cause])
    return None


def _summed(analysis: Analysis) -> dict[Cause, float]:
    return {cause: sum(shard.total.causes_ms[cause] for shard in analysis.shards) for cause in Cause}


def unmodelled(analysis: Analysis) -> bool:
    """A side without a model shows no fault, whatever happened in it."""
    without = sum(shard.total.count for shard in analysis.shards if shard.unmodelled)
    return without * 2 > len(analysis.selection.traffic)


def _has_bursts(side: Side) -> bool:
    """Some interval holds far more arrivals than Poisson traffic would put there."""
    arrival = known(side.traffic.arrival)
    if not len(arrival) or not (span := np.ptp(arrival)):
        return False
    place = (arrival - arrival.min()) / span
    for expected in (20, 60):
        cells = max(len(arrival) // expected, 1)
        counts = np.bincount(np.minimum((place * cells).astype(np.int64), cells - 1))
        usual = max(float(np.median(counts)), float(counts.mean()) / 2)
        if counts.max() > 1.5 * usual and pdtrc(counts.max() - 1, usual) * cells < MAX_P_VALUE:
            return True
    return False
