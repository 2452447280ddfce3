"""SQL on the ledger of one window.

| View       | A row is                                                                               |
|------------|----------------------------------------------------------------------------------------|
| `requests` | a selected request, with its `fit`, and its bounds from the SLO, as in `ttft_limit_ms`  |
| `everyone` | a request as one fit saw it: `own` if that fit answers for it, `matches` if selected   |
| `delays`   | a selected request's delay (`ms`) by one `culprit`, which is a `row` of the same `fit` |
| `replays`  | a request as the simulator takes it                                                    |

A disaggregated request's prefill half is only in `everyone`, and stands for it in `delays`.
The rows of `requests` are in order of `fit`, and those of `replays` then in the order of the replay.
"""

import functools
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.database import Cursor, first_line, scratch_database
from taillens_data.errors import TaillensError
from taillens_data.query import parquet, texts
from taillens_data.tables import TENANT_KEYS, Outcome
from taillens_diagnosis.core.arrays import floats, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Scope, Selection
from taillens_diagnosis.table.partition import Fit, Partition, Tables

WHERE_PREFILLED = "coalesce(prefill_fit, fit) AS fit, coalesce(prefill_row, row) AS row"
_REQUESTS_AT_ONCE = 1_200_000  # in the result of one query, to bound its memory
_WITH_GAPS_AT_ONCE = 20_000  # likewise, where each has an entry for every token


class LedgerGoneError(TaillensError):
    """A file of the ledger was deleted or damaged while it was in use. Asking again makes it anew."""


class Ledger:
    def __init__(
        self,
        selection: Selection,
        slo: Slo | None,
        partitions: Sequence[Partition],
        tables: Tables | Sequence[Path],
        names: Mapping[str, str] | None = None,
        keeps: object = None,
    ) -> None:
        """`tables` are in memory, or a folder of Parquet files for each partition.

        `names` rename replicas. It holds on to `keeps`, such as the temporary folder that the files are in.
        """
        self.selection, self.partitions, self.names, self._keeps = selection, partitions, names or {}, keeps
        self.fits = [_renamed(fit, self.names) for each in partitions for fit in each.fits]
        self.attributes = {key for each in partitions for key in each.attributes}
        self.peer_groups = {
            self.names.get(name, name): group
            for each in partitions
            for name, group in each.peer_groups.items()
        }
        self._columns = {name for fit in self.fits for name in fit.causes}
        self._lock, self._in_files = threading.Lock(), not isinstance(tables, Tables)
        self.nbytes = sum(each.nbytes for each in tables) if isinstance(tables, Tables) else 0  # in memory
        self._database = scratch_database() if self._in_files else _one_thread().cursor()
        for name in ("ledger", "context", "replays"):
            if isinstance(tables, Tables):
                self._database.register(name, getattr(tables, name))
            else:
                files = parquet(str(folder / f"{name}.parquet") for folder in tables)
                self.sql(f"SET parquet_metadata_cache = true; CREATE TEMP VIEW {name} AS FROM {files}")
        pairs = ", ".join(f"{texts([old])}: {texts([new])}" for old, new in self.names.items())
        replica = f"coalesce(MAP {{{pairs}}}[replica], replica)" if pairs else "replica"
        matches = self._matches(replica)
        self.sql(f"""
            CREATE TEMP VIEW requests AS
                SELECT * REPLACE ({replica} AS replica), {self._limits(slo)} FROM ledger WHERE {matches};
            CREATE TEMP VIEW everyone AS SELECT *, coalesce({matches}, false) AS matches FROM (
                SELECT *, true AS own FROM ledger UNION ALL SELECT *, false FROM context);
            CREATE TEMP VIEW delays AS
                SELECT * REPLACE ({WHERE_PREFILLED}), unnest(delayed_by, recursive := true)
                FROM requests WHERE e2e_{Cause.MIXED_BATCH} > 0""")

    def sql(self, query: str, **tables: pa.Table) -> list[tuple[Any, ...]]:
        """The query can also read the `tables`, by their names."""
        found = self.table(query, **tables)
        return list(zip(*(column.to_pylist() for column in found.columns), strict=True))

    def table(self, query: str, **tables: pa.Table) -> pa.Table:
        with self._lock:
            try:
                for name, table in tables.items():
                    self._database.register(name, table)
                found = self._database.sql(query)
                return pa.table({}) if found is None else found.to_arrow_table()
            except (duckdb.IOException, duckdb.InvalidInputException) as error:
                if not self._in_files:
                    raise
                raise LedgerGoneError(
                    f"The ledger cannot be read ({first_line(error)}); ask again."
                ) from error

    def by_fit(
        self, query: str, keys: Collection[int], at_once: int = _REQUESTS_AT_ONCE
    ) -> Iterator[tuple[int, pa.Table]]:
        """Runs a query that keeps each fit's rows together, on some fits at a time. `$fits` selects them."""
        fits = [fit for fit in self.fits if fit.key in keys]
        batches = np.cumsum([fit.model.requests for fit in fits]) // at_once
        for _, own in groupby(zip(batches, fits, strict=True), itemgetter(0)):
            found = self.table(query.replace("$fits", among([fit.key for _, fit in own])))
            key = found["fit"].to_numpy()
            for first, stop in pairwise([*np.flatnonzero(np.diff(key, prepend=key[:1] - 1)), len(key)]):
                yield int(key[first]), found[first:stop]

    def gaps(self) -> Gaps:
        """Between the selected requests' tokens. Each fit's are counted, since steps repeat them."""
        query, keys = "SELECT fit, gaps_ms FROM requests WHERE $fits", {fit.key for fit in self.fits}
        counted = (
            np.unique(floats(pc.list_flatten(own["gaps_ms"])), return_counts=True)
            for _, own in self.by_fit(query, keys, _WITH_GAPS_AT_ONCE)
        )
        values_ms, counts = map(np.concatenate, zip(*counted, strict=True))
        rising = np.argsort(values_ms, kind="stable")
        [chunked] = self.sql(f"""
            SELECT coalesce(sum(output_tokens - 1), 0)::DOUBLE, coalesce(sum(len(chunk_gaps_ns)), 0)::DOUBLE
            FROM requests WHERE len(chunk_gaps_ns) > 0 AND output_tokens > 1
                AND outcome = '{Outcome.COMPLETED}'""")
        worst_ms = known(floats(self.table("SELECT worst_gap_ms FROM requests")[0]))
        return Gaps(values_ms[rising], counts[rising], worst_ms, *chunked)

    def with_ids(self, some: Traffic) -> Traffic:
        """Gives a few selected requests the ids and attributes that a slim table lacks."""
        if not some.slim:
            return some
        wanted = {"place": np.arange(len(some)), "e2e": some.e2e, "arrival": some.table["arrival_ns"]}
        found = self.table(
            """SELECT DISTINCT ON (place) request_id, trace_id, attributes FROM wanted LEFT JOIN requests
                ON arrival IS NOT DISTINCT FROM arrival_ns AND e2e = coalesce(e2e_ns, 'NaN'::DOUBLE)
                    AND name = replica
               ORDER BY place, fit, row""",
            wanted=pa.table(wanted | {"name": some.table["replica"].cast(pa.string())}),
        )
        columns = {name: each[name] for each in (some.table, found) for name in each.column_names}
        return replace(some, table=pa.table(columns))

    def causes(self, metric: Metric, wanted: Iterable[Cause] = Cause) -> list[Cause]:
        """Those that took any of this metric's time. The others' columns need not be read."""
        return [cause for cause in wanted if f"{metric}_{cause}" in self._columns]

    def sum_of(self, metric: Metric, causes: Iterable[Cause]) -> str:
        """An SQL expression."""
        return f"({' + '.join(f'{metric}_{cause}' for cause in self.causes(metric, causes)) or '0::DOUBLE'})"

    def attribute(self, key: str) -> str:
        """An SQL expression. The map of attributes takes ten times as long to read as a column."""
        if key not in self.attributes:
            return "NULL::VARCHAR"
        return "tenant" if key == sole_tenant_key(self.attributes) else f"attributes[{texts([key])}]"

    def having(self, where: Sequence[tuple[str, str]]) -> list[str]:
        """`Traffic.has_attributes`, as SQL conditions."""
        values = {key: texts(value for name, value in where if name == key) for key, _ in where}
        return [f"{self.attribute(key)} IN ({own})" for key, own in values.items()]

    def _matches(self, replica: str) -> str:
        """`Scope.selects`, in SQL."""
        selection, scope, window = self.selection, self.selection.scope, self.selection.scope.window
        is_whole = sum(fit.model.requests for fit in self.fits) == len(selection.everything)
        at_any_time = is_whole and window.since_ns is None and window.until_ns is None
        conditions = ["true" if at_any_time else arrived(selection), *self.having(window.where)]
        if selection.clients is not None:
            conditions.append(f"boundary = {texts([scope.boundary])}")
        for column, wanted in (("model", window.model), (replica, window.replica)):
            if wanted is not None:
                conditions.append(f"{column} = {texts([wanted])}")
        if scope.length_class is not None:
            prompt, output = long_lengths(scope)
            classes = {Lengths.LONG_PROMPT: prompt, Lengths.LONG_OUTPUT: output}
            conditions.append(classes.get(scope.length_class, f"NOT ({prompt} OR {output})"))
        return " AND ".join(conditions)

    def _limits(self, slo: Slo | None) -> str:
        """`metrics.limits_ms`, in SQL. No bound is null."""

        def column(metric: Metric) -> str:
            usual = exact(slo.limits_ms.get(metric) if slo else None)
            if not (slo and slo.class_limits_ms):
                return usual
            classes = slo.class_limits_ms.items()
            cases = (f"WHEN {texts([name])} THEN {exact(own.get(metric))}" for name, own in classes)
            return f"CASE {self.attribute(slo.by)} {' '.join(cases)} ELSE {usual} END"

        return ", ".join(f"{column(metric)} AS {metric}_limit_ms" for metric in Metric)


@functools.cache
def _one_thread() -> Cursor:
    """For all ledgers in memory. With more threads, the last digit of a sum would differ from run to run."""
    database = scratch_database()
    database.execute("SET threads = 1").fetchall()
    return database


def among(keys: Collection[int]) -> str:
    """An SQL condition on `fit`. The range lets DuckDB skip the other partitions."""
    return f"(fit BETWEEN {min(keys)} AND {max(keys)} AND fit IN ({', '.join(map(str, keys))}))"


def exact(value: float | None) -> str:
    """As an SQL literal. DuckDB would read a bare one as a decimal, and could change its last digit."""
    return "NULL::DOUBLE" if value is None else f"'{value!r}'::DOUBLE"


def sole_tenant_key(keys: Collection[str]) -> str | None:
    """Of a ledger's attributes, the one that its column `tenant` repeats."""
    found = [key for key in TENANT_KEYS if key in keys]
    return found[0] if len(found) == 1 else None


def long_lengths(scope: Scope) -> tuple[str, str]:
    """SQL for whether a request's prompt is long, and its output."""
    prompt, output = (
        f"coalesce({column} > {tokens}, false)" if tokens else "false"
        for column, tokens in (
            ("prompt_tokens", scope.long_prompt_tokens),
            ("output_tokens", scope.long_output_tokens),
        )
    )
    return prompt, output


def arrived(selection: Selection) -> str:
    """An SQL condition: from the first selected arrival to the last."""
    arrivals = selection.traffic.table["arrival_ns"]
    first, last = pc.min_max(arrivals).as_py().values()
    between = "false" if first is None else f"arrival_ns BETWEEN {first} AND {last}"
    return f"({between} OR arrival_ns IS NULL)" if arrivals.null_count else between


def _renamed(fit: Fit, names: Mapping[str, str]) -> Fit:
    name = names.get(fit.model.replica, fit.model.replica)
    return replace(
        fit, model=replace(fit.model, replica=name), case=fit.case and replace(fit.case, replica=name)
    )
