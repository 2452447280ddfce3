"""Merges a run's summary and its replicas' shares into the diagnosis."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from taillens_diagnosis.causes import FAULTS, Cause
from taillens_diagnosis.ledger.batches import MOST_BATCHES, worst_first
from taillens_diagnosis.ledger.culprits import culprit_groups
from taillens_diagnosis.ledger.fairness import length_classes
from taillens_diagnosis.ledger.finding import MATERIAL, finding
from taillens_diagnosis.ledger.remedies import remedies
from taillens_diagnosis.ledger.share import Group, Share
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Diagnosis, Evidence, Summary
from taillens_diagnosis.selection import Selection
from taillens_diagnosis.slo import Metric

_ROUGH = 0.1


@dataclass(frozen=True)
class Study:
    """A diagnosis, with what a comparison, a chart or a prediction needs beyond it."""

    question: Question
    diagnosis: Diagnosis
    selection: Selection
    shares: tuple[Share, ...]

    def tail_causes(self, metric: Metric) -> dict[Cause, float]:
        """The mean ms in the tail of any metric, at the question's percentile. Empty if it is unknown."""
        return _mean(share.tail[metric] for share in self.shares if metric in share.tail)

    def total_causes(self) -> dict[Cause, float]:
        """The mean ms of E2E over all the selected requests."""
        return _mean(share.total for share in self.shares)


def conclude(question: Question, selection: Selection, summary: Summary, shares: Sequence[Share]) -> Study:
    metric = question.metric
    tail = replace(summary.tail, causes_ms=_mean(share.tail[metric] for share in shares))
    typical = replace(summary.typical, causes_ms=_mean(share.typical[metric] for share in shares))
    found = finding(selection, summary.requests, tail, shares)
    others = [cause for cause in FAULTS if tail.causes_ms[cause] >= MATERIAL * tail.mean_ms > 0]
    causes = dict.fromkeys([found.cause, *sorted(others, key=lambda cause: -tail.causes_ms[cause])])
    batches = worst_first(batch for share in shares for batch in share.batches)
    warnings = [*summary.warnings, *_doubts(shares)]
    if len(batches) == MOST_BATCHES:
        warnings.append(f"Only the {MOST_BATCHES:,} worst mixed batches are listed.")
    diagnosis = Diagnosis(
        **vars(replace(summary, tail=tail, typical=typical, warnings=tuple(warnings))),
        finding=found,
        remedies=remedies(causes, shares, question),
        mixed_batches=batches,
        culprits=culprit_groups([share.tally for share in shares]),
        long_prompt_tokens=selection.scope.long_prompt_tokens,
        long_output_tokens=selection.scope.long_output_tokens,
        classes=length_classes(selection, [share.slowdowns for share in shares]),
        replicas=tuple(share.model for share in shares),
    )
    return Study(question, diagnosis, selection, tuple(shares))


def _mean(groups: Iterable[Group]) -> dict[Cause, float]:
    every = list(groups)
    count = sum(group.count for group in every)
    return {cause: sum(group.causes_ms[cause] for group in every) / count for cause in Cause} if count else {}


def _doubts(shares: Sequence[Share]) -> Iterator[str]:
    """One sentence for each reason, however many replicas share it."""
    doubted: dict[str, dict[str, None]] = {}
    worst = max(share.model.fit_error or 0 for share in shares)
    for share in shares:
        if share.doubt:
            doubt = share.doubt
        elif (share.model.fit_error or 0) > _ROUGH:
            doubt = f"has a rough model, up to {worst:.0%} off: trust only the large causes."
        elif share.unmodelled and share.model.evidence is not Evidence.CLIENT_ONLY:
            doubt = f"gets no causes beyond a request's own work. {share.unmodelled}"
        else:
            continue
        doubted.setdefault(doubt, {})[share.model.replica] = None
    alone = len({share.model.replica for share in shares}) == 1
    for doubt, (name, *rest) in doubted.items():
        who = "The engine" if alone else f"Replica {name}"
        yield f"{who}{f' (like {len(rest):,} more)' if rest else ''} {doubt}"
