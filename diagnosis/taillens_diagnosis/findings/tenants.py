"""For each value of an attribute: its latencies, its engine time, and the delay caused and suffered."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.privacy.rows import Filter
from taillens_data.query import texts
from taillens_data.tables import TENANT_KEYS
from taillens_diagnosis.core.arrays import Floats, Ints, exactly_summable, floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import ErrorBudget, Tenant
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.culprits import culprits
from taillens_diagnosis.findings.misses import misses
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.ledger.engine_use import EngineUse
from taillens_diagnosis.measure.groups import Figures, figures_of
from taillens_diagnosis.table.ledger import Ledger, among, arrived

MOST_TENANTS = 50
# Time that a request lost because the engine was full of others. `mixed_batch` names its own culprits.
_CROWDING = (Cause.OVERLOAD, Cause.IMBALANCE, Cause.SLOT_LIMIT, Cause.KV_PRESSURE, Cause.PASSED_OVER)
_SUMS = ("requests", "refused", "engine_ms", "caused_ms", "suffered_ms", "caused_misses")


def tenants(
    ledger: Ledger, shards: Sequence[ShardResult], options: AnalysisOptions, budget: ErrorBudget | None = None
) -> tuple[str | None, tuple[Tenant, ...]]:
    """The attribute, and a row for each of its values. The one that used most engine time comes first."""
    traffic, keys = ledger.selection.traffic, [options.group_by] if options.group_by else TENANT_KEYS
    refused = ledger.selection.unserved
    key = next((key for key in keys if key in ledger.attributes or refused.attribute(key).drop_null()), None)
    if key is None:
        return None, ()
    tenant = ledger.attribute(options.group_by) if options.group_by else "tenant"
    found = _sums(ledger, shards, tenant, refused.first_attribute(keys), bool(budget and budget.spent))
    # Requests that a filter left out used the engine too, so they count towards the whole of its time.
    totals = {name: float(floats(found[name]).sum()) for name in _SUMS}
    found = found.filter((pc.field("requests") > 0) | (pc.field("caused_ms") > 0))
    values = found["value"].combine_chunks()
    if values.null_count == len(values):
        return None, ()
    sums = {name: floats(found[name]) for name in _SUMS}
    # A small tenant keeps its own line if it caused or suffered much of the delay. The rest share the last.
    weight = np.max([sums[name] / (totals[name] or 1) for name in _SUMS if name != "refused"], axis=0)
    named = np.argsort(np.argsort(-weight, kind="stable")) < MOST_TENANTS
    line = np.where(named, np.cumsum(named) - 1, MOST_TENANTS).astype(np.uint8)
    codes, names = traffic.attribute_codes(keys)
    line_of = line[pc.index_in(pa.array([*names, None], pa.string()), values).fill_null(0).to_numpy()][codes]
    ends = np.cumsum(np.bincount(line_of, minlength=line.max() + 1))
    figures = figures_of(
        traffic, dict(enumerate(np.split(np.argsort(line_of, kind="stable"), ends[:-1]))), options.slo
    )

    privacy = Filter.of_run(ledger.selection.rows.conditions)

    def row(members: Ints, own: Figures) -> Tenant:
        def with_share(name: str) -> tuple[float | None, float | None]:
            ms = float(sums[name][members].sum())
            return (ms, ms / (totals[name] or 1)) if totals["engine_ms"] else (None, None)

        value = values[members[0]].as_py() if len(members) == 1 else None
        failed = int(sums["refused"][members].sum())
        judged = own.judged + failed if options.slo else 0  # calls that failed at a gateway miss the SLO
        return Tenant(
            value and privacy.label(key, value),
            len(members),
            own.requests + failed,
            own.failed + failed,
            own.latencies[Metric.E2E],
            own.latencies[Metric.TTFT],
            own.latencies[Metric.TPOT],
            own.met / judged if judged else None,
            *with_share("engine_ms"),
            *with_share("caused_ms"),
            *with_share("suffered_ms"),
            (own.judged - own.met) / budget.allowed if budget else None,
            float(sums["caused_misses"][members].sum()) / budget.allowed if budget else None,
        )

    return key, tuple(row(np.flatnonzero(line == place), own) for place, own in figures.items())


def _sums(
    ledger: Ledger, shards: Sequence[ShardResult], tenant: str, refused: pa.ChunkedArray, any_missed: bool
) -> pa.Table:
    """A row for each value. A miss is shared among its culprits as its delay is."""
    missed = f"(FROM {misses(ledger)} WHERE {any_missed})"
    suffered = ledger.sum_of(Metric.E2E, (Cause.MIXED_BATCH, *_CROWDING))
    sums = ", ".join(f"coalesce(sum({name}), 0)::DOUBLE AS {name}" for name in _SUMS)
    return ledger.table(
        f"""SELECT value, {sums} FROM (
                SELECT {tenant} AS value, count_if(matches) AS requests, sum(engine_ms) AS engine_ms,
                    sum({suffered}) FILTER (matches) AS suffered_ms
                FROM everyone WHERE own AND {arrived(ledger.selection)} AND {among([e.key for e in shards])}
                GROUP BY ALL
                UNION ALL BY NAME SELECT {tenant} AS value, ms AS caused_ms FROM {culprits()}
                UNION ALL BY NAME SELECT {tenant} AS value, caused_misses FROM (
                    SELECT fit, delay.culprit AS row, delay.ms / e2e_{Cause.MIXED_BATCH} AS caused_misses
                    FROM {missed}, unnest(delayed_by) AS each(delay) WHERE cause = '{Cause.MIXED_BATCH}'
                ) JOIN everyone USING (fit, row)
                UNION ALL BY NAME FROM crowding
                UNION ALL BY NAME SELECT value, 1 AS requests, 1 AS refused FROM refused)
            GROUP BY value ORDER BY engine_ms DESC, requests DESC, value""",
        crowding=_crowding(ledger, shards, tenant, missed),
        refused=pa.table({"value": refused}),
    )


def _crowding(ledger: Ledger, shards: Sequence[ShardResult], tenant: str, missed: str) -> pa.Table:
    """The delay and the misses that each request caused the selected ones, by filling the engine."""
    query = f"""
        SELECT fit, arrival, admitted, first, finish, prefill_work_ms, value, suffered_ms,
            coalesce(cause IN ({texts(_CROWDING)}), false)::DOUBLE AS missed
        FROM (FROM replays WHERE $fits) JOIN (
            SELECT fit, row, {tenant} AS value, if(own AND matches, {ledger.sum_of(Metric.E2E, _CROWDING)}, 0)
                AS suffered_ms
            FROM everyone WHERE $fits) USING (fit, row)
        LEFT JOIN (SELECT fit, row, cause FROM {missed} WHERE $fits) USING (fit, row)
        ORDER BY fit, row"""
    found = [
        pa.schema(
            {"value": pa.string(), "caused_ms": pa.float64(), "caused_misses": pa.float64()}
        ).empty_table()
    ]
    for _, table in ledger.by_fit(query, {each.key for each in shards if each.total.mean_ms(*_CROWDING)}):
        times: list[Floats] = [floats(each) for each in table.columns[1:6]]
        use = EngineUse(*times)
        ms, caused = (exactly_summable(use.shared_out(floats(table[e]))) for e in ("suffered_ms", "missed"))
        found.append(pa.table([table["value"], ms, caused], schema=found[0].schema).filter(ms > 0))
    return pa.concat_tables(found)
