"""The remedies and the level of load that a baseline from scrapes gives."""

from collections.abc import Callable
from dataclasses import replace

from taillens_data.errors import NoDataError
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.findings.remedies import predicted
from taillens_diagnosis.scrapes.model.baseline import ScrapedBaseline
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.capacity import CapacitySearch
from taillens_diagnosis.whatif.gains import Gains
from taillens_diagnosis.whatif.sizing import Measured


def with_gains(found: Diagnosis, fit: Callable[[], ScrapedBaseline], options: AnalysisOptions) -> Diagnosis:
    """Without a model its remedies stay as they are, with no values, and a warning says why."""
    if not (found.finding.fault and found.remedies and options.predicts) or options.brief:
        return found
    try:
        baseline = fit()
    except NoDataError as error:
        return replace(found, warnings=(*found.warnings, str(error)))
    percentile = options.percentile if found.tail else AnalysisOptions.percentile
    about = replace(options, metric=found.finding.metric, percentile=percentile)
    gains = Gains(baseline, about, baseline.traffic(about.metric), lambda _: ())
    remedies = predicted([found.finding.cause], baseline, gains, found.conditions, baseline.replicas > 1)
    if not baseline.histograms:  # nothing checked the gains, so they are not shown and do not set the order
        place = {each.action: k for k, each in enumerate(found.remedies)}
        cheapest_first = sorted(remedies, key=lambda each: place.get(each.action, len(place)))
        remedies = tuple(replace(each, gain=None) for each in cheapest_first)
    warnings = [baseline.synthetic] if any(each.gain for each in remedies) else []
    return replace(found, remedies=remedies or found.remedies, warnings=(*found.warnings, *warnings))


def level_of(name: str, found: Diagnosis, baseline: Baseline, slo: Slo | None) -> Measured:
    level = CapacitySearch(baseline, slo).level({}, 1)
    level = replace(level, name=name, measured=True, cause=found.finding.cause, finding=found.finding.text)
    models = frozenset(filter(None, [baseline.cases[0].model]))
    return Measured(level, models, [baseline.synthetic], baseline.replicas, baseline)
