"""Predictions for notebooks, commands and pages."""

from collections.abc import Mapping
from dataclasses import replace

from taillens.api.diagnosing import Source, as_trace, options_for
from taillens.query.loading import Trace
from taillens_data.errors import NoDataError
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.diagnose import analyze, baseline, scrapes_alone
from taillens_diagnosis.whatif import predict as prediction
from taillens_diagnosis.whatif import tune as tuning
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import parse_changes, texts
from taillens_diagnosis.whatif.results import Prediction, Tuning

Values = Mapping[str, object]


def whatif(
    source: Source = (),
    changes: Values | None = None,
    *,
    current: Values | None = None,
    slo: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
) -> Prediction:
    """The result's fields are the keys of `taillens whatif --json`."""
    checked, trace = parse_changes(changes or {}), as_trace(source)
    options = options_for(trace, slo=slo, warmup=warmup, long_prompt=long_prompt, long_output=long_output)
    return prediction.predict(fit_baseline(trace, options, current), checked, options.slo)


def tune(
    source: Source = (),
    *,
    slo: str,
    current: Values | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
) -> Tuning:
    """The result's fields are the keys of `taillens tune --json`."""
    bounds, trace = parse_slo(slo), as_trace(source)
    options = options_for(trace, slo=slo, warmup=warmup, long_prompt=long_prompt, long_output=long_output)
    return tuning.tune(fit_baseline(trace, options, current), bounds)


def fit_baseline(trace: Trace, options: AnalysisOptions, current: Values | None = None) -> Baseline:
    """The slow part, a fit of the engine. Any number of predictions can then be made on it."""
    stated = replace(options, settings=texts(parse_changes(current or {}, current=True)))
    analysis = None if scrapes_alone(trace.dataset, stated) else analyze(trace.dataset, stated)
    found = baseline(trace.dataset, stated, analysis)
    if options.slo and analysis and not (analysis.diagnosis.goodput or found.synthetic):
        raise NoDataError(
            "The SLO bounds a latency that these requests do not show whole, so its attainment cannot be "
            "predicted. Bound only TPOT, or add a client's file."
        )
    return found
