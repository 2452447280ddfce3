"""The figures of a run that need no model of its engine."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.tables import Rows, Signal
from taillens_diagnosis import metrics, phases, samples
from taillens_diagnosis.arrays import mask
from taillens_diagnosis.clients import client_side, selected_clients
from taillens_diagnosis.doubts import doubts
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Counts, Summary
from taillens_diagnosis.selection import Selection
from taillens_diagnosis.slo import Metric
from taillens_diagnosis.traffic import Traffic
from taillens_diagnosis.words import count


def summarize(rows: Rows, selection: Selection, question: Question) -> Summary:
    traffic, period, boundary = selection.traffic, selection.period, selection.boundary
    values = traffic.metric_ms(question.metric)
    if np.isnan(values).all():
        raise NoDataError(" ".join([_why_no_figure(traffic, question.metric), *rows.warnings]))
    readings = samples.within(rows.samples, period, question.window.replica)
    clients = selected_clients(selection)
    tail = phases.tail_of(values, question.percentile)
    summary = Summary(
        boundary=boundary,
        period=period,
        requests=counts(traffic, clients, readings, rows.skipped),
        metrics=metrics.latencies(traffic, rows.steps),
        throughput=metrics.throughput(traffic, period.duration_s),
        goodput=metrics.goodput(traffic, question.slo, period.duration_s),
        tail=phases.split(traffic, boundary, question.metric, question.percentile, tail),
        typical=phases.split(traffic, boundary, question.metric, 50.0, phases.typical_of(values)),
        watermarks=samples.watermarks(readings),
        client=None if clients is None else client_side(clients, traffic),
        conditions=dict(rows.conditions),
        warnings=rows.warnings,
    )
    if rows.samples.num_rows and not readings.num_rows:
        apart = "No GPU or /metrics sample falls within the requests' time; check the samples' time zone."
        summary = replace(summary, warnings=(*summary.warnings, apart))
    if dropped := samples.total_increase(readings, Signal.PROBE_DROPPED):
        lost = f"The probe dropped {count(round(dropped), 'record')}: requests or steps are missing here."
        summary = replace(summary, warnings=(*summary.warnings, lost))
    return replace(summary, warnings=(*summary.warnings, *doubts(summary, traffic, question)))


def counts(traffic: Traffic, clients: Traffic | None, readings: pa.Table, skipped: int) -> Counts:
    """Each witness of failures may miss some, so the one that saw most is believed."""
    seen = [
        int((~side.completed).sum())
        for side in (traffic, clients)
        if side is not None and (mask(side.table["failures_visible"]) | ~side.completed).any()
    ]
    if (scraped := samples.total_increase(readings, Signal.FAILED)) is not None:
        seen.append(round(scraped))
    outcomes = pc.value_counts(traffic.table["outcome"]).to_pylist()
    return Counts(
        completed=int(traffic.completed.sum()),
        failed=max(seen, default=None),
        skipped=skipped,
        outcomes=dict(sorted((entry["values"], entry["counts"]) for entry in outcomes)),
        with_phase={
            phase: int((traffic.completed & mask(pc.is_valid(traffic.table[f"{phase}_ns"]))).sum())
            for phase in ("queue", "prefill", "decode")
        },
    )


def _why_no_figure(traffic: Traffic, metric: Metric) -> str:
    completed = int(traffic.completed.sum())
    if not completed:
        return f"None of the {count(len(traffic), 'request')} completed, so there is no latency to report."
    others = [f"--metric {other}" for other in Metric if not np.isnan(traffic.metric_ms(other)).all()]
    failed = f" ({len(traffic) - completed:,} more failed)" * (completed < len(traffic))
    advice = f"; try {' or '.join(others)}" if others else ""
    return (
        f"None of the {count(completed, 'completed request')}{failed} has a known {metric.upper()}{advice}."
    )
