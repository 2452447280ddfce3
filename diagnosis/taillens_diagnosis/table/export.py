"""The ledger as users get it, with a row for each request."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from taillens_data.tables import REQUESTS, Boundary, Part
from taillens_diagnosis.core.arrays import MS, Floats, floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.phases import phases_ms
from taillens_diagnosis.table.ledger import WHERE_PREFILLED, Ledger, among

_PHASES = {
    Boundary.SERVER: ("queue", "prefill", "transfer", "decode", "outside", "unknown"),
    Boundary.CLIENT: ("before_first_token", "decode", "unknown"),
}
_COPIED = (
    *("request_id", "trace_id", "span_id", "replica", "model", "outcome", "arrival_ns"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "preemptions"),
)
_NAMED = 10  # past so many, the other side's requests share one entry with a null id
_OTHERS = pa.list_(pa.struct([("request_id", pa.string()), ("ms", pa.float64())]))

_WITH_OTHERS = f"""
    WITH pairs AS (
        SELECT victims.*, culprits.request_id AS culprit_id
        FROM (SELECT fit, row AS victim, request_id AS victim_id, unnest(delayed_by, recursive := true)
              FROM (SELECT * REPLACE ({WHERE_PREFILLED}) FROM everyone)
              WHERE $fits AND matches AND part != '{Part.PREFILL}') AS victims
        LEFT JOIN (SELECT fit, row AS culprit, request_id FROM everyone WHERE $fits) AS culprits
        USING (fit, culprit)),
    sides AS (
        SELECT 'delayed_by' AS side, fit, victim AS row, culprit_id AS id, ms FROM pairs
        UNION ALL SELECT 'delayed', fit, culprit, victim_id, ms FROM pairs),
    ranked AS (
        SELECT *,
            least(row_number() OVER (PARTITION BY side, fit, row ORDER BY ms DESC, id), {_NAMED + 1}) AS rank
        FROM sides),
    entries AS (
        SELECT side, fit, row, rank, {{request_id: min(id) FILTER (rank <= {_NAMED}), ms: sum(ms)}} AS entry
        FROM ranked GROUP BY side, fit, row, rank),
    lists AS (
        SELECT fit, row, list(entry ORDER BY rank) FILTER (side = 'delayed_by') AS delayed_by,
            list(entry ORDER BY rank) FILTER (side = 'delayed') AS delayed
        FROM entries GROUP BY fit, row)
    SELECT requests.* EXCLUDE (delayed_by), coalesce(lists.delayed_by, []) AS delayed_by,
        coalesce(delayed, []) AS delayed
    FROM (SELECT * REPLACE ({WHERE_PREFILLED}) FROM requests) AS requests LEFT JOIN lists USING (fit, row)
    WHERE $fits ORDER BY arrival_ns, fit, row"""


def request_tables(ledger: Ledger, metric: Metric = Metric.E2E) -> Iterator[pa.Table]:
    """The selected requests in order of arrival, a partition at a time.

    `phases_ms` and `causes_ms` divide `metric`. `delayed_by` and `delayed` are of the whole request, so
    `delayed_by` adds up to E2E's `mixed_batch`.
    """
    for partition in (each for each in ledger.partitions if each.fits):
        found = ledger.table(_WITH_OTHERS.replace("$fits", among([fit.key for fit in partition.fits])))
        if found.num_rows:
            yield _for_users(ledger, found, metric)


def _for_users(ledger: Ledger, found: pa.Table, metric: Metric) -> pa.Table:
    traffic, scope = Traffic.of(found.select(REQUESTS.names).cast(REQUESTS)), ledger.selection.scope
    measured = ~np.isnan(traffic.metric_ms(metric))

    def record(parts: dict[str, Floats]) -> pa.Array:
        columns = [_numbers(np.where(measured, ms, np.nan)) for ms in parts.values()]
        return pa.StructArray.from_arrays(columns, names=list(parts))

    # Every partition has the same columns, whichever phases it happens to report.
    phases = dict.fromkeys(_PHASES[scope.boundary], np.full(len(traffic), np.nan))
    phases |= phases_ms(traffic, scope.boundary, metric)
    long_prompt, long_output = scope.long(traffic)
    columns = {
        **{name: traffic.table[name] for name in _COPIED},
        "computed_tokens": found["computed_tokens"].cast(pa.int32()),
        "long_prompt": long_prompt,
        "long_output": long_output,
        "e2e_ms": _numbers(traffic.e2e / MS),
        "ttft_ms": _numbers(traffic.ttft / MS),
        "tpot_ms": found["tpot_ms"],
        "worst_gap_ms": found["worst_gap_ms"].cast(pa.float64()),
        "phases_ms": record(phases),
        "causes_ms": record({cause.value: floats(found[f"{metric}_{cause}"]) for cause in Cause}),
        "delayed_by": found["delayed_by"].cast(_OTHERS),
        "delayed": found["delayed"].cast(_OTHERS),
        "attributes": traffic.table["attributes"],
    }
    return pa.table(columns)


def _numbers(values: Floats) -> pa.Array:
    return pa.array(values, from_pandas=True)
