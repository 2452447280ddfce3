"""The figures of a diagnosis that need no shard. They are worked out while the shards are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taillens_data.tables import Rows
from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import LengthClass, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.length_classes import length_classes
from taillens_diagnosis.measure.metrics import Gaps, meets
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.shards import apart_and_pooled
from taillens_diagnosis.measure.summary import summarize

_CELL_QUANTILE = 0.95


class ReplicaFigures(NamedTuple):
    """Of one replica's selected requests."""

    requests: int
    attainment: float | None
    p99_ms: Mapping[Metric, float | None]
    arrivals: tuple[int, ...]  # in each cell of the heat map
    cells_ms: Mapping[Metric, tuple[float | None, ...]]


@dataclass(frozen=True)
class Measured:
    summary: Summary  # without the gaps between tokens
    classes: tuple[LengthClass, ...]  # without their slowdowns
    replicas: Mapping[str, ReplicaFigures]  # of a fleet, but for those that are pooled


def measure(rows: Rows, selection: Selection, options: AnalysisOptions) -> Measured:
    summary, traffic = summarize(rows, selection, options, Gaps()), selection.everything
    apart, pooled = apart_and_pooled(selection)
    # A short-lived replica that is alone in its pool has a shard under its own name.
    names = [*apart, *(each.replica for each in pooled if each.pooled == (each.replica,))]
    replicas = {}
    if len(names) > 1:
        buckets, slo = Buckets.of(selection.period), meets(traffic, options.slo) if options.slo else None
        for name in names:
            own = traffic.rows_by_replica[name]
            replicas[name] = _figures(traffic, own[selection.chosen[own]], buckets, slo)
    return Measured(summary, length_classes(selection), replicas)


def _figures(
    traffic: Traffic, rows: Ints, buckets: Buckets | None, slo: tuple[Mask, Mask] | None
) -> ReplicaFigures:
    met, judged = (int(np.count_nonzero(each[rows])) for each in slo) if slo else (0, 0)
    values = {metric: traffic.metric_ms(metric, rows) for metric in Metric}
    p99s = {
        metric: ranked.percentile(99) if len(ranked := Ranked.of(ms)) else None
        for metric, ms in values.items()
    }
    figures = ReplicaFigures(len(rows), met / judged if judged else None, p99s, (), {})
    if buckets is None:
        return figures
    column = buckets.holding(traffic, rows)
    return figures._replace(
        arrivals=tuple(buckets.sums(column).astype(int).tolist()),
        cells_ms={metric: _cell_percentiles(ms, column, buckets.columns) for metric, ms in values.items()},
    )


def _cell_percentiles(values: Floats, column: Ints, count: int) -> tuple[float | None, ...]:
    """One sort serves all the cells: each value is lifted above those of the cells before it."""
    if not (usable := ~np.isnan(values) & (column >= 0)).any():
        return (None,) * count
    if not usable.all():
        values, column = values[usable], column[usable]
    lift, sizes = values.max() + 1, np.bincount(column, minlength=count)
    lifted = np.sort(values + lift * column)
    ranks = np.cumsum(sizes) - sizes + _CELL_QUANTILE * (sizes - 1)
    below, above = (lifted.take(each(ranks).astype(np.int64), mode="clip") for each in (np.floor, np.ceil))
    found = below + (above - below) * (ranks % 1) - lift * np.arange(count)
    return tuple(round(ms, 3) if size else None for ms, size in zip(found.tolist(), sizes, strict=True))
