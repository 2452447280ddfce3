"""What two sides' requests add to a comparison: percentiles, and the ledger's causes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from taillens_diagnosis.compare import attainment, attribution, outcomes
from taillens_diagnosis.compare.clusters import Mean
from taillens_diagnosis.compare.faults import new_fault_in_scrapes, outside_the_server, unmodelled
from taillens_diagnosis.compare.latencies import METRICS, latency_tests
from taillens_diagnosis.compare.onsets import onsets
from taillens_diagnosis.compare.pairs import same_requests
from taillens_diagnosis.compare.replays import replays
from taillens_diagnosis.compare.results import Comparison, Origin, Outcome, Percentile, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.speed import observed_slowdown
from taillens_diagnosis.compare.summaries import throughput_change
from taillens_diagnosis.compare.verdict import Change, Decision, Differences
from taillens_diagnosis.core.arrays import known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Remedy
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_REPEATS
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.ledger.causes import OWN_WORK

_GUESSED_CACHE = (
    "Prefill changed speed and decode did not. That is put down to the prefix cache, whose hits are not "
    "recorded here; a /metrics scrape would confirm it."
)


class OfRequests:
    def __init__(self, base: Side, candidate: Side, min_effect: float) -> None:
        self.base, self.candidate, self.min_effect = base, candidate, min_effect
        both = base.analysis and candidate.analysis and (base.analysis, candidate.analysis)
        self.analyses, self.replays = both, replays(*both) if both else None
        self.burst = _opening_burst(base, candidate)
        self.pairs = None if self.burst else same_requests(base.traffic, candidate.traffic)
        before, after = (_after_first(side, self.burst) for side in (base, candidate))
        self.table = latency_tests(before, after, self.pairs, min_effect, self.replays)
        self.truncated = outcomes.truncated(base, candidate)

    def added_to(self, found: Differences) -> Differences:
        base, candidate, slo = self.base, self.candidate, self.candidate.options.slo
        met = attainment.of_requests(base, candidate, slo, self.pairs, self.min_effect) if slo else None
        changes = [*self.table.changes, *self._throughput(), *outside_the_server(base, candidate)]
        return replace(
            found,
            changes=sorted(changes, key=lambda each: not each.overrules),
            attainment=met,
            unpaired=self.pairs is None and not base.figures.clients,
            shorter_answers=outcomes.shorter_answers(base, candidate, self.truncated),
        )

    def explained(self, result: Comparison, found: Differences, decision: Decision) -> Comparison:
        table, both = self.table, self.analyses
        tails = (attribution.tail_change(*both, each, self.replays) for each in METRICS if both)
        result = replace(
            result,
            paired_requests=len(self.pairs.base) if self.pairs else 0,
            opening_burst=self.burst,
            percentiles=tuple(each.figure for each in table.overall),
            truncated=self.truncated,
            long_prompt_tokens=table.long_prompt_tokens,
            long_output_tokens=table.long_output_tokens,
            classes=table.classes,
            tails=tuple(filter(None, tails)),
        )
        if decision.verdict in (Verdict.NO_CHANGE, Verdict.INCONCLUSIVE):
            return result
        if decision.moved and (remedy := decision.moved[0].remedy):
            reason = "It lies between the server and its callers, and the requests do not account for it."
            result = replace(result, cause=remedy.cause, origin=Origin.ENGINE, origin_reason=reason)
            return replace(result, remedies=(remedy,) if decision.verdict is Verdict.REGRESSION else ())
        result = self._with_cause(result, found, self._moved(found, decision))
        if decision.verdict is not Verdict.REGRESSION:
            return result
        # Where the engine made the same prompts or answers slower, shortening them is not the cure.
        cause = None if result.cause in OWN_WORK and result.origin is Origin.ENGINE else result.cause
        cures = remedies_for(cause, self.candidate, result.metric) if result.metric else ()
        return replace(result, onsets=onsets(self.base, self.candidate), remedies=cures)

    def _throughput(self) -> Iterator[Change]:
        """It is the clients over the mean E2E, so that mean's error is its own."""
        if self.base.figures.clients:
            before, after = (_mean_e2e(side) for side in (self.base, self.candidate))
            if before and after:
                proven = outcomes.of_means(before, after, self.min_effect)
                yield from throughput_change(self.base, self.candidate, self.min_effect, proven)

    def _moved(self, found: Differences, decision: Decision) -> list[Percentile]:
        """Those behind the verdict. If the SLO or throughput decided, the ones that went the same way."""
        better, slo = decision.verdict is Verdict.IMPROVEMENT, self.candidate.options.slo
        behind: Sequence[Change] = [each for each in decision.moved if each.figure]
        if (slo and decision.by_slo) or (decision.moved and not behind):
            quick, slow = (self.candidate, self.base) if better else (self.base, self.candidate)
            metric = attainment.most_missed(quick, slow, slo) if slo and decision.by_slo else Metric.E2E
            same_way = [
                e for e in found.changes if e.figure and e.metric is metric and (e.change < 0) == better
            ]
            behind = [e for e in same_way if e.change and e.outcome is not Outcome.SAME] or same_way[:1]
        overall = [each for each in behind if not each.of_a_class]
        return [each.figure for each in overall or behind if each.figure]

    def _with_cause(self, result: Comparison, found: Differences, moved: Sequence[Percentile]) -> Comparison:
        better, both, replayed = result.verdict is Verdict.IMPROVEMENT, self.analyses, self.replays
        quick, slow = (self.candidate, self.base) if better else (self.base, self.candidate)
        cause = attribution.leading_cause(moved, *both, replayed) if both and moved else None
        lengths = [each for each in found.conditions if each.name.endswith("_tokens")]
        longer = attribution.more_work(lengths, better)
        if cause in OWN_WORK and not longer and both and any(map(unmodelled, both)):
            cause = Cause.UNEXPLAINED  # without a model, own work is only what the quickest requests took
        guessed = both and replayed and attribution.guessed_cache_change(*both, replayed.slowdown)
        if cause is Cause.PREFIX_CACHE_MISS and guessed:
            result = replace(result, warnings=(_GUESSED_CACHE, *result.warnings))
        slowdown = observed_slowdown(quick.traffic, slow.traffic) if cause is Cause.UNEXPLAINED else None
        if cause is Cause.UNEXPLAINED:
            cause = new_fault_in_scrapes(quick, slow) or cause
        origin, reason = attribution.origin_of(cause, better, found.conditions, moved, replayed)
        if slowdown:
            cause, origin = Cause.SLOW_STEPS, Origin.ENGINE
            reason = (
                f"On like requests, the {'base' if better else 'candidate'}'s {slowdown}: a slower GPU, "
                "one that is shared, or a setting that adds work to every step."
            )
        return replace(
            result,
            cause=cause,
            origin=origin,
            origin_reason=reason,
            metric=moved[0].metric if moved else None,
            replicas=attribution.replicas_behind(moved[0], self.base, self.candidate) if moved else (),
        )


def remedies_for(cause: Cause | None, side: Side, metric: Metric) -> tuple[Remedy, ...]:
    """With their predicted gains in the tail of `metric`."""
    if cause is None or side.analysis is None:
        return ()
    return remedies([cause], side.analysis.shards, replace(side.options, metric=metric), side.traffic)


def _opening_burst(base: Side, candidate: Side) -> int:
    """A closed loop's clients all start at once. That is one event, which no run can show to be chance."""
    clients = max(side.figures.clients or np.inf for side in (base, candidate))
    if not 1 < clients <= min(len(base.traffic), len(candidate.traffic)) / MIN_REPEATS:
        return 0
    first = np.sort(candidate.traffic.arrival)[: int(clients)]
    gradual = np.ptp(first) > np.median(np.nan_to_num(candidate.traffic.e2e)) / 2  # a ramp, or after --warmup
    return 0 if gradual else int(clients)


def _after_first(side: Side, requests: int) -> Side:
    if not requests:
        return side
    later = np.ones(len(side.traffic), dtype=np.bool_)
    later[np.argsort(side.traffic.arrival, kind="stable")[:requests]] = False
    return replace(side.within(later), analysis=side.analysis)


def _mean_e2e(side: Side) -> Mean | None:
    ms = side.traffic.metric_ms(Metric.E2E)
    block = side.block[~np.isnan(ms)]
    return Mean.of(np.bincount(block, known(ms)).astype(np.float64), np.bincount(block))
