"""How much load a replica takes, from the levels of a load test or from one run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import pyarrow.compute as pc

from taillens.api.diagnosing import Source, as_trace, options_for
from taillens.api.predicting import Values
from taillens.query.loading import Trace
from taillens_data.errors import InputError, NoDataError
from taillens_data.summaries import what_they_show
from taillens_data.tables import STAGE_KEY, Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.diagnose import analyze, baseline, of_scrapes_alone
from taillens_diagnosis.findings.levels import of_analysis, of_selection, of_summary
from taillens_diagnosis.scrapes.model.uses import level_of
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.whatif.changes import parse_changes, texts
from taillens_diagnosis.whatif.results import Capacity
from taillens_diagnosis.whatif.sizing import Measured, Plan, size


def capacity(
    source: Source | Sequence[Trace] = (),
    *,
    slo: str | None = None,
    traffic: str | float | None = None,
    gpu_hour: float | None = None,
    current: Values | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
) -> Capacity:
    """Each of several paths or traces is a level. The result's fields are the keys of the command's JSON."""
    stated = dict(current or {})
    plan = plan_of(slo, traffic, gpu_hour, stated.pop("replicas", None))
    settings = texts(parse_changes(stated, current=True))
    sources = cast(Sequence[Source], source if isinstance(source, list | tuple) and source else [source])
    measured: list[Measured] = []
    for trace in map(as_trace, sources):
        options = options_for(trace, slo=slo, warmup=warmup, long_prompt=long_prompt, long_output=long_output)
        measured += measured_levels(trace, replace(options, settings=settings))
    return size(measured, options.slo, plan)


def plan_of(
    slo: str | None, traffic: str | float | None, price: str | float | None, replicas: object
) -> Plan:
    if slo is None and (traffic, price) != (None, None):
        raise InputError("--traffic and --gpu-hour size replicas for an SLO; give --slo too.")
    text = str(traffic).strip().lower().removesuffix("/s")
    amount = None if traffic is None else _positive("--traffic", text.removesuffix("x"), "5x or 120")
    return Plan(
        traffic_per_s=None if text.endswith("x") else amount,
        traffic_times=amount if text.endswith("x") else None,
        price=None if price is None else _positive("--gpu-hour", str(price), "2.50"),
        replicas=None if replicas is None else parse_changes({"replicas": replicas})["replicas"],
    )


def _positive(flag: str, text: str, example: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise InputError(f"{flag} needs a number above 0; write it like {example}.")


def measured_levels(trace: Trace, options: AnalysisOptions) -> Iterator[Measured]:
    label, dataset = trace.origin.label, cast(Dataset, trace.dataset)
    if trace.summaries:
        if options.window != Window():
            raise InputError(
                f"{label} has summaries, which no filter applies to; give the levels' own files."
            )
        warnings = [each for each in dataset.rows.warnings if each != what_they_show(trace.summaries)]
        yield from (of_summary(label, each, options.slo, warnings) for each in trace.summaries)
        if not dataset.rows.requests.num_rows:
            return
        dataset = Dataset(replace(dataset.rows, warnings=tuple(warnings)))
    elif alone := of_scrapes_alone(dataset, replace(options, predicts=False)):
        yield level_of(label, alone, baseline(dataset, options), options.slo)
        return
    elif not (dataset.is_large or dataset.rows.requests.num_rows):
        raise NoDataError(
            f"{label} has no requests. Each PATH is a level, so give a run's files as a folder."
        )
    selection = dataset.select(options)
    stages = pc.unique((selection.clients or selection.traffic).attribute(STAGE_KEY)).drop_null().to_pylist()
    for name, level in (
        ((each, _stage(dataset.rows, each)) for each in stages) if stages else [(label, dataset)]
    ):
        selection = level.select(options)
        if not selection.traffic.completed.any():
            yield of_selection(name, selection, options.slo)
        elif (analysis := analyze(level, options)).scraped:
            yield level_of(name, analysis.diagnosis, analysis.scraped(), options.slo)
        else:
            yield of_analysis(name, analysis)


def _stage(rows: Rows, name: str) -> Dataset:
    """The rows of one level. A span has no stage, so it is found by the id of its client's row."""
    stage, ids = Traffic.of(rows.requests).attribute(STAGE_KEY), rows.requests["request_id"]
    own = pc.equal(stage, name)
    requests = rows.requests.filter(pc.coalesce(own, pc.is_in(ids, ids.filter(own))))
    conditions = {key: value for key, value in rows.conditions.items() if key != "duration_s"}  # of them all
    return Dataset(replace(rows, requests=requests, conditions=conditions))
