"""A row for each replica against its peers, and replicas by time."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Incident
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings import tails
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.episodes import is_hiccup
from taillens_diagnosis.findings.impact import MIN_EFFECT, Group
from taillens_diagnosis.findings.replica_figures import ReplicaFigures
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.findings.tails import Tail
from taillens_diagnosis.fit.speed import SLOWER, Speed
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.peer_groups import PeerGroup

_METRICS = Metric.TTFT, Metric.TPOT, Metric.E2E


def fleet(
    figures: Mapping[str, ReplicaFigures],
    buckets: Buckets | None,
    options: AnalysisOptions,
    groups: Sequence[PeerGroup],
    shards: Sequence[ShardResult],
    incidents: Sequence[Incident],
) -> Fleet | None:
    """The shards are in the replicas' order."""
    own = {name: list(each) for name, each in groupby(shards, lambda shard: shard.model.replica)}
    if sum(name in own for name in figures) < 2:
        return None
    table = []
    for group in groups:
        names = [name for name in group.rows if name in own and name in figures]
        slower = _slower({name: own[name] for name in names})
        requests = sum(figures[name].requests for name in names)
        for name in names:
            table.append(
                FleetRow(
                    name,
                    group.name,
                    len(group.rows) - 1,
                    figures[name].requests,
                    figures[name].requests / requests,
                    figures[name].p99_ms[Metric.TTFT],
                    figures[name].p99_ms[Metric.TPOT],
                    figures[name].p99_ms[Metric.E2E],
                    attainment=figures[name].attainment,
                    slower=slower.get(name),
                    fault=_fault(own[name], options, incidents),
                    fault_share=Group.total(shard.total for shard in own[name]).share(*FAULTS),
                )
            )
    table.sort(
        key=lambda row: (
            row.fault is None,
            -row.fault_share * bool(row.fault),
            -(row.e2e_p99_ms or 0),
            row.replica,
        )
    )
    if not buckets:
        return Fleet(tuple(table), None)
    names = [row.replica for row in table]
    heat_map = FleetHeatMap(
        buckets.start_ns,
        buckets.width_ns,
        tuple(figures[name].arrivals for name in names),
        tuple(_fault_shares(own[name]) for name in names),
        *(tuple(figures[name].cells_ms[metric] for name in names) for metric in _METRICS),
    )
    return Fleet(tuple(table), heat_map)


def unlike_peers(found: Fleet | None) -> str | None:
    """Says so if several peers share a lower speed, which is taken for another kind of GPU."""
    rows = [row for row in found.rows if row.slower and row.fault is not Cause.SLOW_STEPS] if found else []
    for group in dict.fromkeys(row.peer_group for row in rows):
        speeds = {row.replica: row.slower or 1 for row in rows if row.peer_group == group}
        quickest = min(speeds.values())
        if slow := [name for name, slower in speeds.items() if slower >= SLOWER * quickest]:
            slowest = max(slow, key=lambda name: speeds[name])
            return (
                f"{len(slow):,} of {len(speeds):,} replicas, such as {slowest}, take up to "
                f"{speeds[slowest] / quickest:.1f} times as long as the quickest for the same work, "
                "which is a fault unless their GPUs differ (the resource attribute gpu.name would tell)"
            )
    return None


def names_a_fault(tail: Tail) -> bool:
    """A hiccup can fill a short run's tail. It counts only against an SLO that it breaks."""
    hiccups = tail.fault is Cause.STALL and all(is_hiccup(shard.model.stalls) for shard in tail.shards)
    return tail.names_a_fault and not (hiccups and tail.percentile is not None)


def _slower(own: Mapping[str, Sequence[ShardResult]]) -> dict[str, float]:
    """Than the usual one of these peers."""
    speeds: dict[str, Speed] = {}
    for name, shards in own.items():
        for shard in sorted(shards, key=lambda shard: shard.total.count):
            speeds |= {name: shard.speed} if shard.speed else {}
    if len(speeds) < 2:
        return {}
    work = sorted(each.work for each in speeds.values())[(len(speeds) - 1) // 2]
    usual = sorted(speeds.values(), key=lambda each: each.mean_step_ms(work))[(len(speeds) - 1) // 2]
    found = {name: speed.slower_than(usual) for name, speed in speeds.items() if speed.comparable(usual)}
    return found | {
        name: slower for name in speeds for shard in own[name] if (slower := shard.model.slower_than_peers)
    }


def _fault(
    shards: Sequence[ShardResult], options: AnalysisOptions, incidents: Sequence[Incident]
) -> Cause | None:
    """The one that raised its own tail most, or else that of its worst incident."""
    own = [
        tail for metric in shards[0].tail if (tail := tails.of_replica(shards, metric, options.percentile))
    ]
    worst = max(filter(names_a_fault, own), key=lambda tail: tail.by_faults, default=None)
    if worst and worst.by_faults >= MIN_EFFECT:
        return worst.fault
    return next((each.cause for each in incidents if shards[0].model.replica in each.replicas), None)


def _fault_shares(shards: Sequence[ShardResult]) -> tuple[float | None, ...]:
    lost, whole = np.sum([shard.by_bucket_ms for shard in shards], axis=0).tolist()
    return tuple(round(part / ms, 4) if ms else None for part, ms in zip(lost, whole, strict=True))
