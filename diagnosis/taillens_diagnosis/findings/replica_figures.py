"""Each replica's percentiles, in all and by time. They need no model of its engine."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.measure.metrics import meets
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.shards import apart_and_pooled

_CELL_QUANTILE = 0.95


class ReplicaFigures(NamedTuple):
    """Of one replica's selected requests."""

    requests: int
    attainment: float | None
    p99_ms: Mapping[Metric, float | None]
    arrivals: tuple[int, ...]  # in each cell of the heat map
    cells_ms: Mapping[Metric, tuple[float | None, ...]]


def replica_figures(selection: Selection, slo: Slo | None) -> dict[str, ReplicaFigures]:
    """Empty unless there are several. Replicas that share a pool have none."""
    apart, pooled = apart_and_pooled(selection)
    names = [*apart, *(each.replica for each in pooled if each.pooled == (each.replica,))]
    if len(names) < 2:
        return {}
    traffic, buckets = selection.everything, Buckets.of(selection.period)
    judged, rows = meets(traffic, slo) if slo else None, traffic.rows_by_replica
    return {
        name: _figures(traffic, rows[name][selection.chosen[rows[name]]], buckets, judged) for name in names
    }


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
