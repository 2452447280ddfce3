"""The comparison of two runs by their scrapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.compare import attainment, outcomes
from taillens_diagnosis.compare.clusters import Shares
from taillens_diagnosis.compare.conditions import Measure, measured, side_by_side, unlike
from taillens_diagnosis.compare.histograms import histogram_changes
from taillens_diagnosis.compare.next_step import next_step, warnings_of
from taillens_diagnosis.compare.pairs import Records, same_records
from taillens_diagnosis.compare.results import (
    Comparison,
    Condition,
    Figures,
    HistogramChange,
    Origin,
    Outcome,
    Verdict,
)
from taillens_diagnosis.compare.verdict import Change, Differences, decide
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.findings.sentences import sentence
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes.figures import bounds_text
from taillens_diagnosis.scrapes.load import quantile
from taillens_diagnosis.scrapes.prompts import fell_from
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.scrapes.speed import slower_than

_MOST_REPLICAS = 8  # whose speed is compared
_OF_THE_TRAFFIC = (Cause.MIXED_BATCH, Cause.OVERLOAD, Cause.LONG_INPUT, Cause.LONG_OUTPUT, Cause.BATCHING)


@dataclass(frozen=True)
class ScrapedSide:
    label: str
    scrapes: Scrapes
    diagnosis: Diagnosis

    @property
    def figures(self) -> Figures:
        found = self.diagnosis
        prompt, output = (self.per_request(each) for each in (Signal.PROMPT_TOKENS, Signal.OUTPUT_TOKENS))
        return Figures(
            self.label, found.period, found.requests, found.throughput, None, prompt, output, found.watermarks
        )

    @property
    def records(self) -> Records:
        """The time that requests spent in the engine up to each scrape, where there were any."""
        busy = [(load, self.scrapes.chosen(load) & (load.spent_s > 0)) for load in self.scrapes.loads]
        times = np.concatenate([load.history.time_ns[1:][rows] for load, rows in busy])
        return times.astype(np.float64), np.concatenate([load.spent_s[rows] for load, rows in busy])

    @property
    def failed(self) -> Shares | None:
        completed, failed = self.diagnosis.requests.completed, self.diagnosis.requests.failed_in_scrapes
        if completed is None or failed is None or not completed + failed:
            return None
        return outcomes.counted(failed, completed)

    def per_request(self, signal: Signal) -> float | None:
        total, completed = self.scrapes.gained(signal), self.diagnosis.requests.completed
        return total / completed if total is not None and completed else None

    def fault_unlike(self, other: "ScrapedSide") -> Cause | None:
        """Its own, if the other side shows none of it and could have."""
        own, theirs = self.diagnosis.finding, other.diagnosis
        could_show = theirs.finding.cause is not Cause.UNEXPLAINED
        shown = {theirs.finding.cause, *(each.cause for each in theirs.incidents)}
        return own.cause if own.fault and could_show and own.cause not in shown else None


def compare_scrapes(
    base: ScrapedSide, candidate: ScrapedSide, slo: Slo | None, min_effect: float
) -> Comparison:
    histograms = tuple(histogram_changes(base.scrapes, candidate.scrapes, min_effect))
    traffic = _measured(base, candidate)
    # Means first, since they are exact.
    ranked = sorted(histograms, key=lambda each: (each.percentile is not None, -abs(np.log(_ratio(each)))))
    found = Differences(
        changes=[*map(_change, ranked), *_faults(base, candidate)],
        failures=outcomes.failures_between(base.failed, candidate.failed),
        attainment=attainment.of_scrapes(base.scrapes, candidate.scrapes, slo, min_effect) if slo else None,
        conditions=(*side_by_side(*map(_stated, (base, candidate))), *traffic),
        requests=round(min(base.scrapes.requests, candidate.scrapes.requests)),
        same_run=same_records(base.records, candidate.records),
        min_effect=min_effect,
        doubt=_doubt(base, candidate),
    )
    decision = decide(found)
    verdict, cause, origin, reason = decision.verdict, None, None, None
    slow, quick = (base, candidate) if verdict is Verdict.IMPROVEMENT else (candidate, base)
    if decision.moved or decision.by_slo:
        cause = slow.fault_unlike(quick) or _by_contrast(slow, quick, min_effect)
        origin, reason = _origin(cause, any(each.differs for each in traffic))
    metric = next((each.metric for each in decision.moved if each.metric), slow.diagnosis.finding.metric)
    replicas = slow.diagnosis.finding.replicas if cause is slow.diagnosis.finding.cause else ()
    treated = cause if verdict is Verdict.REGRESSION and cause is not Cause.UNEXPLAINED else None
    return Comparison(
        verdict=verdict,
        cause=cause,
        origin=origin,
        metric=metric if cause else None,
        summary=decision.summary,
        origin_reason=reason,
        replicas=replicas,
        paired_requests=0,
        next_step=next_step(found, decision, origin, replicas),
        more_requests=decision.more_requests,
        min_effect=min_effect,
        base=base.figures,
        candidate=candidate.figures,
        percentiles=(),
        failures=found.failures.proportion,
        truncated=outcomes.UNKNOWN,
        attainment=found.attainment.proportion if found.attainment else outcomes.UNKNOWN,
        slo=found.attainment.figures if found.attainment else None,
        long_prompt_tokens=None,
        long_output_tokens=None,
        classes=(),
        tails=(),
        onsets=(),
        remedies=unpredicted(treated, slow.diagnosis.conditions, bool(slow.diagnosis.fleet))
        if treated
        else (),
        conditions=tuple(found.conditions),
        comparable=not unlike(found.conditions),
        warnings=tuple(warnings_of(found, base.diagnosis.warnings, candidate.diagnosis.warnings)),
        histograms=histograms,
    )


def _doubt(base: ScrapedSide, candidate: ScrapedSide) -> str | None:
    finding = candidate.diagnosis.finding
    if not (base.scrapes.counted and candidate.scrapes.counted):
        return "no mean moved, but gauges alone do not count requests or show their tail"
    if finding.cause is Cause.UNEXPLAINED:
        return f"no mean moved. Of the candidate: {finding.text.rstrip('.')}"
    return None


def _change(found: HistogramChange) -> Change:
    """Unproven is a mean that varies too much to tell, or a percentile that changed its bucket."""
    metric, change = Metric(found.latency.replace("itl", "tpot")), _ratio(found) - 1
    unjudged = found.outcome is Outcome.UNPROVEN and (found.percentile is None or change > 0)
    return Change(found.name, _text(found), metric, change, found.outcome, unjudged=unjudged)


def _faults(base: ScrapedSide, candidate: ScrapedSide) -> Iterator[Change]:
    if fault := candidate.fault_unlike(base):
        yield Change(fault, f"only the candidate shows a fault: {NAMES[fault]}", None, 0, Outcome.WORSE)
    if fault := base.fault_unlike(candidate):
        yield Change(fault, f"only the base shows a fault: {NAMES[fault]}", None, 0, Outcome.BETTER)


def _ratio(change: HistogramChange) -> float:
    return max(change.candidate_ms.low, 1e-3) / max(change.base_ms.low, 1e-3)


def moved(change: HistogramChange) -> str:
    return sentence(_text(change))


def _text(change: HistogramChange) -> str:
    sides = (change.base_ms, change.candidate_ms)
    if change.percentile:
        return f"{change.name} was {bounds_text(sides[0])}, and is now {bounds_text(sides[1])}"
    before, after = (duration(each.low) for each in sides)
    return f"the {change.name} went from {before} to {after} ({_ratio(change) - 1:+.0%})"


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
    return next((cause for cause, each in more if each.differs and (each.change or 0) > 0), Cause.UNEXPLAINED)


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


def _measured(base: ScrapedSide, candidate: ScrapedSide) -> list[Condition]:
    def load(side: ScrapedSide) -> dict[str, Measure]:
        throughput = side.diagnosis.throughput
        return {
            "prompt_tokens": measure("mean {:,.0f}", side.per_request(Signal.PROMPT_TOKENS)),
            "output_tokens": measure("mean {:,.0f}", side.per_request(Signal.OUTPUT_TOKENS)),
            "arrival_rate": measure("{:,.1f} requests/s", throughput.requests_per_s if throughput else None),
        }

    def measure(form: str, value: float | None) -> Measure:
        return (None, []) if value is None else (form.format(value), [value])

    before, after = load(base), load(candidate)
    return [measured(name, before[name], after[name]) for name in before]
