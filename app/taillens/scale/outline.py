"""The first pass over a stored window: every request, slim, read a slice of time at a time."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens.scale.crew import Crew
from taillens_collectors.joins import join_requests
from taillens_collectors.joins.clients import with_server_ids
from taillens_collectors.joins.findings import Findings
from taillens_collectors.joins.halves import may_hold_halves
from taillens_collectors.joins.owners import sole_replica, with_owner
from taillens_data import slim
from taillens_data.query import EARLIEST, LATEST, Fetched, Query, Table, slimmed
from taillens_data.reads import Reach
from taillens_data.store import StoreAccess
from taillens_data.surveys import Survey
from taillens_data.tables import Boundary, Part
from taillens_data.window import MARGIN_NS, Window

SLICE_ROWS = 250_000

_OFTEN_UNKNOWN = {"transfer_ns": pa.int64(), "cached_tokens": pa.int32(), "preemptions": pa.int32()}
_FOR_CLIENTS = ("request_id", "trace_id", "chunk_gaps_ns")


@dataclass(frozen=True)
class Slice:
    arrivals: Window
    handed_over_ns: int = (
        EARLIEST  # by when its requests of one token, which may be prefill halves, had ended
    )

    def own(self, reach: Reach) -> Query:
        return reach.query(Table.REQUESTS, slim=True).within(self.arrivals)

    def with_partners(self, reach: Reach, replicas: tuple[str, ...] | None = None) -> Query:
        since, until = self.arrivals.since_ns, self.arrivals.until_ns
        start = EARLIEST if since is None else since - MARGIN_NS
        end = LATEST if until is None else max(until, self.handed_over_ns) + MARGIN_NS
        return reach.query(Table.REQUESTS, start, end, untimed=since is None, replicas=replicas)


@dataclass(frozen=True)
class Outline:
    requests: pa.Table
    findings: Findings
    sole_replica: str | None
    joined: tuple[Slice, ...]  # empty if each stored row is a whole request, as it is from a stock engine

    def owned(self, samples: pa.Table) -> pa.Table:
        return with_owner(self.findings.under_engines(samples), self.sole_replica)


@dataclass(frozen=True)
class _Glance:
    requests: pa.Table | None  # None if they need joining
    boundaries: set[str | None]
    handed_over_ns: int


def outline_of(store: StoreAccess, survey: Survey, window: Window, crew: Crew) -> Outline:
    reach, slices = survey.reach, [Slice(each) for each in survey.slices(window, SLICE_ROWS)]
    glances = list(crew.map(lambda each: crew.run(_glance, store.fetch(each.own(reach))), slices))
    slices = [
        replace(each, handed_over_ns=seen.handed_over_ns) for each, seen in zip(slices, glances, strict=True)
    ]
    both_sides = {side for seen in glances for side in seen.boundaries} == set(Boundary)
    parts = [seen.requests for seen in glances]
    del glances
    if not both_sides and all(part is not None for part in parts):
        requests = _stitched(parts)
        if not may_hold_halves(requests):
            return _finished(requests, Findings(), ())
        del requests

    def join(each: Slice) -> tuple[pa.Table, Findings]:
        return crew.run(_joined, store.fetch(each.with_partners(reach)), each.arrivals, both_sides)

    parts, findings = [], Findings()
    for part, found in crew.map(join, slices):
        parts.append(part)
        findings += found
    return _finished(_stitched(parts), findings, tuple(slices))


def _glance(fetched: Fetched) -> _Glance:
    requests = fetched.table()
    single = requests.select(["arrival_ns", "e2e_ns"]).filter(pc.less_equal(requests["output_tokens"], 1))
    last, longest = pc.max(single["arrival_ns"]).as_py(), pc.max(single["e2e_ns"]).as_py()
    requests = _detached(requests)
    kinds = slim.kinds_of(requests["labels"].chunk(0))
    return _Glance(
        requests if set(kinds["part"].to_pylist()) <= {Part.WHOLE} else None,
        set(kinds["boundary"].to_pylist()),
        last + int(longest) if last is not None and longest > 0 else EARLIEST,
    )


def _joined(fetched: Fetched, arrivals: Window, with_ids: bool) -> tuple[pa.Table, Findings]:
    whole, found = join_requests(fetched.table(), arrivals)
    requests = slimmed(whole)
    for name in _FOR_CLIENTS if with_ids else ():
        requests = requests.append_column(name, whole[name])
    return _detached(requests), found


def _detached(table: pa.Table) -> pa.Table:
    """DuckDB frees a result's columns only all together. One that is all null needs no room yet."""
    columns = {
        name: pa.nulls(len(column))
        if name in _OFTEN_UNKNOWN and column.null_count == len(column)
        else _copy(column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pa.table(columns)


def _copy(column: pa.ChunkedArray) -> pa.Array:
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.array([], column.type)


def _stitched(parts: list[pa.Table]) -> pa.Table:
    """Takes the parts out of the list a column at a time, so that the table is never there twice."""
    columns = {}
    for name in parts[0].column_names:
        chunks = [chunk for part in parts for chunk in part[name].chunks]
        parts[:] = [part.drop_columns(name) for part in parts]
        if name not in _OFTEN_UNKNOWN:
            columns[name] = pa.concat_arrays(chunks)
        elif all(chunk.type == pa.null() for chunk in chunks):
            columns[name] = slim.unknown(sum(map(len, chunks)), _OFTEN_UNKNOWN[name])
        else:
            columns[name] = pa.concat_arrays([chunk.cast(_OFTEN_UNKNOWN[name]) for chunk in chunks])
    return pa.table(columns)


def _finished(requests: pa.Table, findings: Findings, joined: tuple[Slice, ...]) -> Outline:
    requests = requests.drop_columns(list(slim.MARKS))
    kinds = findings.under_engines(slim.kinds_of(requests["labels"].chunk(0)))
    requests = slim.with_labels(requests, kinds)
    if "request_id" in requests.column_names:
        requests = with_server_ids(requests)
    return Outline(requests, findings, sole_replica(kinds), joined)
