"""Results as pandas frames, for notebooks, tables and charts."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from taillens.report.phrases import known_metrics
from taillens.times import SECOND
from taillens_data.runs import Run
from taillens_data.tables import Rows, Signal
from taillens_diagnosis import samples, timeline
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import (
    CulpritGroup,
    Diagnosis,
    MixedBatch,
    Period,
    Remedy,
    Summary,
    Watermark,
)
from taillens_diagnosis.selection import select

GAUGES = (Signal.GPU_MEMORY_USED, Signal.KV_USAGE)


@dataclass(frozen=True)
class OverTime:
    width_s: float  # of a bucket of requests
    requests: pd.DataFrame
    gauges: Mapping[Signal, pd.DataFrame]
    watermarks: Mapping[str, Watermark]


def tables(result: Summary) -> dict[str, pd.DataFrame]:
    """A result's tables by name: metrics, phases, causes, watermarks, mixed_batches, culprits, remedies."""
    splits = {"tail_ms": result.tail, "typical_ms": result.typical}
    metrics = {key: asdict(figures) for key, figures in known_metrics(result.metrics).items()}
    found = {
        "metrics": pd.DataFrame.from_dict(metrics, orient="index").rename_axis("metric"),
        "phases": _by_part("phase", {name: split.phases_ms for name, split in splits.items()}),
        "causes": _by_part("cause", {name: split.causes_ms for name, split in splits.items()}),
        "watermarks": _records(Watermark, result.watermarks.values()).set_axis(
            pd.Index(list(result.watermarks), name="signal")
        ),
    }
    if isinstance(result, Diagnosis):
        found["mixed_batches"] = _records(MixedBatch, result.mixed_batches)
        found["culprits"] = _records(CulpritGroup, result.culprits)
        found["remedies"] = _records(Remedy, result.remedies)
    return found


def runs_frame(runs: Iterable[Run]) -> pd.DataFrame:
    records = [
        (run.name, str(run.kind), run.requests, run.steps, run.samples, run.first_ns, run.last_ns)
        for run in runs
    ]
    counts, times = ["requests", "steps", "samples"], ["first_arrival", "last_arrival"]
    frame = pd.DataFrame(records, columns=["name", "kind", *counts, *times], dtype=object)
    frame[times] = frame[times].apply(lambda column: pd.to_datetime(column.astype("Int64"), utc=True))
    return frame.astype({"name": "str", "kind": "str"} | dict.fromkeys(counts, "int64"))


def over_time(rows: Rows, question: Question) -> OverTime:
    selection = select(rows, question)
    width_ns = timeline.bucket_ns(selection.period)
    requests = timeline.requests_over_time(selection, question.slo, width_ns)
    return _with_gauges(rows, selection.period, question, requests, width_ns)


def gauges_over_time(rows: Rows, question: Question) -> OverTime:
    """For a source that has samples but no requests to go with them."""
    span = pc.min_max(rows.samples["time_ns"]).as_py()
    start = max(span["min"] or 0, question.window.since_ns or 0)
    end = min(span["max"] or 0, question.window.until_ns or 2**63 - 1)
    period = Period(start, end, (end - start) / SECOND)
    return _with_gauges(rows, period, question, pd.DataFrame(), timeline.bucket_ns(period))


def _with_gauges(
    rows: Rows, period: Period, question: Question, requests: pd.DataFrame, width_ns: int
) -> OverTime:
    readings = samples.within(rows.samples, period, question.window.replica)
    finer_ns = timeline.bucket_ns(period, buckets=240)
    gauges = {signal: timeline.gauge_over_time(readings, signal, finer_ns) for signal in GAUGES}
    return OverTime(width_ns / SECOND, requests, gauges, samples.watermarks(readings))


def _by_part(part: str, columns: Mapping[str, Mapping[Any, float | None]]) -> pd.DataFrame:
    named = {name: {str(key): ms for key, ms in parts.items()} for name, parts in columns.items()}
    return pd.DataFrame(named, dtype="float64").rename_axis(part)


def _records(kind: type, records: Iterable[Any]) -> pd.DataFrame:
    return pd.DataFrame([asdict(record) for record in records], columns=[each.name for each in fields(kind)])
