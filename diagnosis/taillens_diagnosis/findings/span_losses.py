"""The losses that the ledger of single requests gives."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from taillens_data.tables import Outcome
from taillens_diagnosis.core.arrays import MS, SECOND, Floats, Mask, floats, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import CulpritGroup, Day, FleetRow, Incident, ReplicaModel
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import FEW, MIN_EFFECT, MIN_FOR_P99
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.culprits import culprit_groups
from taillens_diagnosis.findings.impact import FAULT_SHARE, Group
from taillens_diagnosis.findings.incidents import Loss
from taillens_diagnosis.findings.losses import Cells, Columns, Losses, Misses
from taillens_diagnosis.findings.misses import misses
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.findings.span_leads import leads, without_a_fault
from taillens_diagnosis.findings.tails import Spans, noticed, of_replicas
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.groups import figures_of
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.table.ledger import among

# Ordinary traffic always loses a little to the other causes. These are found only where they were seen.
_NEVER_ORDINARY = (Cause.STALL, Cause.SLOW_STEPS)
_ORDINARY_PERCENTILE = 99  # the tail that a replica has without any fault
_INTERVAL_S = 10  # of arrivals
_INTERVAL_LATENCIES = 4  # an interval is also at least this many times a usual request's latency
_CELL_QUANTILE = 0.95  # a cell of the heat map has too few requests for a P99


class _Latency(NamedTuple):
    """One metric of a fit's selected requests. It is NaN where a request lacks it."""

    values: Floats
    without_faults: Floats
    noise_ms: float
    ordinary_ms: float  # the tail that it has anyway

    def take(self, rows: Mask) -> "_Latency":
        return self._replace(values=self.values[rows], without_faults=self.without_faults[rows])


def span_losses(spans: Spans) -> Losses:
    rows, goodput = list(_rows(spans)) if spans.replicas > 1 else [], spans.summary.goodput
    return Losses(
        by_interval=list(_by_interval(spans)),
        leads=list(leads(spans)),
        otherwise=partial(without_a_fault, spans),
        doubt=_unlike_peers(rows),
        requests=spans.summary.requests,
        attainment=Bounds(goodput.attainment, goodput.attainment) if goodput else None,
        replicas=spans.replicas,
        rows=rows,
        cells=partial(_cells, spans),
        days=partial(_days, spans),
        misses=partial(_misses, spans),
        culprits=partial(_culprits, spans),
    )


def _by_interval(spans: Spans) -> Iterator[Loss]:
    ledger, struck = spans.ledger, {shard.key: shard for shard in spans.shards if noticed(shard)}
    causes = sorted({cause for shard in struck.values() for cause in noticed(shard)})
    models = {fit.key: fit.model for fit in (*ledger.fits, *spans.shards)}
    columns = [
        *(f"{metric}_ms, {ledger.sum_of(metric, FAULTS)} AS {metric}_faults" for metric in Metric),
        *(f"{metric}_{cause}" for cause in causes for metric in Metric),
    ]
    query = f"""
        SELECT fit, prefill_fit, arrival_ns, e2e_ns, {", ".join(columns)} FROM requests
        WHERE $fits AND e2e_ms IS NOT NULL AND arrival_ns IS NOT NULL"""
    for key, table in ledger.by_fit(query, struck):
        shard, table = struck[key], table.sort_by("arrival_ns")
        latencies = {
            metric: _latency(table, metric, each.noise_ms)
            for metric, each in shard.impacts.items()
            if table[f"{metric}_ms"].null_count < len(table)
        }
        for cause in noticed(shard):
            holder = table["prefill_fit" if cause in shard.upstream else "fit"].fill_null(key).to_numpy()
            for each in np.unique(holder):
                own = {metric: whole.take(holder == each) for metric, whole in latencies.items()}
                yield _loss(models[each], Traffic.of(table).take(holder == each), own, cause)


def _latency(table: pa.Table, metric: Metric, noise_ms: float) -> _Latency:
    values = floats(table[f"{metric}_ms"])
    without = values - floats(table[f"{metric}_faults"])
    # A fault leaves larger batches too, so the ordinary tail is also taken without its victims.
    unaffected = values - without <= np.maximum((MIN_EFFECT - 1) * without, noise_ms)
    sides = [known(without), without[unaffected]] if unaffected.sum() >= MIN_FOR_P99 else [known(without)]
    ordinary_ms = min(Ranked(each).percentile(_ORDINARY_PERCENTILE) for each in sides)
    return _Latency(values, without, noise_ms, ordinary_ms)


def _loss(model: ReplicaModel, traffic: Traffic, latencies: Mapping[Metric, _Latency], cause: Cause) -> Loss:
    """The traffic is in order of arrival."""
    (delayed, hurt), lost_ms = np.zeros((2, len(traffic)), dtype=np.bool_), np.zeros(len(traffic))
    for metric, each in latencies.items():
        ms = floats(traffic.table[f"{metric}_{cause}"])
        felt = ms > np.maximum(FAULT_SHARE * each.values, each.noise_ms)
        beyond = each.values > max(MIN_EFFECT * each.ordinary_ms, each.ordinary_ms + each.noise_ms)
        delayed |= felt
        hurt |= felt & (beyond | (cause in _NEVER_ORDINARY))
        lost_ms = lost_ms if metric is Metric.TPOT else np.maximum(lost_ms, ms)
    # The requests that are counted are those whose loss is summed, so that the two give a true mean.
    delayed |= lost_ms > latencies[Metric.E2E].noise_ms
    usual_ms, arrival = Ranked(latencies[Metric.E2E].without_faults).percentile(50), traffic.arrival
    width = max(_INTERVAL_S * SECOND, _INTERVAL_LATENCIES * usual_ms * MS)
    first = np.flatnonzero(np.diff(np.floor(arrival / width), prepend=-np.inf))
    arrivals, victims, *sums = (
        np.add.reduceat(each, first, dtype=np.float64)
        for each in (np.ones(len(arrival)), hurt, lost_ms * delayed, delayed)
    )
    # Each victim lost its time between its arrival and its end, which bounds the cause from both sides.
    delay = np.where(hurt, lost_ms * MS, np.nan)
    end = np.fmax.reduceat(arrival + delay, first)
    start = np.fmin.reduceat(arrival + traffic.e2e - delay, first)
    start = np.minimum(start, end - np.fmax.reduceat(delay, first))
    start_ns, end_ns = (
        traffic.origin_ns + np.where(victims > 0, each, arrival[first]).round().astype(np.int64)
        for each in (start, end)
    )
    struck = victims >= FEW * arrivals
    pauses = {Cause.STALL: model.stalls, Cause.FRONTEND: model.frontend_pauses}.get(cause)
    return Loss(model.replica, cause, start_ns, end_ns, struck, sums[0], sums[1], victims, usual_ms, pauses)


def _culprits(spans: Spans, incident: Incident) -> Sequence[CulpritGroup]:
    """Of the requests that were in flight during it."""
    if incident.cause is not Cause.MIXED_BATCH or not (e2e := spans.summary.metrics.e2e_ms):
        return ()
    fits = among([shard.key for shard in spans.shards if shard.model.replica in incident.replicas])
    # The lower bound lets DuckDB skip the earlier partitions.
    arrived = f"arrival_ns BETWEEN {incident.start_ns - round(e2e.max * MS)} AND {incident.end_ns}"
    return culprit_groups(
        spans.ledger, f"{fits} AND {arrived} AND arrival_ns + e2e_ns >= {incident.start_ns}"
    )


def _rows(spans: Spans) -> Iterator[FleetRow]:
    """Replicas that share a pool have none."""
    groups, requests = spans.ledger.peer_groups, spans.ledger.selection.traffic.tally("replica")
    for shard in (each for each in spans.shards if each.pool == "prefill"):
        requests[shard.model.replica] = requests.get(shard.model.replica, 0) + shard.model.requests
    by_name = groupby(spans.shards, lambda shard: shard.model.replica)
    own = {name: list(each) for name, each in by_name if name in requests}
    # A replica's fault is the one that raised its own tail most.
    tails = [each for run in spans.run_tails for each in of_replicas(run) if each.names_a_fault]
    raised = sorted((each for each in tails if each.by_faults >= MIN_EFFECT), key=lambda each: each.by_faults)
    faults = {each.holder.model.replica: each.fault for each in raised}
    for group, size in Counter(groups.values()).items():
        peers = {name: each for name, each in own.items() if groups[name] == group}
        slower = _slower(peers)
        for name, shards in peers.items():
            yield FleetRow(
                name,
                group,
                size - 1,
                requests[name],
                slower=slower.get(name),
                fault=faults.get(name),
                fault_share=_fault_share(spans, shards),
                pool=shards[0].pool,
            )


def _fault_share(spans: Spans, shards: Sequence[ShardResult]) -> float:
    """Of its requests' time. What they lost in prefill counts on the prefill replica."""
    upstream = sorted({cause for shard in spans.shards for cause in shard.upstream})
    if shards[0].pool != "prefill":
        own = [cause for cause in FAULTS if cause not in upstream or not shards[0].pool]
        return Group.total(shard.total for shard in shards).share(*own)
    lost, keys = spans.ledger.sum_of(Metric.E2E, upstream), [shard.key for shard in shards]
    query = f"SELECT coalesce(sum({lost}) / sum(e2e_ms), 0) FROM requests WHERE prefill_fit IN {keys}"
    return float(spans.ledger.sql(query)[0][0])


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


def _unlike_peers(rows: Iterable[FleetRow]) -> str | None:
    """Says so if several peers share a lower speed, which is taken for another kind of GPU."""
    rows = [row for row in rows if row.slower and row.fault is not Cause.SLOW_STEPS]
    for group in dict.fromkeys(row.peer_group for row in rows):
        speeds = {row.replica: row.slower or 1 for row in rows if row.peer_group == group}
        quickest = min(speeds.values())
        if slow := [name for name, slower in speeds.items() if slower >= MIN_EFFECT * quickest]:
            slowest = max(slow, key=lambda name: speeds[name])
            return (
                f"{len(slow):,} of {len(speeds):,} replicas, such as {slowest}, take up to "
                f"{speeds[slowest] / quickest:.1f} times as long as the quickest for the same work, "
                "which is a fault unless their GPUs differ (the resource attribute gpu.name would tell)."
            )
    return None


def _misses(spans: Spans) -> Misses:
    ledger, goodput = spans.ledger, spans.summary.goodput
    judged, met = (goodput.judged, goodput.met) if goodput else (0, 0)
    found = Counter(dict(ledger.sql(f"SELECT cause, count(*) FROM {misses(ledger)} GROUP BY 1 ORDER BY 1")))
    found[Outcome.FAILED] = judged - met - found.total()
    return Misses(judged, found)


def _days(spans: Spans, columns: Columns) -> Iterator[Day]:
    traffic, tokens = spans.ledger.selection.traffic, ("prompt_tokens", "cached_tokens", "output_tokens")
    day_of = (traffic.arrival + (traffic.origin_ns - columns.start_ns)) // columns.width_ns
    found = spans.ledger.sql(f"""
        SELECT day, sum(seconds), {", ".join(f"weighted_avg({each}, n)" for each in tokens)} FROM (
            SELECT (arrival_ns - {columns.start_ns}) // {columns.width_ns} AS day, count(*) AS n,
                (max(arrival_ns) - min(arrival_ns)) / 1e9 AS seconds,
                {", ".join(f"avg({each}) AS {each}" for each in tokens)}
            FROM requests WHERE arrival_ns IS NOT NULL GROUP BY day, replica)
        GROUP BY day ORDER BY day""")
    figures = figures_of(traffic, {at: np.flatnonzero(day_of == at) for at, *_ in found}, spans.options.slo)
    for at, seconds, *lengths in found:
        own, fields = figures[at], dict[str, Any](zip(tokens, lengths, strict=True))
        for metric, each in own.latencies.items():
            fields |= {f"{metric}_p99_ms": each.p99, f"{metric}_mean_ms": each.mean} if each else {}
        yield Day(columns.start_ns + at * columns.width_ns, own.requests, seconds, own.attainment, **fields)


def _cells(spans: Spans, columns: Columns) -> Cells:
    column = f"least((arrival_ns - {columns.start_ns}) // {columns.width_ns}, {columns.number - 1})"
    percentiles = (
        f"round(quantile_cont({each}_ms::FLOAT, {_CELL_QUANTILE})::DOUBLE, 3)"
        for each in (Metric.TTFT, Metric.TPOT, Metric.E2E)
    )
    names = list(dict.fromkeys(shard.model.replica for shard in spans.shards))
    line_of = {name: line for line, name in enumerate(names)}
    places = [{"fit": shard.key, "line": line_of[shard.model.replica]} for shard in spans.shards]
    pooled = any(shard.pool for shard in spans.shards)
    joined = ["fit", "prefill_fit"] if pooled else ["fit"]
    requests = " UNION ALL ".join(
        f"FROM requests JOIN places ON requests.{key} = places.fit" for key in joined
    )
    found = spans.ledger.sql(
        f"""SELECT line, {column}, count(*),
                round(sum({spans.ledger.sum_of(Metric.E2E, FAULTS)}) / nullif(sum(e2e_ms), 0), 4),
                {", ".join(percentiles)}
            FROM ({requests}) WHERE arrival_ns IS NOT NULL GROUP BY ALL""",
        places=pa.Table.from_pylist(places),
    )
    return {(names[line], at): figures for line, at, *figures in found}
