"""Results as pandas frames, for notebooks, tables and charts."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from typing import Any

import pandas as pd

from taillens.render.phrases import known_metrics
from taillens_data.runs import Run
from taillens_diagnosis.core.results import (
    CulpritGroup,
    Diagnosis,
    MixedBatch,
    Remedy,
    Tenant,
    Watermark,
)


def tables(result: Diagnosis) -> dict[str, pd.DataFrame]:
    """A result's tables, under the names of their JSON keys, with its splits as phases and causes."""
    splits = {name: each for name, each in (("tail_ms", result.tail), ("typical_ms", result.typical)) if each}
    metrics = {key: asdict(figures) for key, figures in known_metrics(result.metrics).items()}
    found = {
        "metrics": pd.DataFrame.from_dict(metrics, orient="index").rename_axis("metric"),
        "phases": _by_part("phase", {name: split.phases_ms for name, split in splits.items()}),
        "causes": _by_part("cause", {name: split.causes_ms for name, split in splits.items()}),
        "watermarks": _records(Watermark, result.watermarks.values()).set_axis(
            pd.Index(list(result.watermarks), name="signal")
        ),
        "mixed_batches": _records(MixedBatch, result.mixed_batches),
        "culprits": _records(CulpritGroup, result.culprits),
        "tenants": _records(Tenant, result.tenants),
        "remedies": _records(Remedy, result.remedies),
    }
    if result.scraped:
        histograms = result.scraped.histograms
        frame = pd.json_normalize([asdict(each) for each in histograms.values()], sep="_")
        found["histograms"] = frame.set_axis(pd.Index(list(histograms), name="metric"))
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


def _by_part(part: str, columns: Mapping[str, Mapping[Any, float | None]]) -> pd.DataFrame:
    named = {name: {str(key): ms for key, ms in parts.items()} for name, parts in columns.items()}
    return pd.DataFrame(named, dtype="float64").rename_axis(part)


def _records(kind: type, records: Iterable[Any]) -> pd.DataFrame:
    return pd.DataFrame([asdict(record) for record in records], columns=[each.name for each in fields(kind)])
