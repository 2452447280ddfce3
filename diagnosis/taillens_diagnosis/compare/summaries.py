"""What means and stated percentiles add to a comparison. By themselves they say nothing of chance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import log, log1p

from taillens_diagnosis.compare import attainment
from taillens_diagnosis.compare.attribution import origin_of
from taillens_diagnosis.compare.histograms import change_of, strongest_first
from taillens_diagnosis.compare.outcomes import of_ratio
from taillens_diagnosis.compare.percentiles import speed_drift
from taillens_diagnosis.compare.results import Comparison, HistogramChange, Outcome, Verdict
from taillens_diagnosis.compare.side import AnySide
from taillens_diagnosis.compare.verdict import THROUGHPUT, Change, Decision, Differences
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN, MIN_IN_TAIL, SAME

_FIGURES = {"mean": None, "p50": 50, "p90": 90, "p95": 95, "p99": 99}
_NO_CHANCE = (
    "A side is only a summary, so nothing is tested against chance, and only means and medians decide. "
    "Save each request's times for a sharper answer, and for the cause."
)


@dataclass(frozen=True)
class Noise:
    margins: Mapping[str, float]  # for each latency: how far chance can move the log of its median
    requests: int  # in all the cells that show this


class OfSummaries:
    def __init__(self, base: AnySide, candidate: AnySide, min_effect: float, noise: Noise | None) -> None:
        self.base, self.candidate, self.min_effect, self.noise = base, candidate, min_effect, noise
        self.figures = tuple(self._figures())

    def added_to(self, found: Differences) -> Differences:
        base, candidate, slo = self.base, self.candidate, self.candidate.options.slo
        changes = [change_of(each) for each in strongest_first(self.figures)]
        old, new = (side.figures.output_tokens_per_request for side in (base, candidate))
        if old and new and old > SAME * new:
            shorter = f"the mean answer shrank from {old:,.0f} to {new:,.0f} tokens"
            found = replace(found, shorter_answers=shorter)
        met = attainment.of_summaries(base, candidate, slo, self.min_effect) if slo else None
        found = replace(found, changes=changes, attainment=met)
        if self.noise:
            return replace(found, requests=self.noise.requests)
        if found.requests >= MIN_FOR_MEDIAN:
            changes += throughput_change(base, candidate, self.min_effect)
        return replace(found, changes=changes, chance_known=False)

    def explained(self, result: Comparison, found: Differences, decision: Decision) -> Comparison:
        warnings = result.warnings if self.noise else (_NO_CHANCE, *result.warnings)
        result = replace(result, histograms=self.figures, warnings=warnings)
        if decision.verdict in (Verdict.NO_CHANGE, Verdict.INCONCLUSIVE):
            return result
        origin, reason = origin_of(None, decision.verdict is Verdict.IMPROVEMENT, found.conditions)
        metric = decision.moved[0].metric if decision.moved else None
        return replace(result, metric=metric, origin=origin, origin_reason=reason)

    def _figures(self) -> Iterator[HistogramChange]:
        before, after = self.base.summary, self.candidate.summary
        requests = min(before.completed or 0, after.completed or 0)
        for latency in ("ttft", "tpot", "itl", "e2e"):
            for name, percentile in _FIGURES.items():
                old, new = (side.latencies_ms.get(latency, {}).get(name) for side in (before, after))
                central = percentile in (None, 50)
                enough = central or requests * (1 - (percentile or 0) / 100) >= MIN_IN_TAIL
                if old and new and (percentile == 50 if self.noise else enough):
                    outcome = self._outcome(latency, new / old, central and requests >= MIN_FOR_MEDIAN)
                    yield HistogramChange(latency, percentile, Bounds(old, old), Bounds(new, new), outcome)

    def _outcome(self, latency: str, ratio: float, steady: bool) -> Outcome:
        """A high percentile is not `steady`: one burst can set it."""
        if self.noise:
            margin = self.noise.margins[latency] + speed_drift(self.min_effect)
            return of_ratio(ratio, margin, self.min_effect)
        outcome = of_ratio(ratio, 0, self.min_effect)
        return outcome if steady or outcome is Outcome.SAME else Outcome.UNPROVEN


def throughput_change(
    base: AnySide, candidate: AnySide, min_effect: float, of_mean_e2e: Outcome | None = None
) -> Iterator[Change]:
    """With the same clients it is a result, and stands for E2E: each waits for one answer after another."""
    before, after, clients = base.figures.throughput, candidate.figures.throughput, base.figures.clients
    if not (before and after and clients and clients == candidate.figures.clients):
        return
    old, new = before.requests_per_s, after.requests_per_s
    if not (old and new) or abs(log(new / old)) <= log1p(min_effect) or of_mean_e2e is Outcome.SAME:
        return
    verb, outcome = ("rose", Outcome.BETTER) if new > old else ("fell", Outcome.WORSE)
    text = f"throughput {verb} from {old:,.3g} to {new:,.3g} requests/s ({new / old - 1:+.0%})"
    proven = of_mean_e2e in (None, outcome)
    yield Change(THROUGHPUT, text, Metric.E2E, old / new - 1, outcome if proven else Outcome.UNPROVEN)
