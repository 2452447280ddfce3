"""For each value of an attribute: its latencies, its engine time, and the delay caused and suffered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.tables import TENANT_KEYS
from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Tenant
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count
from taillens_diagnosis.findings.record import CROWDING, LedgerRecord, RecordedTraffic
from taillens_diagnosis.measure.metrics import distribution, meets
from taillens_diagnosis.measure.selection import no_such_attribute

MOST_TENANTS = 50
_LATENCIES = (Metric.E2E, Metric.TTFT, Metric.TPOT)
_SUMS = _REQUESTS, _FAILED, _MET, _JUDGED, _ENGINE, _CAUSED, _SUFFERED = range(7)


@dataclass(frozen=True)
class TenantTally:
    """Of one shard, or of the calls that a gateway did not pass on."""

    attribute: str
    values: tuple[str | None, ...]
    sums: Floats  # a row for each value, and a column for each of `_SUMS`
    # A row for each of `_LATENCIES`, and a column for each selected request, in the values' order.
    latencies_ms: NDArray[np.float32]  # half the size, for there are many


def tenant_tally(record: LedgerRecord, options: AnalysisOptions) -> TenantTally | None:
    """None if no request has the attribute."""
    traffic, chosen = record.traffic, record.columns.chosen
    if not (found := _values(traffic, options)):
        return None
    attribute, values, place = found
    met, judged = meets(traffic, options.slo) if options.slo else (~chosen, ~chosen)
    counts = (chosen & flags for flags in (chosen, ~traffic.completed, met, judged))
    sums = [np.bincount(place, each, len(values)) for each in (*counts, *_engine_times(record))]
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(place[rows].astype(np.min_scalar_type(len(values))), kind="stable")]
    latencies = np.array([traffic.metric_ms(metric, rows) for metric in _LATENCIES], np.float32)
    return TenantTally(attribute, values, np.column_stack(sums), latencies)


def unserved_tally(calls: Traffic, options: AnalysisOptions) -> TenantTally | None:
    """Calls that failed at a gateway miss the SLO."""
    if not (found := _values(calls, options)):
        return None
    attribute, values, place = found
    sums = np.zeros((len(values), len(_SUMS)))
    sums[:, [_REQUESTS, _FAILED, _JUDGED]] = np.bincount(place, minlength=len(values))[:, None]
    sums[:, _JUDGED] *= options.slo is not None
    return TenantTally(attribute, values, sums, np.empty((len(_LATENCIES), 0), np.float32))


def tenants(tallies: Sequence[TenantTally | None]) -> tuple[str | None, tuple[Tenant, ...]]:
    """The attribute, and a row for each of its values."""
    found = [each for each in tallies if each]
    if not found:
        return None, ()
    values = sorted({value for each in found for value in each.values}, key=lambda v: (v is None, v))
    number = {value: k for k, value in enumerate(values)}
    numbers = [np.array([number[value] for value in each.values], np.int32) for each in found]
    sums = np.zeros((len(values), len(_SUMS)))
    for own, each in zip(numbers, found, strict=True):
        sums[own] += each.sums
    totals = sums.sum(axis=0)

    order = np.lexsort((-sums[:, _REQUESTS], -sums[:, _ENGINE]))
    order = order[(sums[order, _REQUESTS] > 0) | (sums[order, _CAUSED] > 0)]
    # A small tenant keeps its own row if it caused or suffered much of the delay.
    weight = (sums / np.maximum(totals, 1e-9))[order][:, [_REQUESTS, _ENGINE, _CAUSED, _SUFFERED]].max(axis=1)
    named = np.argsort(np.argsort(-weight, kind="stable")) < MOST_TENANTS
    groups = [*order[named, None], *[order[~named]] * (not named.all())]
    group_of = np.full(len(values), len(groups), np.uint8)
    for group, members in enumerate(groups):
        group_of[members] = group
    parts = [[np.empty((len(_LATENCIES), 0), np.float32)] for _ in range(len(groups) + 1)]
    for own, each in zip(numbers, found, strict=True):
        in_group, starts = group_of[own], np.r_[0, np.cumsum(each.sums[:, _REQUESTS], dtype=np.int64)]
        # Neighbours in one group are one slice, which matters where each request has a value of its own.
        for first, stop in pairwise([0, *np.flatnonzero(np.diff(in_group)) + 1, len(own)]):
            parts[in_group[first]].append(each.latencies_ms[:, starts[first] : starts[stop]])

    def row(group: int, members: Ints) -> Tenant:
        value = values[members[0]] if len(members) == 1 else None
        own = (np.concatenate(each, dtype=np.float64) for each in zip(*parts[group], strict=True))
        return _tenant(value, len(members), sums[members].sum(axis=0), totals, own)

    return min(each.attribute for each in found), tuple(map(row, range(len(groups)), groups))


def tenant_warnings(tallies: Sequence[TenantTally | None], traffic: Traffic, asked: str | None) -> list[str]:
    """`tallies` are those of all shards."""
    found = [each for each in tallies if each]
    if not found:
        return [no_such_attribute(traffic, asked)] if asked else []
    left_out = len(traffic) - sum(each.latencies_ms.shape[1] for each in found)
    key = found[0].attribute
    text = f"The table by {key} leaves out {count(left_out, 'request')}, on replicas where none has it."
    return [text] * (left_out > 0)


def _values(
    traffic: Traffic, options: AnalysisOptions
) -> tuple[str, tuple[str | None, ...], NDArray[np.int32]] | None:
    keys = [options.group_by] if options.group_by else TENANT_KEYS
    present = [key for key in keys if traffic.attribute(key).null_count < len(traffic)]
    if not present:
        return None
    if len(present) == 1 and isinstance(traffic, RecordedTraffic):
        codes, values = traffic.attribute_codes(present[0])
        return present[0], (None, *values), codes.astype(np.int32) + 1
    column = pc.coalesce(*(traffic.attribute(key).cast(pa.string()) for key in present)).combine_chunks()
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return present[0], tuple(encoded.dictionary.to_pylist()), encoded.indices.to_numpy()


def _engine_times(record: LedgerRecord) -> tuple[Floats, Floats, Floats]:
    """In ms: each request's engine time, the delay that it caused, and that which it suffered."""
    columns, blame, causes = record.columns, record.blame, record.causes_ms[Metric.E2E]
    suffered = np.bincount(blame.victim, blame.delay, len(columns.chosen)).astype(np.float64)
    if not record.unmodelled:
        suffered[record.measured(Metric.E2E)[0]] += sum(causes.get(cause, 0.0) for cause in CROWDING)
    return columns.engine_ms, columns.crowding_ms + record.caused_ms(columns.chosen), suffered


def _tenant(
    value: str | None, values: int, sums: Floats, totals: Floats, latencies: Iterable[Floats]
) -> Tenant:
    def with_share(column: int) -> tuple[float | None, float | None]:
        if not totals[_ENGINE]:
            return None, None
        return float(sums[column]), float(sums[column] / (totals[column] or 1))

    e2e, ttft, tpot = map(distribution, latencies)
    return Tenant(
        value,
        values,
        int(sums[_REQUESTS]),
        int(sums[_FAILED]),
        e2e,
        ttft,
        tpot,
        float(sums[_MET] / sums[_JUDGED]) if sums[_JUDGED] else None,
        *with_share(_ENGINE),
        *with_share(_CAUSED),
        *with_share(_SUFFERED),
    )
