"""Completes a diagnosis whose requests got no model, such as a sample, with what scrapes or peers show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.partial_results import Sampling, SamplingKind
from taillens_diagnosis.core.results import Diagnosis, Evidence, Finding, Fleet, Split, Throughput
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.findings.headline import MATERIAL
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.findings.sentences import sentence
from taillens_diagnosis.fit.checks import RECORD_ALL
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.scrapes import figures, incidents
from taillens_diagnosis.scrapes.diagnose import warnings_of
from taillens_diagnosis.scrapes.headline import finding
from taillens_diagnosis.scrapes.load import ratio
from taillens_diagnosis.scrapes.sampled_peers import Odd, odd_replicas
from taillens_diagnosis.scrapes.selection import Scrapes

_SCRAPE = "Add the engines' /metrics for the same time (--prometheus): they count every request."
_ENOUGH = 1000  # requests, for a sample to hold ten of the slowest 1%
_OF_THE_SCRAPES = ("requests", "load_share", "slower", "fault", "fault_share", "mean_ttft_ms", "mean_itl_ms")
_BASES = {
    "stated": "as you stated",
    "counters": "by the engines' counters",
    "spans": "as they say themselves",
    "trace ids": "by their trace ids",
}


def with_partial_evidence(
    found: Diagnosis,
    selection: Selection,
    examples: Traffic,
    scrapes: Scrapes | None,
    sampling: Sampling | None,
    options: AnalysisOptions,
) -> Diagnosis:
    """Without `sampling` every request is there, but unfit for a model, and only a fault is added."""
    before = found.finding
    if scrapes:
        listed = incidents.incidents(scrapes)
        seen = finding(scrapes, listed, options.slo if sampling else None)
        if not (sampling or seen.fault):
            return found
        found = replace(
            found,
            finding=replace(seen, record_next=RECORD_ALL if sampling else before.record_next),
            tail=found.tail and _with_losses(found.tail, selection.traffic, scrapes),
            incidents=listed,
            fleet=_with_scraped_rows(found.fleet, incidents.fleet(scrapes, listed)),
            scraped=figures.scraped(scrapes, options.slo),
            warnings=(*found.warnings, *warnings_of(scrapes, options)),
        )
    if sampling:
        found = _of_a_sample(found, selection, examples, scrapes, sampling, options)
    if before.fault:  # seen at a gateway
        return replace(found, finding=replace(before, evidence=found.finding.evidence))
    cause, several = found.finding.cause, found.fleet is not None
    conditions = {"engine": next(iter(selection.traffic.tally("engine")), ""), **found.conditions}
    return replace(found, remedies=unpredicted(cause, conditions, several) if found.finding.fault else ())


def _of_a_sample(
    found: Diagnosis,
    selection: Selection,
    examples: Traffic,
    scrapes: Scrapes | None,
    sampling: Sampling,
    options: AnalysisOptions,
) -> Diagnosis:
    said = found.finding if scrapes else _from_phases(found)
    if said.cause is Cause.UNEXPLAINED and sampling.kind is SamplingKind.HEAD:
        odd = odd_replicas(selection.traffic, examples)
        said, found = _of_odd_replicas(odd) or said, replace(found, fleet=_with_faults(found.fleet, odd))
    whole = not (options.window.where or options.length_class)
    throughput = (scrapes and whole and figures.throughput(scrapes)) or _scaled(found.throughput, sampling)
    found = replace(found, finding=replace(said, evidence=Evidence.SAMPLED), throughput=throughput)
    if sampling.kind is SamplingKind.TAIL:  # its attainment says how it was sampled; the histograms bound it
        rows = tuple(replace(row, attainment=None) for row in found.fleet.rows) if found.fleet else ()
        found = replace(found, goodput=None, fleet=found.fleet and replace(found.fleet, rows=rows))
    elif goodput := found.goodput:
        per_s = throughput.requests_per_s * goodput.attainment if throughput else None
        found = replace(found, goodput=replace(goodput, requests_per_s=per_s))
    return replace(found, sampling=sampling, warnings=(*_warnings(found, sampling), *found.warnings))


def _from_phases(found: Diagnosis) -> Finding:
    """A sample's phases say where the time went. Why is in the requests that it lacks."""
    said, tail = replace(found.finding, record_next=_SCRAPE), found.tail
    completed = found.requests.completed or 0
    if said.fault:
        return said
    if said.cause is not Cause.UNEXPLAINED and completed < _ENOUGH:
        text = f"{said.text} But a sample of {count(completed, 'request')} can miss a fault."
        return replace(said, text=text, cause=Cause.UNEXPLAINED)
    if tail and (queue := tail.phases_ms.get("queue") or 0) >= MATERIAL * tail.mean_ms:
        why = "a cap, a full KV cache and overload look alike in a sample"
        return replace(said, text=f"{said.text} They waited {duration(queue)} in the queue: {why}.")
    return said


def _of_odd_replicas(odd: Sequence[Odd]) -> Finding | None:
    if not odd:
        return None
    worst = odd[0]
    text = sentence(f"{NAMES[worst.cause]}: on replica {worst.replica}, {worst.evidence}")
    replicas = tuple(each.replica for each in odd if each.cause is worst.cause)
    return Finding(text, worst.cause, True, Evidence.SAMPLED, _SCRAPE, Metric.TPOT, replicas)


def _with_faults(fleet: Fleet | None, odd: Sequence[Odd]) -> Fleet | None:
    rows = {row.replica: row for row in fleet.rows} if fleet else {}
    # The rows may be the scrapes', which can name the replicas differently.
    if not (odd := [each for each in odd if each.replica in rows]):
        return fleet
    for each in odd:
        slower = each.times if each.cause is Cause.SLOW_STEPS else None
        rows[each.replica] = replace(
            rows[each.replica], fault=each.cause, slower=slower, fault_share=1 - 1 / each.times
        )
    # The heat map's rows would no longer be in this order, and it knows nothing of these faults.
    return Fleet(tuple(sorted(rows.values(), key=lambda row: -row.fault_share)), None)


def _with_scraped_rows(spans: Fleet | None, scraped: Fleet | None) -> Fleet | None:
    """The faults and the load are the scrapes', and the percentiles the spans'."""
    if not scraped:
        return spans
    own = {row.replica: row for row in spans.rows} if spans else {}
    rows = [
        replace(seen, **{key: getattr(row, key) for key in _OF_THE_SCRAPES})
        if (seen := own.get(row.replica))
        else row
        for row in scraped.rows
    ]
    return replace(scraped, rows=tuple(rows))


def _with_losses(tail: Split, traffic: Traffic, scrapes: Scrapes) -> Split:
    """A tail request lost to each cause the share of its time that all requests on its replica then did."""
    slow = traffic.take(traffic.metric_ms(tail.metric) >= tail.value_ms)
    ms, lost = slow.metric_ms(tail.metric), dict[Cause, float]()
    start = floats(slow.table["arrival_ns"]) + (slow.ttft if tail.metric is Metric.TPOT else 0)
    end = floats(slow.table["arrival_ns"]) + (slow.ttft if tail.metric is Metric.TTFT else slow.e2e)
    for loss in incidents.faults(scrapes):
        load = loss.load
        own = slow.where("replica", load.history.replica) | (len(scrapes.loads) == 1)
        lost_s, spent_s = (
            load.history.total_at(each, end) - load.history.total_at(each, start)
            for each in (loss.lost_s, load.spent_s)
        )
        share = np.minimum(ratio(lost_s, spent_s), 1)
        lost[loss.cause] = lost.get(loss.cause, 0) + float(np.nansum(share * ms * own)) / len(slow)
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


def _warnings(found: Diagnosis, sampling: Sampling) -> Iterator[str]:
    size = (
        f" of about {sampling.rate * 100:.2g}% of the requests, {_BASES[sampling.basis]}"
        if sampling.rate
        else ""
    )
    whole = (
        "Throughput is that of all requests" if found.throughput else "Give --sample-rate for the throughput"
    )
    yield (
        f"The spans are a sample{size}. Counts and latencies are of the sample, and nobody is named as a "
        f"culprit. {whole}."
    )
    if sampling.kind is SamplingKind.UNKNOWN:
        yield "If the sampler prefers slow requests (tail sampling), percentiles and attainment are biased."
    if sampling.kind is SamplingKind.TAIL:
        histograms = found.scraped.histograms if found.scraped else {}
        bounds = [
            f"{kind.upper()} {figures.bounds_text(own.p99)}"
            for kind in Metric
            if (own := histograms.get(f"{kind}_ms")) and own.p99
        ]
        true = f" By the histograms, the P99 of all requests is: {'; '.join(bounds)}." if bounds else ""
        yield (
            "The sample keeps slow requests more often (tail sampling), so its percentiles are too high, "
            f"and only the metrics judge the SLO.{true}"
        )
