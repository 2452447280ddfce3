"""A row for each replica against its peers, and replicas by time."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Incident
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings import tails
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.impact import MIN_EFFECT, Group
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.fit.speed import SLOWER, Speed
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.metrics import meets
from taillens_diagnosis.measure.peer_groups import PeerGroup
from taillens_diagnosis.measure.selection import Selection

_CELL_QUANTILE = 0.95


def fleet(
    selection: Selection,
    options: AnalysisOptions,
    groups: Sequence[PeerGroup],
    shards: Sequence[ShardResult],
    incidents: Sequence[Incident],
) -> Fleet | None:
    """The shards are in the replicas' order."""
    own = {name: list(each) for name, each in groupby(shards, lambda shard: shard.model.replica)}
    if sum(name in own for group in groups for name in group.rows) < 2:  # a pool of replicas has no row
        return None
    traffic = selection.everything
    rows = {
        name: each[selection.chosen[each]]
        for group in groups
        for name, each in group.rows.items()
        if name in own
    }
    buckets, p99s, cells = Buckets.of(selection.period), {}, {}
    columns = {name: buckets.holding(traffic, each) for name, each in rows.items()} if buckets else {}
    for metric in Metric:
        values = traffic.metric_ms(metric)
        for name, each in rows.items():
            p99s[name, metric] = float(np.percentile(mine, 99)) if len(mine := known(values[each])) else None
            if buckets:
                cells[name, metric] = _cell_percentiles(values[each], columns[name], buckets.columns)
    met, judged = meets(traffic, options.slo) if options.slo else np.zeros((2, len(traffic)), dtype=np.bool_)

    table = []
    for group in groups:
        names = [name for name in group.rows if name in own]
        slower = _slower({name: own[name] for name in names})
        for name in names:
            requests, judgeable = rows[name], int(judged[rows[name]].sum())
            table.append(
                FleetRow(
                    name,
                    group.name,
                    len(group.rows) - 1,
                    len(requests),
                    len(requests) / sum(len(rows[each]) for each in names),
                    p99s[name, Metric.TTFT],
                    p99s[name, Metric.TPOT],
                    p99s[name, Metric.E2E],
                    attainment=int(met[requests].sum()) / judgeable if judgeable else None,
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
        tuple(tuple(buckets.sums(columns[name]).astype(int).tolist()) for name in names),
        tuple(_fault_shares(own[name]) for name in names),
        *(tuple(cells[name, metric] for name in names) for metric in (Metric.TTFT, Metric.TPOT, Metric.E2E)),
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
    worst = max((tail for tail in own if tail.names_a_fault), key=lambda tail: tail.by_faults, default=None)
    if worst and worst.by_faults >= MIN_EFFECT:
        return worst.fault
    return next((each.cause for each in incidents if shards[0].model.replica in each.replicas), None)


def _cell_percentiles(values: Floats, column: Ints, count: int) -> tuple[float | None, ...]:
    """One sort serves all the cells: each value is lifted above those of the cells before it."""
    usable = ~np.isnan(values) & (column >= 0)
    if not usable.any():
        return (None,) * count
    lift, sizes = values[usable].max() + 1, np.bincount(column[usable], minlength=count)
    lifted = np.sort(values[usable] + lift * column[usable])
    ranks = np.cumsum(sizes) - sizes + _CELL_QUANTILE * (sizes - 1)
    found = np.interp(ranks, np.arange(len(lifted)), lifted) - lift * np.arange(count)
    return tuple(round(ms, 3) if size else None for ms, size in zip(found.tolist(), sizes, strict=True))


def _fault_shares(shards: Sequence[ShardResult]) -> tuple[float | None, ...]:
    lost, whole = np.sum([shard.by_bucket_ms for shard in shards], axis=0).tolist()
    return tuple(round(part / ms, 4) if ms else None for part, ms in zip(lost, whole, strict=True))
