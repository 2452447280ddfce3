"""A row for each replica against its peers, and replicas by time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Incident
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.findings import tails
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.episodes import is_hiccup
from taillens_diagnosis.findings.impact import MIN_EFFECT, Group
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.findings.tails import Tail
from taillens_diagnosis.fit.speed import SLOWER, Speed
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.groups import figures_of
from taillens_diagnosis.table.ledger import Ledger

_METRICS = Metric.TTFT, Metric.TPOT, Metric.E2E
_CELL_QUANTILE = 0.95  # a cell of the heat map has too few requests for a P99


def fleet(
    ledger: Ledger, run_tails: Sequence[Tail], incidents: Sequence[Incident], slo: Slo | None
) -> Fleet | None:
    """Replicas that share a pool have no row."""
    traffic, shards = ledger.selection.traffic, run_tails[0].shards
    by_name = groupby(shards, lambda shard: shard.model.replica)
    own = {name: list(each) for name, each in by_name if name in traffic.rows_by_replica}
    if len(own) < 2:
        return None
    figures = figures_of(traffic, {name: traffic.rows_by_replica[name] for name in own}, slo)
    faults, sizes, rows = _faults(run_tails), Counter(ledger.peer_groups.values()), []
    for group in sizes:
        peers = {name: each for name, each in own.items() if ledger.peer_groups[name] == group}
        slower = _slower(peers)
        rows += [
            FleetRow(
                name,
                group,
                sizes[group] - 1,
                figures[name].requests,
                ttft_p99_ms=figures[name].p99_ms(Metric.TTFT),
                tpot_p99_ms=figures[name].p99_ms(Metric.TPOT),
                e2e_p99_ms=figures[name].p99_ms(Metric.E2E),
                attainment=figures[name].attainment,
                slower=slower.get(name),
                fault=faults.get(name),
                fault_share=Group.total(shard.total for shard in own[name]).share(*FAULTS),
            )
            for name in peers
        ]
    table, buckets = fleet_table(rows, incidents), Buckets.of(ledger.selection.period)
    return Fleet(table, buckets and _heat_map(ledger, buckets, [own[row.replica] for row in table]))


def fleet_table(rows: Sequence[FleetRow], incidents: Sequence[Incident]) -> tuple[FleetRow, ...]:
    """Worst first, for any evidence. Each row gets its share of the load, and a fault from its incidents."""
    struck = {name: each.cause for each in reversed(incidents) for name in each.replicas}
    counted, totals = all(row.requests is not None for row in rows), Counter[str]()
    for row in rows:
        totals[row.peer_group] += row.requests or 0
    rows = [
        replace(
            row,
            load_share=(row.requests or 0) / total if counted and (total := totals[row.peer_group]) else None,
            fault=row.fault or struck.get(row.replica),
        )
        for row in rows
    ]
    return tuple(sorted(rows, key=_worst_first))


def _worst_first(row: FleetRow) -> tuple[bool, float, float, str]:
    return row.fault is None, -row.fault_share if row.fault else 0, -(row.e2e_p99_ms or 0), row.replica


def _heat_map(ledger: Ledger, buckets: Buckets, lines: Sequence[Sequence[ShardResult]]) -> FleetHeatMap:
    column = f"least((arrival_ns - {buckets.start_ns}) // {buckets.width_ns}, {buckets.columns - 1})"
    percentiles = (
        f"round(quantile_cont({each}_ms::FLOAT, {_CELL_QUANTILE})::DOUBLE, 3)" for each in _METRICS
    )
    places = [{"fit": shard.key, "line": line} for line, shards in enumerate(lines) for shard in shards]
    found = ledger.sql(
        f"""SELECT line, {column}, count(*),
                round(sum({ledger.sum_of(Metric.E2E, FAULTS)}) / nullif(sum(e2e_ms), 0), 4),
                {", ".join(percentiles)}
            FROM requests JOIN places USING (fit) WHERE arrival_ns IS NOT NULL GROUP BY ALL""",
        places=pa.Table.from_pylist(places),
    )
    cells, empty = {(line, place): figures for line, place, *figures in found}, [0, None, None, None, None]
    grids = (
        tuple(
            tuple(cells.get((line, at), empty)[kind] for at in range(buckets.columns))
            for line in range(len(lines))
        )
        for kind in range(len(empty))
    )
    return FleetHeatMap(buckets.start_ns, buckets.width_ns, *grids)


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


def _faults(run_tails: Sequence[Tail]) -> dict[str | None, Cause]:
    """For each replica, the one that raised its own tail most."""
    own = [each for run in run_tails for each in tails.of_replicas(run) if names_a_fault(each)]
    raised = sorted((each for each in own if each.by_faults >= MIN_EFFECT), key=lambda each: each.by_faults)
    return {each.replica: each.fault for each in raised}
