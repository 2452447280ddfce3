"""What one shard adds to a diagnosis. It is small, so a run of any size can be done shard by shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from taillens_data.errors import NoDataError
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import MixedBatch
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.culprits import Tally, tally
from taillens_diagnosis.findings.episodes import Episode, episodes
from taillens_diagnosis.findings.impact import Group, Impact, Latencies, impact
from taillens_diagnosis.findings.length_classes import Slowdowns, slowdowns
from taillens_diagnosis.findings.record import Fitted, LedgerRecord, record_of
from taillens_diagnosis.findings.tenants import TenantTally, tenant_tally
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.ledger.replica import replica_ledgers
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Scope, Selection, arriving
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.replay_case import (
    MOST_REPLAYED,
    ReplayCase,
    for_tail,
    replay_case,
    within_limit,
)


@dataclass(frozen=True)
class TailThresholds:
    """All that a shard must know of the whole: who is selected, and where the tail begins."""

    scope: Scope
    tail_ms: Mapping[Metric, float]
    typical_ms: Mapping[Metric, tuple[float, float]]
    buckets: Buckets | None

    @classmethod
    def of(cls, selection: Selection, percentile: float) -> "TailThresholds":
        tail, typical = {}, {}
        for metric in Metric:
            if len(ranked := Ranked.of(selection.traffic.metric_ms(metric))):
                tail[metric], typical[metric] = ranked.percentile(percentile), ranked.middle_tenth()
        return cls(selection.scope, tail, typical, Buckets.of(selection.period))

    def in_tail(self, traffic: Traffic, options: AnalysisOptions) -> Mask:
        """Of any metric that the finding weighs."""
        metrics = self.tail_ms if options.any_metric else (options.metric,)
        return np.asarray(np.any([traffic.metric_ms(each) >= self.tail_ms[each] for each in metrics], axis=0))


@dataclass(frozen=True)
class ShardResult(Fitted):
    tail: Mapping[Metric, Group]
    typical: Mapping[Metric, Group]
    total: Group  # E2E, of every selected request
    impacts: Mapping[Metric, Impact]
    episodes: tuple[Episode, ...]
    by_bucket_ms: Floats  # two rows: the time lost to faults, and all of it
    batches: tuple[MixedBatch, ...]
    tally: Tally
    tenants: TenantTally | None
    slowdowns: Slowdowns  # by prompt class and output class
    case: ReplayCase | None


class Recorded(NamedTuple):
    record: LedgerRecord
    case: ReplayCase | None  # of the whole ledger


def record_shard(
    rows: Rows, options: AnalysisOptions, scope: Scope, stretch: Window, peers: Peers
) -> list[Recorded]:
    """`rows` are one replica's, with a margin around the `stretch` of arrivals that this shard covers.

    There is a record for each side of a change in its settings that has a selected request.
    """
    traffic = Traffic.of(rows.requests)
    traffic = traffic.take(traffic.where("boundary", scope.boundary))
    chosen = scope.selects(traffic) & arriving(traffic, stretch.since_ns, stretch.until_ns)
    if not chosen.any():
        return []
    attributes = (*options.attributes, *filter(None, [options.group_by]))
    return [
        Recorded(
            record_of(ledger, chosen & ledger.own, attributes),
            replay_case(ledger.attribution.replays, traffic, rows.steps) if ledger.attribution else None,
        )
        for ledger in replica_ledgers(rows, traffic, options, chosen, peers)
    ]


def shard_result(record: LedgerRecord, options: AnalysisOptions, thresholds: TailThresholds) -> ShardResult:
    """Without its `case`."""
    latencies = {metric: Latencies.of(record, metric) for metric in thresholds.tail_ms}
    e2e = latencies.get(Metric.E2E) or Latencies.of(record, Metric.E2E)
    return ShardResult(
        **{each.name: getattr(record, each.name) for each in fields(Fitted)},
        tail={
            metric: each.group(each.values >= thresholds.tail_ms[metric])
            for metric, each in latencies.items()
        },
        typical={
            metric: latencies[metric].group(
                (latencies[metric].values >= low) & (latencies[metric].values <= high)
            )
            for metric, (low, high) in thresholds.typical_ms.items()
        },
        total=e2e.group(e2e.rows >= 0),
        impacts={
            metric: impact(record, each, thresholds.tail_ms[metric], options)
            for metric, each in latencies.items()
        },
        episodes=episodes(record, latencies),
        by_bucket_ms=_by_bucket(record.traffic, e2e, thresholds.buckets),
        batches=record.batches,
        tally=tally(record, record.columns.chosen),
        tenants=tenant_tally(record, options),
        slowdowns=slowdowns(record, thresholds.scope),
        case=None,
    )


def case_of(recorded: Recorded, options: AnalysisOptions, thresholds: TailThresholds) -> ReplayCase | None:
    record, case = recorded
    if case is None:
        return None
    columns, scope, requests = record.columns, thresholds.scope, case.requests
    place = np.full(max(requests.row.max(), columns.row.max()) + 1, -1)
    place[columns.row[columns.chosen]] = np.flatnonzero(columns.chosen)
    long = requests.prompt > (scope.long_prompt_tokens or np.inf)
    long |= requests.output > (scope.long_output_tokens or np.inf)
    return for_tail(
        replace(case, requests=replace(requests, long=long)),
        record.traffic,
        place[requests.row],
        thresholds.in_tail(record.traffic, options),
        options.slo.by if options.slo else CLASS_ATTRIBUTE,
    )


def _by_bucket(traffic: Traffic, e2e: Latencies, buckets: Buckets | None) -> Floats:
    if buckets is None:
        return np.zeros((2, 0))
    column = buckets.holding(traffic, e2e.rows)
    return np.array([buckets.sums(column, ms) for ms in (e2e.sum_of(*FAULTS), e2e.values)])


def drop_unused_workloads(shards: Sequence[ShardResult]) -> list[ShardResult]:
    """Only the cases that hold most of the tail are ever replayed. The others keep just their engine."""
    kept, room = list(shards), MOST_REPLAYED
    cases = [(place, shard.case) for place, shard in enumerate(shards) if shard.case]
    for place, case in sorted(cases, key=lambda each: -each[1].in_tail):
        if room < 0 and len(case.requests):
            empty = case.requests.take(np.zeros(len(case.requests), dtype=np.bool_))
            kept[place] = replace(shards[place], case=replace(case, requests=empty, pinned=empty.timed))
        room -= len(case.requests)
    return kept


def baseline_of(shards: Sequence[ShardResult], main: ShardResult | None = None) -> Baseline:
    """All of a small run. Of a large one, the stretches that hold most of its tail, with `main`'s first."""
    modelled = [(shard.case, shard) for shard in shards if shard.case and shard.case.requests.timed.any()]
    if not modelled:
        reason = next((shard.unmodelled for shard in shards if shard.unmodelled), "")
        raise NoDataError(f"There is no model of the engine to predict with. {reason}".strip())
    modelled.sort(key=lambda each: (each[1] is not main, -each[0].in_tail))
    replicas = len({shard.model.replica for shard in shards})
    return Baseline(
        within_limit([case for case, _ in modelled], replicas),
        replicas,
        sum(shard.total.count for shard in shards),
        modelled[0][1].engine,
    )
