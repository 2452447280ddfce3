"""What one replica adds to a diagnosis. It is small, so a run of any size can be done piece by piece."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.arrays import Mask
from taillens_diagnosis.causes import Cause
from taillens_diagnosis.ledger.batches import mixed_batches
from taillens_diagnosis.ledger.culprits import Culprits, Tally, culprits_of, tally
from taillens_diagnosis.ledger.describe import describe
from taillens_diagnosis.ledger.fairness import Slowdowns, slowdowns
from taillens_diagnosis.ledger.replica import ReplicaLedger, replica_ledger
from taillens_diagnosis.question import Question
from taillens_diagnosis.ranks import Ranked
from taillens_diagnosis.results import MixedBatch, ReplicaModel
from taillens_diagnosis.selection import Scope, Selection, arriving
from taillens_diagnosis.slo import Metric
from taillens_diagnosis.traffic import Traffic
from taillens_diagnosis.whatif.excerpt import MOST_REPLAYED, Excerpt, excerpt_of


@dataclass(frozen=True)
class Cuts:
    """All that a piece must know of the whole: who is selected, and where the tail begins."""

    scope: Scope
    tail_ms: Mapping[Metric, float]
    typical_ms: Mapping[Metric, tuple[float, float]]

    @classmethod
    def of(cls, selection: Selection, percentile: float) -> "Cuts":
        tail, typical = {}, {}
        for metric in Metric:
            if len(ranked := Ranked.of(selection.traffic.metric_ms(metric))):
                tail[metric], typical[metric] = ranked.percentile(percentile), ranked.middle_tenth()
        return cls(selection.scope, tail, typical)


@dataclass(frozen=True)
class Group:
    count: int
    causes_ms: Mapping[Cause, float]  # summed over its requests


@dataclass(frozen=True)
class Share:
    model: ReplicaModel
    engine: str | None
    engine_version: str | None
    unmodelled: str | None  # why there is no model
    doubt: str | None  # about the model
    tail: Mapping[Metric, Group]
    typical: Mapping[Metric, Group]
    total: Group  # E2E, of every selected request
    tail_culprits: Culprits  # of the question's metric
    batches: tuple[MixedBatch, ...]
    tally: Tally
    slowdowns: Slowdowns  # by prompt class and output class
    excerpt: Excerpt | None


def share_of(rows: Rows, question: Question, cuts: Cuts, stretch: Window | None = None) -> Share | None:
    """`rows` are one replica's, with a margin around the `stretch` of arrivals that this share answers for.

    None if no request in it is selected.
    """
    traffic = Traffic.of(rows.requests)
    traffic = traffic.take(traffic.where("boundary", cuts.scope.boundary))
    chosen = cuts.scope.selects(traffic)
    if stretch is not None:
        chosen &= arriving(traffic, stretch.since_ns, stretch.until_ns)
    if not chosen.any():
        return None
    ledger = replica_ledger(rows, traffic, question)
    values = {metric: np.where(chosen, traffic.metric_ms(metric), np.nan) for metric in Metric}
    tails = {metric: values[metric] >= cuts.tail_ms.get(metric, np.inf) for metric in Metric}
    tail, long = tails[question.metric], np.logical_or(*cuts.scope.long(traffic))
    model = ledger.account.model if ledger.account else None
    return Share(
        model=describe(ledger, chosen),
        engine=next(iter(pc.unique(traffic.table["engine"]).drop_null().to_pylist()), None),
        engine_version=rows.conditions.get("engine_version"),
        unmodelled=ledger.unmodelled,
        doubt=model.doubt if model else None,
        tail={metric: _group(ledger, metric, tails[metric]) for metric in cuts.tail_ms},
        typical={
            metric: _group(ledger, metric, (values[metric] >= low) & (values[metric] <= high))
            for metric, (low, high) in cuts.typical_ms.items()
        },
        total=_group(ledger, Metric.E2E, ~np.isnan(values[Metric.E2E])),
        tail_culprits=culprits_of(ledger, tail),
        batches=mixed_batches(ledger, chosen),
        tally=tally(ledger, chosen),
        slowdowns=slowdowns(ledger, chosen, cuts.scope),
        excerpt=excerpt_of(model, traffic, rows.steps, chosen, tail, long) if model else None,
    )


def lightened(shares: Sequence[Share]) -> list[Share]:
    """Only the excerpts that hold most of the tail are ever replayed. The others keep just their engine."""
    light, room = list(shares), MOST_REPLAYED
    excerpts = [(place, share.excerpt) for place, share in enumerate(shares) if share.excerpt]
    for place, excerpt in sorted(excerpts, key=lambda each: -each[1].in_tail):
        if room < 0 and len(excerpt.workload):
            nobody = excerpt.workload.take(np.zeros(len(excerpt.workload), dtype=np.bool_))
            light[place] = replace(shares[place], excerpt=replace(excerpt, workload=nobody))
        room -= len(excerpt.workload)
    return light


def _group(ledger: ReplicaLedger, metric: Metric, who: Mask) -> Group:
    parts = ledger.causes_ms(metric, np.flatnonzero(who))
    return Group(int(who.sum()), {cause: float(ms.sum()) for cause, ms in parts.items()})
