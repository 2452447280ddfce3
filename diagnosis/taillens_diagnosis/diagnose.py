"""From rows to a diagnosis, with whatever they hold: every span, a sample of them, or only scrapes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np

from taillens_data.errors import NoDataError
from taillens_data.joins.owners import unmatched_warning
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.partial_results import SamplingKind
from taillens_diagnosis.core.results import Diagnosis, Evidence, Finding, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MATERIAL
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings import impact
from taillens_diagnosis.findings.analysis import Analysis, change_warnings, mean_causes, model_warnings
from taillens_diagnosis.findings.culprits import culprit_groups
from taillens_diagnosis.findings.fleet import fleet
from taillens_diagnosis.findings.headline import finding
from taillens_diagnosis.findings.incidents import MOST_INCIDENTS
from taillens_diagnosis.findings.length_classes import length_classes
from taillens_diagnosis.findings.losses import Losses
from taillens_diagnosis.findings.mixed_batches import MOST_BATCHES, mixed_batches
from taillens_diagnosis.findings.outside import with_outside
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.findings.review import review
from taillens_diagnosis.findings.shard import baseline_of, most_affected, shard_results, with_cases
from taillens_diagnosis.findings.span_losses import span_losses
from taillens_diagnosis.findings.tails import Spans
from taillens_diagnosis.findings.tenants import tenants
from taillens_diagnosis.findings.traffic_shape import with_traffic_shape
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.selection import Selection, arriving, no_such_attribute
from taillens_diagnosis.measure.summary import summarize
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.diagnose import diagnose_scrapes
from taillens_diagnosis.scrapes.model.baseline import ScrapedBaseline, scraped_baseline
from taillens_diagnosis.scrapes.model.uses import with_gains
from taillens_diagnosis.scrapes.other_evidence import OtherEvidence, other_evidence, sole_replica
from taillens_diagnosis.scrapes.selection import Scrapes, select_scrapes
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.table.ledger import Ledger, LedgerGoneError
from taillens_diagnosis.whatif.baseline import Baseline


def diagnose(dataset: Dataset, options: AnalysisOptions) -> Diagnosis:
    return of_scrapes_alone(dataset, options) or analyze(dataset, options).diagnosis


def analyze(dataset: Dataset, options: AnalysisOptions) -> Analysis:
    """Of a window that has requests."""
    try:
        return _analysis(dataset, options)
    except LedgerGoneError:
        dataset.discard_ledger()
        return _analysis(dataset, options)


def summary(dataset: Dataset, options: AnalysisOptions) -> tuple[Summary, Selection]:
    """The figures that need no model of the engine."""
    selection = dataset.select(options)
    return summarize(selection, options, dataset.gaps(selection, options)), selection


def scrapes_alone(dataset: Dataset, options: AnalysisOptions) -> Scrapes | None:
    """None if any request arrived in the window, or no engine was scraped."""
    if dataset.is_large:
        return None
    rows, window = dataset.rows, options.window
    if not rows.samples.num_rows:
        return None
    if rows.requests.num_rows:
        traffic = Traffic.of(rows.requests)
        if np.isnan(traffic.arrival).all() or arriving(traffic, window.since_ns, window.until_ns).any():
            return None
    try:
        return select_scrapes(rows.samples, options)
    except NoDataError:
        if rows.requests.num_rows:  # the error about those says more
            return None
        raise


def of_scrapes_alone(dataset: Dataset, options: AnalysisOptions) -> Diagnosis | None:
    scrapes = scrapes_alone(dataset, options)
    if not scrapes:
        return None
    found = diagnose_scrapes(scrapes, dataset.rows, options)
    return with_gains(found, partial(scraped_baseline, scrapes, dataset, options), options)


def baseline(dataset: Dataset, options: AnalysisOptions, analysis: Analysis | None = None) -> Baseline:
    """To predict with: from every span, or else from the scrapes. An `analysis` at hand saves its fit."""
    if not analysis and (scrapes := scrapes_alone(dataset, options)):
        return scraped_baseline(scrapes, dataset, options)
    analysis = analysis or analyze(dataset, options)
    return analysis.scraped() if analysis.scraped else baseline_of(analysis.shards)


def _beside_sample(other: OtherEvidence, dataset: Dataset) -> Callable[[], ScrapedBaseline] | None:
    if not (other.sampling and other.scrapes):
        return None
    sample = other.traffic if other.sampling.kind is SamplingKind.HEAD else None
    return cache(partial(scraped_baseline, other.scrapes, dataset, other.options, sample))


def _analysis(dataset: Dataset, options: AnalysisOptions) -> Analysis:
    measured, selection = summary(dataset, options)
    ledger = dataset.ledger(selection, options)
    other = other_evidence(dataset, ledger, options)
    if other.sampling and not all(fit.unmodelled for fit in ledger.fits):
        # A replica with few spans cannot show by itself that they are a sample, and so got a false model.
        options = replace(options, sampled=True)
        ledger = dataset.ledger(selection, options)
    spans = _spans(ledger, measured, options)
    measured, losses = other.summary(spans.summary), other.losses(span_losses(spans))
    reviewed = review(losses, measured.period, options)
    found = other.qualified(finding(measured, losses, options.slo, reviewed.trend), measured)
    found = with_traffic_shape(found, selection.traffic, options.percentile)
    about = replace(options, metric=found.metric if found.fault else options.metric)
    causes, shards = _causes_to_remedy(spans, found), list(spans.shards)
    if causes:
        main = most_affected(shards, found.cause, about.metric)
        shards = with_cases(ledger, shards, spans.levels, options, main)
    diagnosis = Diagnosis(
        **vars(measured),
        **reviewed._asdict(),
        finding=found,
        remedies=(),
        long_prompt_tokens=selection.scope.long_prompt_tokens,
        long_output_tokens=selection.scope.long_output_tokens,
        replicas=tuple(shard.model for shard in shards),
        incidents=losses.incidents,
        sampling=other.sampling,
        scraped=figures.scraped(other.scrapes, options.slo) if other.scrapes else None,
    )
    scraped = _beside_sample(other, dataset)
    if not options.brief:
        with ThreadPoolExecutor(1) as beside:  # the replays of the remedies run while the ledger is queried
            advice = beside.submit(remedies, causes, shards, about, selection.traffic)
            group_by, by_tenant = tenants(
                ledger, shards, options, None if other.sampling else reviewed.error_budget
            )
            batches, culprits = mixed_batches(ledger), culprit_groups(ledger)
        diagnosis = replace(diagnosis, remedies=advice.result())
        diagnosis = with_gains(diagnosis, scraped, options) if scraped else diagnosis
        diagnosis = replace(
            diagnosis,
            remedies=with_outside(measured, found, diagnosis.remedies),
            mixed_batches=batches,
            culprits=culprits,
            group_by=group_by,
            tenants=by_tenant,
            classes=length_classes(ledger),  # only now: like the remedies, it copies every latency
            fleet=fleet(
                losses, measured.period, selection.traffic, None if other.favours_slow else options.slo
            ),
        )
    diagnosis = replace(diagnosis, warnings=tuple(_warnings(diagnosis, spans, losses)))
    return Analysis(options, diagnosis, ledger, tuple(shards), scraped)


def _spans(ledger: Ledger, measured: Summary, options: AnalysisOptions) -> Spans:
    levels = {each: found for each in Metric if (found := impact.levels(ledger, each, options.percentile))}
    shards, metric = shard_results(ledger, levels), options.metric
    tail = replace(measured.tail, causes_ms=mean_causes(shard.tail[metric] for shard in shards))
    typical = replace(measured.typical, causes_ms=mean_causes(shard.typical[metric] for shard in shards))
    return Spans(options, replace(measured, tail=tail, typical=typical), ledger, levels, shards)


def _causes_to_remedy(spans: Spans, found: Finding) -> list[Cause]:
    """The finding's, and its tail's other faults."""
    if not spans.options.predicts or (found.evidence is Evidence.SAMPLED and not found.fault):
        return []
    led = next((each for each in spans.run_tails if each.metric is found.metric), spans.run_tails[0]).group
    others = sorted((cause for cause in FAULTS if led.share(cause) >= MATERIAL), key=led.share, reverse=True)
    return list(dict.fromkeys([found.cause, *others]))


def _warnings(found: Diagnosis, spans: Spans, losses: Losses) -> Iterator[str]:
    selection, group_by = spans.ledger.selection, spans.options.group_by
    yield from found.warnings
    if not found.sampling:  # whose own warning says why no replica has a model
        yield from model_warnings(spans.shards)
    yield from change_warnings(spans.shards)
    if len(found.mixed_batches) == MOST_BATCHES:
        yield f"Only the {MOST_BATCHES:,} worst mixed batches are listed."
    if group_by and not found.group_by:
        yield no_such_attribute(selection.traffic, group_by)
    if len(found.incidents) == MOST_INCIDENTS:
        yield f"Only the {MOST_INCIDENTS:,} worst incidents are listed."
    if losses.doubt and losses.lead:
        yield losses.doubt
    sole = sole_replica(selection)
    if sole is not None and (unmatched := unmatched_warning(selection.rows.samples, sole)):
        yield unmatched
