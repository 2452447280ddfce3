"""What scrapes and peers add to requests that got no model of their engine, such as a sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.tables import Boundary
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.partial_results import Sampling, SamplingKind
from taillens_diagnosis.core.results import Evidence, Finding, Split, Summary, Throughput
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MATERIAL
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.findings.losses import Lead, Losses
from taillens_diagnosis.fit.checks import RECORD_ALL
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.diagnose import warnings_of
from taillens_diagnosis.scrapes.history import SIGNALS, ratio
from taillens_diagnosis.scrapes.losses import scrape_losses
from taillens_diagnosis.scrapes.sampled_peers import Outlier, outliers
from taillens_diagnosis.scrapes.sampling import sampling_of
from taillens_diagnosis.scrapes.selection import Scrapes, select_scrapes
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.table.ledger import Ledger, among

_SCRAPE = "Add the engines' /metrics for the same time (--prometheus): they count every request."
_EXAMPLES = 500  # requests, whose ids and attributes are read
_ENOUGH = 1000  # requests, for a sample to hold ten of the slowest 1%
_BASES = {
    "stated": "as you stated",
    "counters": "by the engines' counters",
    "spans": "as they say themselves",
    "trace ids": "by their trace ids",
}


@dataclass(frozen=True)
class OtherEvidence:
    """Without `sampling` every request is there, and `scrapes` are given only if they show a fault."""

    traffic: Traffic  # the selected requests
    options: AnalysisOptions
    sampling: Sampling | None = None
    scrapes: Scrapes | None = None
    examples: Traffic | None = None  # some of the requests, with their attributes
    unmodelled: str | None = None  # why they have no model

    @property
    def favours_slow(self) -> bool:
        return self.sampling is not None and self.sampling.kind is SamplingKind.TAIL

    def losses(self, of_spans: Losses) -> Losses:
        found = of_spans
        if self.scrapes:
            found = scrape_losses(self.scrapes, self.options.slo)
            found = found if found.rows else replace(found, rows=of_spans.rows, cells=of_spans.cells)
            if not self.sampling:
                found = replace(
                    found, attainment=of_spans.attainment, days=of_spans.days, misses=of_spans.misses
                )
            if (found.lead.found if found.lead else found.otherwise(True)).cause is not Cause.UNEXPLAINED:
                return found
        fair = self.sampling and self.sampling.kind is SamplingKind.HEAD
        return _with_outliers(found, outliers(self.traffic, self.examples)) if fair else found

    def summary(self, found: Summary) -> Summary:
        """Its throughput and goodput become those of all the requests."""
        scrapes, sampling, options = self.scrapes, self.sampling, self.options
        if scrapes:
            warnings = (*found.warnings, *warnings_of(scrapes, options))
            found = replace(found, tail=_with_faults(found.tail, self.traffic, scrapes), warnings=warnings)
        if not sampling:
            return found
        whole = not (options.window.where or options.length_class)
        counted = figures.throughput(scrapes) if scrapes and whole else None
        throughput = counted or _scaled(found.throughput, sampling)
        # The attainment of a sample of slow requests says how it was sampled. The histograms bound it.
        goodput = None if self.favours_slow else found.goodput
        if goodput:
            per_s = throughput.requests_per_s * goodput.attainment if throughput else None
            goodput = replace(goodput, requests_per_s=per_s)
        warnings = (*_warnings(sampling, scrapes, throughput is not None), *found.warnings)
        return replace(found, throughput=throughput, goodput=goodput, warnings=warnings)

    def qualified(self, found: Finding, summary: Summary) -> Finding:
        """A sample shows in which phase the time went, but not why: that takes the other requests."""
        if not self.sampling:
            return replace(found, record_next=self.unmodelled) if self.scrapes else found
        found = replace(found, evidence=Evidence.SAMPLED, record_next=RECORD_ALL if self.scrapes else _SCRAPE)
        if found.fault or self.scrapes:
            return found
        if found.cause is not Cause.UNEXPLAINED and (completed := summary.requests.completed or 0) < _ENOUGH:
            text = f"{found.text} But a sample of {count(completed, 'request')} can miss a fault."
            return replace(found, text=text, cause=Cause.UNEXPLAINED)
        if (queue := summary.tail.phases_ms.get("queue") or 0) >= MATERIAL * summary.tail.mean_ms:
            why = "a cap, a full KV cache and overload look alike in a sample"
            return replace(found, text=f"{found.text} They waited {duration(queue)} in the queue: {why}.")
        return found


def other_evidence(dataset: Dataset, ledger: Ledger, options: AnalysisOptions) -> OtherEvidence:
    """It is looked for only if most of the selected requests have no model."""
    selection, unmodelled = ledger.selection, {e.key: e.unmodelled for e in ledger.fits if e.unmodelled}
    query = f"SELECT count(*), min(fit) FROM requests WHERE {among(unmodelled)}" if unmodelled else None
    [(requests, first)] = ledger.sql(query) if query else [(0, 0)]
    if 2 * requests <= len(selection.traffic):
        return OtherEvidence(selection.traffic, options)
    scrapes, selected = _scrapes_beside(dataset, selection, options), len(selection.traffic)
    examples = ledger.with_ids(selection.traffic.take(np.arange(0, selected, selected // _EXAMPLES + 1)))
    engines = Window(model=options.window.model, replica=options.window.replica)
    scope = replace(selection.scope, window=engines, length_class=None)
    reported = selection.everything.take(scope.selects(selection.everything))
    sampling = sampling_of(reported, examples, scrapes, options.sample_rate)
    if scrapes and not sampling and not ((lead := scrape_losses(scrapes, None).lead) and lead.found.fault):
        scrapes = None
    return OtherEvidence(selection.traffic, options, sampling, scrapes, examples, unmodelled[first])


def _scrapes_beside(dataset: Dataset, selection: Selection, options: AnalysisOptions) -> Scrapes | None:
    """Of the same time, and of the replicas that the spans come from if the scrapes name any of them."""
    period = selection.period
    if period.start_ns is None:
        return None
    window = Window(period.start_ns, period.end_ns, replica=options.window.replica)
    samples = dataset.samples(SIGNALS)
    # Other engines' requests would count as unsampled. A prefill pool's are the same requests.
    split = selection.traffic.table["transfer_ns"].null_count < len(selection.traffic)
    if (sole := sole_replica(selection)) is not None and not split:
        samples = samples.filter(pc.field("replica") == sole)
    try:
        found = select_scrapes(samples, replace(options, window=window, warmup_s=0))
    except NoDataError:
        return None
    if found is None or found.single:
        return None
    traced, models = selection.traffic.tally("replica"), selection.traffic.tally("model")
    own = [each for each in found.loads if each.history.replica in traced]
    peers = {each.history.model for each in own} or ({*models, None} if models else set())
    # A replica that the sample happened to miss still counts, but not another model's.
    loads = [each for each in found.loads if each.history.model in peers]
    return replace(found, loads=loads or found.loads)


def sole_replica(selection: Selection) -> str | None:
    replicas = selection.everything.rows_by_replica
    return next(iter(replicas)) if selection.boundary is Boundary.SERVER and len(replicas) == 1 else None


def _with_outliers(losses: Losses, found: Sequence[Outlier]) -> Losses:
    if not found:
        return losses
    worst, rows = found[0], {row.replica: row for row in losses.rows}
    text = f"{NAMES[worst.cause]}: on replica {worst.replica}, {worst.evidence}"
    replicas = tuple(each.replica for each in found if each.cause is worst.cause)
    lead = Finding(text, worst.cause, True, Evidence.SAMPLED, None, Metric.TPOT, replicas)
    # The rows may be the scrapes', which can name the replicas differently.
    for each in (each for each in found if each.replica in rows):
        slower = each.times if each.cause is Cause.SLOW_STEPS else None
        rows[each.replica] = replace(
            rows[each.replica], fault=each.cause, slower=slower, fault_share=1 - 1 / each.times
        )
    # A sample does not say when, so there is no heat map.
    return replace(losses, leads=[Lead(lead, 0.0)], rows=list(rows.values()), cells=lambda _: {})


def _with_faults(tail: Split, traffic: Traffic, scrapes: Scrapes) -> Split:
    """A tail request lost to each cause the share of its time that all requests on its replica then did."""
    slow = traffic.take(traffic.metric_ms(tail.metric) >= tail.value_ms)
    ms, lost = slow.metric_ms(tail.metric), dict[Cause, float]()
    start = floats(slow.table["arrival_ns"]) + (slow.ttft if tail.metric is Metric.TPOT else 0)
    end = floats(slow.table["arrival_ns"]) + (slow.ttft if tail.metric is Metric.TTFT else slow.e2e)
    for delay in scrapes.faults:
        history = delay.load.history
        own = slow.where("replica", history.replica) | (len(scrapes.loads) == 1)
        lost_s, spent_s = (
            history.total_at(each, end) - history.total_at(each, start)
            for each in (delay.lost_s, delay.load.spent_s)
        )
        share = np.minimum(ratio(lost_s, spent_s), 1)
        lost[delay.cause] = lost.get(delay.cause, 0) + float(np.nansum(share * ms * own)) / len(slow)
    causes, left = dict(tail.causes_ms), tail.causes_ms.get(Cause.UNEXPLAINED, 0)
    scale = min(left / (sum(lost.values()) or 1), 1)
    for cause, each in lost.items():
        causes[cause] = causes.get(cause, 0) + each * scale
    return replace(tail, causes_ms=causes | {Cause.UNEXPLAINED: max(left - scale * sum(lost.values()), 0)})


def _scaled(seen: Throughput | None, sampling: Sampling) -> Throughput | None:
    if not (seen and sampling.rate):
        return None
    fair = sampling.kind is not SamplingKind.TAIL  # slow requests have more tokens
    tokens = (
        each / sampling.rate if each and fair else None
        for each in (seen.output_tokens_per_s, seen.all_tokens_per_s)
    )
    return Throughput(seen.requests_per_s / sampling.rate, *tokens)


def _warnings(sampling: Sampling, scrapes: Scrapes | None, has_throughput: bool) -> Iterator[str]:
    rate = sampling.rate
    size = f" of about {rate * 100:.2g}% of the requests, {_BASES[sampling.basis]}" if rate else ""
    whole = (
        "Throughput is that of all requests" if has_throughput else "Give --sample-rate for the throughput"
    )
    yield (
        f"The spans are a sample{size}. Counts and latencies are of the sample, and nobody is named as a "
        f"culprit. {whole}."
    )
    if sampling.kind is SamplingKind.UNKNOWN:
        yield "If the sampler prefers slow requests (tail sampling), percentiles and attainment are biased."
    if sampling.kind is SamplingKind.TAIL:
        bounds = figures.p99s_text(scrapes) if scrapes else ""
        true = f" By the histograms, the P99 of all requests is: {bounds}." if bounds else ""
        yield (
            "The sample keeps slow requests more often (tail sampling), so its percentiles are too high, "
            f"and only the metrics judge the SLO.{true}"
        )
