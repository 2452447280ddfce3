"""Running totals and recent figures of a live source, for each model and replica."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Distribution
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.measure.metrics import distribution, meets

Source = tuple[str, str]  # a model and a replica; an unknown model is ""


@dataclass(frozen=True)
class Total:
    requests: int = 0
    causes_ms: Mapping[Cause, float] = field(default_factory=dict)

    def __add__(self, other: "Total") -> "Total":
        sums = {cause: self.causes_ms.get(cause, 0.0) + other.causes_ms.get(cause, 0.0) for cause in Cause}
        return Total(self.requests + other.requests, sums)


@dataclass(frozen=True)
class Recent:
    latencies: Mapping[Metric, Distribution]
    attainment: float | None


@dataclass(frozen=True)
class Completed:
    """The completed requests of one record, with their E2E divided among the causes."""

    replica: str
    models: Sequence[str]
    model: Ints  # each request's place among `models`
    arrival_ns: Ints
    end_ns: Ints
    causes_ms: Mapping[Cause, Floats]

    @classmethod
    def of(cls, record: LedgerRecord) -> "Completed":
        traffic, rows = record.traffic, record.measured(Metric.E2E)[0]
        codes, models = traffic.codes("model")
        arrival = traffic.table["arrival_ns"].fill_null(0).to_numpy()[rows]
        end = arrival + traffic.e2e[rows].astype(np.int64)
        model = codes[rows].astype(np.int64) + 1
        return cls(record.model.replica, ["", *models], model, arrival, end, record.causes_ms[Metric.E2E])


def not_yet_counted(
    parts: Sequence[Completed], counted_ns: Ints, ended_by_ns: int
) -> tuple[dict[Source, Total], Ints]:
    """The totals of the requests that are new, and the arrivals of all that are then counted, in order.

    A request is known by its arrival, which neither a resent span nor a late part of it changes.
    Of those that share one, as many are new as there are more than before: those that ended last.
    """
    if not parts:
        return {}, counted_ns
    arrival, end = (
        np.concatenate([getattr(each, name) for each in parts]) for name in ("arrival_ns", "end_ns")
    )
    order = np.lexsort((end, arrival))
    rising = arrival[order]
    place_in_tie = np.arange(len(rising)) - np.searchsorted(rising, rising)
    before = np.searchsorted(counted_ns, rising, "right") - np.searchsorted(counted_ns, rising)
    new = np.zeros(len(arrival), dtype=np.bool_)
    new[order] = place_in_tie >= before
    new &= end <= ended_by_ns
    totals: dict[Source, Total] = {}
    for part, own in zip(parts, np.split(new, np.cumsum([len(e.end_ns) for e in parts])), strict=False):
        for code in np.unique(part.model[own]):
            rows, source = own & (part.model == code), (part.models[code], part.replica)
            sums = {cause: float(ms[rows].sum(dtype=np.float64)) for cause, ms in part.causes_ms.items()}
            totals[source] = totals.get(source, Total()) + Total(int(rows.sum()), sums)
    return totals, np.sort(np.concatenate([counted_ns, arrival[new]]))


def by_source(traffic: Traffic) -> Iterator[tuple[Source, Ints]]:
    """The rows of each, the busiest first."""
    (model, models), (replica, replicas) = traffic.codes("model"), traffic.codes("replica")
    pair = (model.astype(np.int64) + 1) * len(replicas) + replica
    order = np.argsort(pair, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(pair[order])) + 1) if len(order) else []
    for rows in sorted(groups, key=len, reverse=True):
        yield (["", *models][int(model[rows[0]]) + 1], replicas[replica[rows[0]]]), rows


def ended_since(traffic: Traffic, time_ns: int) -> Mask:
    return np.asarray(traffic.arrival + np.nan_to_num(traffic.e2e) >= time_ns - traffic.origin_ns)


def recent(traffic: Traffic, groups: Mapping[Source, Ints], slo: Slo | None) -> dict[Source, Recent]:
    values = {metric: traffic.metric_ms(metric) for metric in Metric}
    met, judged = meets(traffic, slo) if slo else np.zeros((2, len(traffic)), dtype=np.bool_)
    return {
        source: Recent(
            {metric: found for metric, ms in values.items() if (found := distribution(ms[rows]))},
            float(met[rows].sum() / judged[rows].sum()) if judged[rows].any() else None,
        )
        for source, rows in groups.items()
    }
