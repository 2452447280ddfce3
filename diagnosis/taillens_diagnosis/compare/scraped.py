"""What two sides' scrapes add to a comparison: means, buckets, and the faults in the gauges."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.compare import attainment
from taillens_diagnosis.compare.attribution import BY_ENGINE, LIMITS, origin_of
from taillens_diagnosis.compare.histograms import change_of, histogram_changes, strongest_first
from taillens_diagnosis.compare.pairs import Records
from taillens_diagnosis.compare.results import Comparison, Figures, Outcome, Verdict
from taillens_diagnosis.compare.side import AnySide
from taillens_diagnosis.compare.verdict import Change, Decision, Differences
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import listed
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes.load import quantile
from taillens_diagnosis.scrapes.peers import MOST_PEERS
from taillens_diagnosis.scrapes.prompts import fell_from
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.scrapes.speed import slower_than

_MORE_OF = {
    "prompt_tokens": Cause.LONG_INPUT,
    "output_tokens": Cause.LONG_OUTPUT,
    "arrival_rate": Cause.BATCHING,
}
_OF_THE_TRAFFIC = (Cause.MIXED_BATCH, Cause.OVERLOAD, Cause.LONG_INPUT, Cause.LONG_OUTPUT, Cause.BATCHING)


@dataclass(frozen=True)
class ScrapedSide(AnySide):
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
    def seen(self) -> dict[str, str]:
        seen = super().seen | {"replicas": str(len(self.scrapes.loads))}
        models = sorted({each.history.model for each in self.scrapes.loads if each.history.model})
        return seen | {"model": listed(models)} if models else seen

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.diagnosis.warnings

    def per_request(self, signal: Signal) -> float | None:
        total, completed = self.scrapes.gained(signal), self.diagnosis.requests.completed
        return total / completed if total is not None and completed else None

    def fault_unlike(self, other: "ScrapedSide") -> Cause | None:
        """Its own, if the other side shows none of it and could have."""
        own, theirs = self.diagnosis.finding, other.diagnosis
        could_show = theirs.finding.cause is not Cause.UNEXPLAINED
        shown = {theirs.finding.cause, *(each.cause for each in theirs.incidents)}
        return own.cause if own.fault and could_show and own.cause not in shown else None


class OfScrapes:
    def __init__(self, base: ScrapedSide, candidate: ScrapedSide, min_effect: float) -> None:
        self.base, self.candidate, self.min_effect = base, candidate, min_effect
        self.histograms = tuple(histogram_changes(base.scrapes, candidate.scrapes, min_effect))

    def added_to(self, found: Differences) -> Differences:
        before, after, slo = self.base.scrapes, self.candidate.scrapes, self.candidate.options.slo
        changes = map(change_of, strongest_first(self.histograms))
        return replace(
            found,
            changes=[*changes, *_faults(self.base, self.candidate)],
            attainment=attainment.of_scrapes(before, after, slo, self.min_effect) if slo else None,
            requests=round(min(before.requests, after.requests)),
            doubt=_doubt(self.base, self.candidate),
        )

    def explained(self, result: Comparison, found: Differences, decision: Decision) -> Comparison:
        result = replace(result, histograms=self.histograms)
        if not (decision.moved or decision.by_slo):
            return result
        better = decision.verdict is Verdict.IMPROVEMENT
        slow, quick = (self.base, self.candidate) if better else (self.candidate, self.base)
        more = [e.name for e in found.conditions if e.differs and e.change and (e.change < 0) == better]
        cause = slow.fault_unlike(quick) or _by_contrast(slow, quick, self.min_effect, more)
        # Without a replay, other causes could lie in the traffic or in the engine.
        clear = cause in (*BY_ENGINE, *(_OF_THE_TRAFFIC if more else LIMITS))
        origin, reason = origin_of(cause, better, found.conditions) if clear else (None, None)
        own = slow.diagnosis
        treated = decision.verdict is Verdict.REGRESSION and cause is not Cause.UNEXPLAINED
        return replace(
            result,
            cause=cause,
            origin=origin,
            origin_reason=reason,
            metric=next((each.metric for each in decision.moved if each.metric), own.finding.metric),
            replicas=own.finding.replicas if cause is own.finding.cause else (),
            remedies=unpredicted(cause, own.conditions, bool(own.fleet)) if treated else (),
        )


def _doubt(base: ScrapedSide, candidate: ScrapedSide) -> str | None:
    finding = candidate.diagnosis.finding
    if not (base.scrapes.counted and candidate.scrapes.counted):
        return "no mean moved, but gauges alone do not count requests or show their tail"
    if finding.cause is Cause.UNEXPLAINED:
        return f"no mean moved. Of the candidate: {finding.text.rstrip('.')}"
    if finding.fault and not all(side.scrapes.latencies(Metric.TTFT) for side in (base, candidate)):
        return "no mean moved, but a fault sets the candidate's tail, and no histogram shows that tail"
    return None


def _faults(base: ScrapedSide, candidate: ScrapedSide) -> Iterator[Change]:
    sides = ("candidate", candidate, base, Outcome.WORSE), ("base", base, candidate, Outcome.BETTER)
    for who, own, other, outcome in sides:
        if fault := own.fault_unlike(other):
            yield Change(fault, f"only the {who} shows a fault: {NAMES[fault]}", None, 0, outcome)


def _by_contrast(slow: ScrapedSide, quick: ScrapedSide, min_effect: float, more: list[str]) -> Cause:
    """What lasts throughout a run shows only beside another. `more` is what the slow side had more of."""
    before, after = (_miss_rate(each.scrapes) for each in (quick, slow))
    if after >= fell_from(before):
        return Cause.PREFIX_CACHE_MISS
    pairs = product(*(each.scrapes.loads[:MOST_PEERS] for each in (slow, quick)))
    slower = [quantile(slower_than(own, theirs)[slow.scrapes.chosen(own)], 0.5) for own, theirs in pairs]
    if quantile(np.array(slower), 0.5) > 1 + min_effect:
        return Cause.SLOW_STEPS
    if slow.diagnosis.finding.fault or slow.diagnosis.finding.cause is Cause.UNEXPLAINED:
        return Cause.UNEXPLAINED
    return next((_MORE_OF[name] for name in more), Cause.UNEXPLAINED)


def _miss_rate(scrapes: Scrapes) -> float:
    prompt = scrapes.total(lambda load: load.prompt)
    return 1 - scrapes.total(lambda load: load.cached) / prompt if prompt else np.nan
