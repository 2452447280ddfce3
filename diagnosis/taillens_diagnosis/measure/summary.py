"""The statistics of a run that need no model of its engine."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.joins.owners import of_traced_engines, replicas_of
from taillens_data.tables import Signal
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import Mask, mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Counts, GatewaySide, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count
from taillens_diagnosis.measure import metrics, phases, samples
from taillens_diagnosis.measure.bursts import chunk_bursts
from taillens_diagnosis.measure.clients import client_side, selected_clients
from taillens_diagnosis.measure.gateway import gateway_side
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.outside import outside
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.warnings import chunk_warnings, warnings_of

# All that a summary reads.
SIGNALS = (*samples.WATERMARKS, Signal.GPU_MEMORY_CAPACITY, Signal.FAILED, Signal.PROBE_DROPPED)


def summarize(selection: Selection, options: AnalysisOptions, gaps: Gaps) -> Summary:
    rows = selection.rows
    traffic, period, boundary = selection.traffic, selection.period, selection.boundary
    values = traffic.metric_ms(options.metric)
    if not len(ranked := Ranked.of(values)):
        raise NoDataError(" ".join([_why_no_latency(traffic, options.metric), *rows.warnings]))
    traced = of_traced_engines(
        rows.samples, {*selection.everything.tally("replica"), *replicas_of(rows.prefill_halves)}
    )
    readings = samples.within(traced, period, options.window.replica)
    clients = selected_clients(selection)
    gateway = gateway_side(rows, selection, options.percentile)
    tail, typical = phases.tail_and_typical(
        traffic, boundary, options.metric, options.percentile, values, ranked
    )
    asked = ranked.distribution()
    del values, ranked  # a large run's memory peaks in what follows
    summary = Summary(
        boundary=boundary,
        period=period,
        requests=counts(traffic, clients, readings, rows.skipped, gateway),
        metrics=metrics.with_gaps(metrics.latencies(traffic, {options.metric: asked}), gaps),
        throughput=metrics.throughput(traffic, period.duration_s),
        goodput=metrics.goodput(traffic, options.slo, period.duration_s),
        tail=tail,
        typical=typical,
        watermarks=samples.watermarks(readings),
        client=None if clients is None else client_side(clients, traffic),
        gateway=gateway,
        outside=outside(selection, options.percentile),
        bursts=chunk_bursts(traffic if clients is None else clients),
        conditions=dict(rows.conditions),
        warnings=rows.warnings,
    )
    warnings = (
        *summary.warnings,
        *_sample_warnings(rows.samples, traced, readings, options.window),
        *warnings_of(summary, traffic, options),
        *chunk_warnings(gaps),
    )
    return replace(summary, warnings=warnings)


def counts(
    traffic: Traffic,
    clients: Traffic | None,
    readings: pa.Table,
    skipped: int,
    gateway: GatewaySide | None = None,
) -> Counts:
    """Each source may miss some failures, so the highest count is taken."""
    seen = [
        _count(~side.completed)
        for side in (traffic, clients)
        if side is not None and (pc.any(side.table["failures_visible"]).as_py() or not side.completed.all())
    ]
    engines, probes = (
        round(sum(samples.increase(each.values).sum() for each in counters)) if counters else None
        for counters in samples.failure_counters(readings)
    )
    if probes is not None and not seen:  # else its spans say the same, and more exactly
        seen.append(probes)
    if engines:  # vLLM does not count a client's abort, so its 0 does not show that none failed
        seen.append(engines)
    if gateway:
        seen.append(gateway.failed)
    return Counts(
        completed=_count(traffic.completed),
        failed=max(seen, default=None),
        failed_in_scrapes=engines,
        skipped=skipped,
        outcomes=traffic.tally("outcome"),
        with_phase={
            phase: _count(
                traffic.completed & ~mask(pc.is_null(traffic.table[f"{phase}_ns"], nan_is_null=True))
            )
            for phase in ("queue", "prefill", "decode")
        },
    )


def _sample_warnings(every: pa.Table, traced: pa.Table, readings: pa.Table, window: Window) -> Iterator[str]:
    if traced.num_rows < every.num_rows:
        yield "The peaks and the failures leave out scraped engines that have no span here."
    # A part of a run may well lie between two samples, or be of a replica without any.
    if traced.num_rows and not (readings.num_rows or window.since_ns or window.until_ns or window.replica):
        yield "No GPU or /metrics sample falls within the requests' time; check the samples' time zone."
    if dropped := samples.total_increase(readings, Signal.PROBE_DROPPED):
        yield f"The probe dropped {count(round(dropped), 'record')}: requests or steps are missing here."


def _count(flags: Mask) -> int:
    return int(np.count_nonzero(flags))


def _why_no_latency(traffic: Traffic, metric: Metric) -> str:
    completed = int(traffic.completed.sum())
    if not completed:
        return f"None of the {count(len(traffic), 'request')} completed, so there is no latency to report."
    others = [f"--metric {other}" for other in Metric if not np.isnan(traffic.metric_ms(other)).all()]
    failed = f" ({len(traffic) - completed:,} more failed)" * (completed < len(traffic))
    advice = f"; try {' or '.join(others)}" if others else ""
    return (
        f"None of the {count(completed, 'completed request')}{failed} has a known {metric.upper()}{advice}."
    )
