"""From rows to a diagnosis, with whatever they hold: every span, a sample of them, or only scrapes."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.joins.owners import unmatched_warning
from taillens_data.tables import Boundary
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Summary
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.analysis import Analysis, analysis_of, model_warnings
from taillens_diagnosis.measure.selection import Selection, arriving
from taillens_diagnosis.measure.summary import summarize
from taillens_diagnosis.scrapes.diagnose import diagnose_scrapes
from taillens_diagnosis.scrapes.history import SIGNALS
from taillens_diagnosis.scrapes.sampled import with_partial_evidence
from taillens_diagnosis.scrapes.sampling import sampling_of
from taillens_diagnosis.scrapes.selection import Scrapes, select_scrapes
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.table.ledger import LedgerGoneError

_EXAMPLES = 500  # requests, whose ids and attributes are read


def diagnose(dataset: Dataset, options: AnalysisOptions) -> Diagnosis:
    return of_scrapes_alone(dataset, options) or analyze(dataset, options).diagnosis


def analyze(dataset: Dataset, options: AnalysisOptions) -> Analysis:
    """Of a window that has requests."""
    done = of_requests(dataset, options)
    if _lacks_models(done.diagnosis):
        done = _with_other_evidence(done, dataset, options)
    sole = _sole_replica(done.selection)
    if sole is not None and (warning := unmatched_warning(done.selection.rows.samples, sole)):
        done = replace(done, diagnosis=replace(done.diagnosis, warnings=(*done.diagnosis.warnings, warning)))
    return done


def of_requests(dataset: Dataset, options: AnalysisOptions) -> Analysis:
    """What the ledger says by itself."""

    def attempt() -> Analysis:
        found, selection = summary(dataset, options)
        return analysis_of(dataset.ledger(selection, options), found, options)

    try:
        return attempt()
    except LedgerGoneError:
        dataset.discard_ledger()
        return attempt()


def summary(dataset: Dataset, options: AnalysisOptions) -> tuple[Summary, Selection]:
    """The figures that need no model of the engine."""
    selection = dataset.select(options)
    return summarize(selection, options, dataset.gaps(selection, options)), selection


def _with_other_evidence(done: Analysis, dataset: Dataset, options: AnalysisOptions) -> Analysis:
    selection = done.selection
    scrapes, examples = _scrapes_beside(dataset, selection, options), _examples(dataset, selection.traffic)
    engines = Window(model=options.window.model, replica=options.window.replica)
    scope = replace(selection.scope, window=engines, length_class=None)
    reported = selection.everything.take(scope.selects(selection.everything))
    sampling = sampling_of(reported, examples, scrapes, options.sample_rate)
    if sampling and any(each.fit_error is not None for each in done.diagnosis.replicas):
        # A replica with few spans cannot show by itself that they are a sample.
        done = of_requests(dataset, replace(options, sampled=True))
    found = done.diagnosis
    if sampling:  # which is why no replica has a model, and gets a warning of its own
        needless = set(model_warnings(done.shards))
        found = replace(found, warnings=tuple(each for each in found.warnings if each not in needless))
    found = with_partial_evidence(found, selection, examples, scrapes, sampling, options)
    return replace(done, diagnosis=found)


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
    return diagnose_scrapes(scrapes, dataset.rows, options) if scrapes else None


def _lacks_models(found: Diagnosis) -> bool:
    """For most of the requests."""
    unmodelled = sum(each.requests for each in found.replicas if each.fit_error is None)
    return 2 * unmodelled > sum(each.requests for each in found.replicas)


def _scrapes_beside(dataset: Dataset, selection: Selection, options: AnalysisOptions) -> Scrapes | None:
    """Of the same time, and of the replicas that the spans come from if the scrapes name any of them."""
    period = selection.period
    if period.start_ns is None:
        return None
    window = Window(period.start_ns, period.end_ns, replica=options.window.replica)
    samples = dataset.samples(SIGNALS)
    if (sole := _sole_replica(selection)) is not None:  # or other engines' requests would count as unsampled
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


def _sole_replica(selection: Selection) -> str | None:
    replicas = selection.everything.rows_by_replica
    return next(iter(replicas)) if selection.boundary is Boundary.SERVER and len(replicas) == 1 else None


def _examples(dataset: Dataset, traffic: Traffic) -> Traffic:
    some = traffic.take(np.arange(0, len(traffic), len(traffic) // _EXAMPLES + 1))
    if not some.slim:
        return some
    return Traffic.of(dataset.requests_at(some.table["arrival_ns"].drop_null().to_pylist()))
