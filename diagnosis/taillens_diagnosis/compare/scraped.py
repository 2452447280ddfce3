"""The comparison of two runs by their scrapes alone."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.compare import outcomes
from taillens_diagnosis.compare.conditions import SIMILAR_RATIO, incomparable, side_by_side
from taillens_diagnosis.compare.histograms import histogram_changes
from taillens_diagnosis.compare.results import (
    Comparison,
    Condition,
    Figures,
    HistogramChange,
    Origin,
    Outcome,
    Proportion,
    Verdict,
)
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import MetricsDiagnosis
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes.figures import bounds_text
from taillens_diagnosis.scrapes.load import quantile
from taillens_diagnosis.scrapes.prompts import fell_from
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.scrapes.speed import slower_than

_UNKNOWN = Proportion(None, None, None, None, None)
_MIN_REQUESTS = 100  # on each side, to say that nothing changed
_MOST_REPLICAS = 8  # whose speed is compared
_OF_THE_TRAFFIC = (Cause.MIXED_BATCH, Cause.OVERLOAD, Cause.LONG_INPUT, Cause.LONG_OUTPUT, Cause.BATCHING)
_NEXT_STEPS = {
    Verdict.REGRESSION: "Roll back, or apply a remedy.",
    Verdict.IMPROVEMENT: "Ship.",
    Verdict.NO_CHANGE: "Ship, unless a change within a bucket matters: spans would show one.",
    Verdict.INCONCLUSIVE: "Compare longer windows, or record the engine's spans on both sides.",
}


@dataclass(frozen=True)
class ScrapedSide:
    label: str
    scrapes: Scrapes
    diagnosis: MetricsDiagnosis

    @property
    def figures(self) -> Figures:
        found = self.diagnosis
        prompt, output = (self.per_request(each) for each in (Signal.PROMPT_TOKENS, Signal.OUTPUT_TOKENS))
        return Figures(
            self.label, found.period, found.requests, found.throughput, None, prompt, output, found.watermarks
        )

    def per_request(self, signal: Signal) -> float | None:
        total, completed = self.scrapes.gained(signal), self.diagnosis.requests.completed
        return total / completed if total is not None and completed else None

    def fault_unlike(self, other: "ScrapedSide") -> Cause | None:
        """Its own, if the other side shows none of it and could have."""
        own, theirs = self.diagnosis.finding, other.diagnosis
        could_show = theirs.finding.cause is not Cause.UNEXPLAINED
        shown = {theirs.finding.cause, *(each.cause for each in theirs.incidents)}
        return own.cause if own.fault and could_show and own.cause not in shown else None


def compare_scrapes(base: ScrapedSide, candidate: ScrapedSide, min_effect: float) -> Comparison:
    changes = tuple(histogram_changes(base.scrapes, candidate.scrapes, min_effect))
    counts = [each.diagnosis.requests for each in (base, candidate)]
    failures = outcomes.failures_between(
        *(
            outcomes.counted(each.failed_in_scrapes, each.completed)
            if each.failed_in_scrapes is not None and each.failed_in_scrapes + each.completed
            else None
            for each in counts
        )
    ).proportion
    verdict, summary, most = _verdict(base, candidate, changes, failures, min_effect)
    traffic = [each for each, _ in _measured(base, candidate)]
    found = (*side_by_side(*map(_stated, (base, candidate))), *traffic)
    unlike, cause, origin, reason = list(incomparable(found)), None, None, None
    slow, quick = (candidate, base) if verdict is Verdict.REGRESSION else (base, candidate)
    if verdict in (Verdict.REGRESSION, Verdict.IMPROVEMENT) and failures.outcome is not Outcome.WORSE:
        cause = slow.fault_unlike(quick) or _by_contrast(slow, quick, min_effect)
        origin, reason = _origin(cause, any(each.differs for each in traffic))
    metric = Metric(most.latency.replace("itl", "tpot")) if most else slow.diagnosis.finding.metric
    treated = cause if verdict is Verdict.REGRESSION and cause is not Cause.UNEXPLAINED else None
    sides = {"Base": base, "Candidate": candidate}
    return Comparison(
        verdict=verdict,
        cause=cause,
        origin=origin,
        metric=metric if cause else None,
        summary=summary,
        origin_reason=reason,
        replicas=slow.diagnosis.finding.replicas if cause is slow.diagnosis.finding.cause else (),
        paired_requests=0,
        next_step=_NEXT_STEPS[verdict],
        more_requests=None,
        min_effect=min_effect,
        base=base.figures,
        candidate=candidate.figures,
        percentiles=(),
        failures=failures,
        truncated=_UNKNOWN,
        attainment=_UNKNOWN,
        long_prompt_tokens=None,
        long_output_tokens=None,
        classes=(),
        tails=(),
        onsets=(),
        remedies=unpredicted(treated, slow.diagnosis.conditions, bool(slow.diagnosis.fleet))
        if treated
        else (),
        conditions=found,
        comparable=not unlike,
        warnings=(
            *unlike,
            *(f"{name}: {text}" for name, each in sides.items() for text in each.diagnosis.warnings),
        ),
        histograms=changes,
    )


def _verdict(
    base: ScrapedSide,
    candidate: ScrapedSide,
    changes: tuple[HistogramChange, ...],
    failures: Proportion,
    min_effect: float,
) -> tuple[Verdict, str, HistogramChange | None]:
    if failures.outcome is Outcome.WORSE:
        return (
            Verdict.REGRESSION,
            f"Failures rose from {failures.base:.2%} to {failures.candidate:.2%}.",
            None,
        )
    for verdict, outcome, slow, quick, who in (
        (Verdict.REGRESSION, Outcome.WORSE, candidate, base, "candidate"),
        (Verdict.IMPROVEMENT, Outcome.BETTER, base, candidate, "base"),
    ):
        if shifted := [each for each in changes if each.outcome is outcome]:
            most = max(shifted, key=lambda each: (each.percentile is None, abs(np.log(_ratio(each)))))
            return verdict, moved(most), most
        if fault := slow.fault_unlike(quick):
            return verdict, f"Only the {who} shows a fault: {NAMES[fault]}.", None
    if unproven := [each for each in changes if each.outcome is Outcome.UNPROVEN]:
        return (
            Verdict.INCONCLUSIVE,
            f"{moved(unproven[0])} The scrapes do not decide whether that counts.",
            None,
        )
    if not changes or min(base.scrapes.requests, candidate.scrapes.requests) < _MIN_REQUESTS:
        return Verdict.INCONCLUSIVE, "The scrapes hold too few requests to compare.", None
    if candidate.diagnosis.finding.cause is Cause.UNEXPLAINED:
        return (
            Verdict.INCONCLUSIVE,
            f"No mean moved. Of the candidate: {candidate.diagnosis.finding.text}",
            None,
        )
    return Verdict.NO_CHANGE, f"No mean moved by more than {min_effect:.0%}, and no fault is new.", None


def _ratio(change: HistogramChange) -> float:
    return max(change.candidate_ms.low, 1e-3) / max(change.base_ms.low, 1e-3)


def moved(change: HistogramChange) -> str:
    sides = (change.base_ms, change.candidate_ms)
    if change.percentile:
        return f"{change.name} was {bounds_text(sides[0])}, and is now {bounds_text(sides[1])}."
    before, after = (duration(each.low) for each in sides)
    return f"The {change.name} went from {before} to {after} ({_ratio(change) - 1:+.0%})."


def _by_contrast(slow: ScrapedSide, quick: ScrapedSide, min_effect: float) -> Cause:
    """What lasts throughout a run shows only beside another."""
    before, after = (_miss_rate(each.scrapes) for each in (quick, slow))
    if after >= fell_from(before):
        return Cause.PREFIX_CACHE_MISS
    pairs = product(*(each.scrapes.loads[:_MOST_REPLICAS] for each in (slow, quick)))
    slower = [quantile(slower_than(own, theirs)[slow.scrapes.chosen(own)], 0.5) for own, theirs in pairs]
    if quantile(np.array(slower), 0.5) > 1 + min_effect:
        return Cause.SLOW_STEPS
    if slow.diagnosis.finding.fault or slow.diagnosis.finding.cause is Cause.UNEXPLAINED:
        return Cause.UNEXPLAINED
    more = zip((Cause.LONG_INPUT, Cause.LONG_OUTPUT, Cause.BATCHING), _measured(quick, slow), strict=True)
    return next((cause for cause, (_, times) in more if times > SIMILAR_RATIO), Cause.UNEXPLAINED)


def _miss_rate(scrapes: Scrapes) -> float:
    prompt = scrapes.total(lambda load: load.prompt)
    return 1 - scrapes.total(lambda load: load.cached) / prompt if prompt else np.nan


def _origin(cause: Cause, other_traffic: bool) -> tuple[Origin | None, str | None]:
    if cause in _OF_THE_TRAFFIC and other_traffic:
        return Origin.TRAFFIC, "The two sides were given different work."
    if cause in (Cause.STALL, Cause.SLOW_STEPS):
        return Origin.ENGINE, "No difference in the work accounts for it."
    if cause in (Cause.SLOT_LIMIT, Cause.KV_PRESSURE) and not other_traffic:
        return Origin.ENGINE, "Like traffic reached a limit on only one side."
    return None, None


def _stated(side: ScrapedSide) -> dict[str, str]:
    models = sorted({each.history.model for each in side.scrapes.loads if each.history.model})
    seen = {"replicas": str(len(side.scrapes.loads))} | ({"model": ", ".join(models[:3])} if models else {})
    return seen | dict(side.diagnosis.conditions)


def _measured(base: ScrapedSide, candidate: ScrapedSide) -> list[tuple[Condition, float]]:
    """Of the prompts, the answers and the load, each with the candidate's figure over the base's."""

    def figures(side: ScrapedSide) -> dict[str, float | None]:
        throughput = side.diagnosis.throughput
        return {
            "prompt_tokens": side.per_request(Signal.PROMPT_TOKENS),
            "output_tokens": side.per_request(Signal.OUTPUT_TOKENS),
            "arrival_rate": throughput.requests_per_s if throughput else None,
        }

    found = []
    for (name, old), new in zip(figures(base).items(), figures(candidate).values(), strict=True):
        form = "{:,.1f} requests/s" if name == "arrival_rate" else "mean {:,.0f}"
        differs = bool(old and new and max(old, new) > SIMILAR_RATIO * min(old, new))
        before, after = (None if each is None else form.format(each) for each in (old, new))
        found.append((Condition(name, before, after, differs), new / old if old and new else 1))
    return found
