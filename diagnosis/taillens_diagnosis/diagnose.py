"""The whole answer for one run."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import Rows
from taillens_diagnosis.arrays import Mask
from taillens_diagnosis.causes import FAULTS, Cause
from taillens_diagnosis.ledger.batches import MOST_BATCHES, culprit_groups, mixed_batches
from taillens_diagnosis.ledger.fairness import length_classes
from taillens_diagnosis.ledger.finding import MATERIAL, finding, main_replica
from taillens_diagnosis.ledger.ledger import Ledger, build_ledger
from taillens_diagnosis.ledger.remedies import remedies
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.model.stated import describe_costs, describe_settings
from taillens_diagnosis.phases import tail_of, typical_of
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Diagnosis, Evidence, ReplicaModel, Split, Summary
from taillens_diagnosis.selection import select
from taillens_diagnosis.summary import summarize

_ROUGH = 0.1


def diagnose(rows: Rows, question: Question) -> Diagnosis:
    return examine(rows, question)[0]


def examine(rows: Rows, question: Question) -> tuple[Diagnosis, Ledger]:
    """The diagnosis, and the ledger behind it for those who go on to single requests."""
    selection = select(rows, question)
    summary = summarize(rows, selection, question)
    ledger = build_ledger(rows, selection, question)
    return explain(summary, ledger), ledger


def explain(summary: Summary, ledger: Ledger) -> Diagnosis:
    """`summary` must be of the ledger's selection. Its metric and percentile are free."""
    values = np.where(ledger.selection.chosen, ledger.traffic.metric_ms(summary.tail.metric), np.nan)
    in_tail = tail_of(values, summary.tail.percentile)
    tail = _with_causes(summary.tail, ledger, in_tail)
    found = finding(ledger, in_tail, tail)
    others = [cause for cause in FAULTS if tail.causes_ms[cause] >= MATERIAL * tail.mean_ms > 0]
    causes: list[Cause] = [found.cause, *sorted(others, key=lambda cause: -tail.causes_ms[cause])]
    replica = main_replica(ledger, in_tail)
    engine = next(iter(pc.unique(replica.traffic.table["engine"]).drop_null().to_pylist()), None)
    static = bool(replica.account and replica.account.model.batches)
    batches = mixed_batches(ledger)
    warnings = [*summary.warnings, *_doubts(ledger)]
    if len(batches) == MOST_BATCHES:
        warnings.append(f"Only the {MOST_BATCHES:,} worst mixed batches are listed.")
    completed = replace(
        summary,
        tail=tail,
        typical=_with_causes(summary.typical, ledger, typical_of(values)),
        warnings=tuple(warnings),
    )
    return Diagnosis(
        **vars(completed),
        finding=found,
        remedies=remedies(dict.fromkeys(causes), engine, summary.conditions.get("engine_version"), static),
        mixed_batches=batches,
        culprits=culprit_groups(ledger),
        classes=length_classes(ledger),
        replicas=tuple(map(_described, ledger.replicas)),
    )


def _with_causes(split: Split, ledger: Ledger, group: Mask) -> Split:
    parts = ledger.causes_ms(split.metric, group)
    return replace(split, causes_ms={cause: float(ms.mean()) for cause, ms in parts.items()})


def _described(replica: ReplicaLedger) -> ReplicaModel:
    model = replica.account.model if replica.account else None
    prompt, output = (
        int(tokens) if np.isfinite(tokens) else None
        for tokens in (replica.long_prompt_tokens, replica.long_output_tokens)
    )
    return ReplicaModel(
        replica=replica.name,
        evidence=replica.evidence,
        requests=len(replica.traffic),
        long_prompt_tokens=prompt,
        long_output_tokens=output,
        fit_error=model.error if model else None,
        costs_ms=describe_costs(model.scene) if model else {},
        settings=describe_settings(model.scene) if model else {},
    )


def _doubts(ledger: Ledger) -> Iterator[str]:
    """One sentence for each reason, however many replicas share it."""
    doubted: dict[str, list[str]] = {}
    for replica in ledger.replicas:
        if replica.account and replica.account.model.error > _ROUGH:
            doubt = f"has a rough model, {replica.account.model.error:.0%} off: trust only the large causes."
        elif replica.unmodelled and replica.evidence is not Evidence.CLIENT_ONLY:
            doubt = f"gets no causes beyond a request's own work. {replica.unmodelled}"
        else:
            continue
        doubted.setdefault(doubt, []).append(replica.name)
    for doubt, (name, *rest) in doubted.items():
        who = "The engine" if len(ledger.replicas) == 1 else f"Replica {name}"
        yield f"{who}{f' (like {len(rest):,} more)' if rest else ''} {doubt}"
