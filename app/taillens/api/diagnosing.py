"""Diagnoses a trace, lists its requests, and imports and lists runs."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from taillens.base.config import data_folder
from taillens.base.times import parse_duration_s
from taillens.query.access import open_store
from taillens.query.loading import PathLike, ReadOptions, Trace, load
from taillens.render.request_files import flat_frame
from taillens_data.errors import InputError
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.core.options import AnalysisOptions, Lengths
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Metric, parse_slo
from taillens_diagnosis.table import export

if TYPE_CHECKING:
    import pandas as pd

# What `load` returned, or the paths to give it.
Source = Trace | PathLike | Sequence[PathLike]


def diagnose(
    source: Source = (),
    *,
    metric: str | None = None,
    percentile: float = 99,
    slo: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
    length_class: str | None = None,
    group_by: str | None = None,
    sample_rate: float | None = None,
    time_zone: str | None = None,
) -> Diagnosis:
    """The result's fields are the keys of `taillens diagnose --json`.

    Without `metric` the finding weighs all three latencies, and `tail` is that of E2E.
    From scrapes alone, the fields that need requests are None or empty.
    `days` begin at midnight in `time_zone`.
    """
    trace = as_trace(source)
    analysis_options = options_for(
        trace,
        metric=metric,
        percentile=percentile,
        slo=slo,
        warmup=warmup,
        long_prompt=long_prompt,
        long_output=long_output,
        length_class=length_class,
        group_by=group_by,
        sample_rate=sample_rate,
        time_zone=time_zone,
    )
    return diagnosis.diagnose(trace.dataset, analysis_options)


def requests(
    source: Source = (),
    *,
    metric: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
    length_class: str | None = None,
) -> "pd.DataFrame":
    """The ledger: a row for each request, with `metric` divided by phase and by cause."""
    trace = as_trace(source)
    options = options_for(
        trace,
        metric=metric,
        warmup=warmup,
        long_prompt=long_prompt,
        long_output=long_output,
        length_class=length_class,
    )
    return flat_frame(pa.concat_tables(request_tables(trace, options)))


def request_tables(trace: Trace, analysis_options: AnalysisOptions) -> Iterator[pa.Table]:
    ledger = trace.dataset.ledger(trace.dataset.select(analysis_options), analysis_options)
    return export.request_tables(ledger, analysis_options.metric)


def timeline(source: Source = (), *, slo: str | None = None, warmup: str | None = None) -> "pd.DataFrame":
    """Percentiles, throughput, goodput and failures for each interval of arrivals."""
    from taillens_diagnosis.drilldown.over_time import request_bucket_ns, requests_over_time

    trace = as_trace(source)
    analysis_options = options_for(trace, slo=slo, warmup=warmup)
    selection = trace.dataset.select(analysis_options)
    return requests_over_time(selection, analysis_options.slo, request_bucket_ns(selection))


def runs(data_dir: PathLike | None = None) -> "pd.DataFrame":
    """The stored runs, the one written last first."""
    from taillens.render import frames

    with open_store(data_folder(data_dir)) as store:
        return frames.runs_frame(store.runs())


def as_trace(source: Source) -> Trace:
    if isinstance(source, Trace):
        return source
    return load(source) if isinstance(source, str | os.PathLike) else load(*source)


def options_for(
    trace: Trace,
    *,
    metric: str | None = None,
    percentile: float = 99,
    slo: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
    length_class: str | None = None,
    group_by: str | None = None,
    sample_rate: float | None = None,
    time_zone: str | None = None,
) -> AnalysisOptions:
    if length_class not in (None, *Lengths):
        raise InputError(f"{length_class!r} is not a length class; choose from {', '.join(Lengths)}.")
    if metric is not None and metric.lower() not in list(Metric):
        raise InputError(f"{metric!r} is not a metric; choose from {', '.join(Metric)}.")
    return AnalysisOptions(
        metric=Metric.E2E if metric is None else Metric(metric.lower()),
        any_metric=metric is None,
        percentile=float(percentile),
        slo=None if slo is None else parse_slo(slo, group_by),
        window=trace.origin.window,
        length_class=None if length_class is None else Lengths(length_class),
        group_by=group_by,
        warmup_s=0 if warmup is None else parse_duration_s(warmup),
        long_prompt_tokens=long_prompt,
        long_output_tokens=long_output,
        sample_rate=sample_rate,
        zone=ReadOptions(time_zone=time_zone).zone(),
        now_ns=trace.now_ns,
    )
