"""The first pass over a stored window: a projection of every request, read one time slice after another."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.executor import Executor
from taillens.query.slices import Joined, Minutes, Slice, kept_or_joined
from taillens.query.stored import StoredWindow
from taillens.query.table_builder import TableBuilder
from taillens_data import projection
from taillens_data.joins import join_requests
from taillens_data.joins.arrays import arriving
from taillens_data.joins.checks import Checks, checked
from taillens_data.joins.clients import with_server_ids
from taillens_data.joins.gateways import (
    GATEWAY_COLUMNS,
    gateway_calls,
    unserved,
    with_gateway_columns,
    with_gateways_as_clients,
)
from taillens_data.joins.halves import may_hold_halves
from taillens_data.joins.owners import replicas_of, with_owner
from taillens_data.joins.processes import may_share_engines, shared_engines
from taillens_data.joins.stats import JoinStats
from taillens_data.query import Fetched, Table, project
from taillens_data.store import StoreAccess, derived
from taillens_data.tables import Boundary, Part, Rows, is_gateway
from taillens_data.window import Window

SLICE_ROWS = 250_000
JOINED_SLICES = 4  # in that many rows: those at a window's edges are joined anew each time

_FOR_CLIENTS = ("request_id", "trace_id", "chunk_gaps_ns")


class _Wanted(NamedTuple):
    """Beyond the projection."""

    ids: bool
    attributes: tuple[str, ...]
    gateway: bool
    joins: bool  # False if only the gateway's times are to be added


@dataclass(frozen=True)
class FirstPass:
    requests: pa.Table
    stats: JoinStats
    checks: Checks
    replicas: frozenset[str]
    joined: tuple[Slice, ...]  # empty if each stored row is a whole request, as it is from a stock engine
    attributes: frozenset[str]  # that it has beyond the projection's
    unserved: pa.Table  # a gateway's calls that no engine reported

    def owned(self, samples: pa.Table) -> pa.Table:
        return with_owner(self.stats.under_engines(samples), self.replicas)


def read_first_pass(
    store: StoreAccess, stored: StoredWindow, executor: Executor, attributes: frozenset[str]
) -> FirstPass:
    """Other `attributes` than the projection's, and a gateway's times, take a second read of whole rows."""
    scan_range, cut = stored.stats.scan_range, stored.stats.slices(stored.window, SLICE_ROWS)

    def scan(arrivals: Window) -> tuple[pa.Table, bool, Minutes]:
        query = scan_range.query(Table.REQUESTS, projected=True).within(arrivals)
        stored_rows = executor.run(Fetched.table, store.fetch(query))
        requests = projection.without_gateway_rows(stored_rows)
        return requests, requests.num_rows < stored_rows.num_rows, Minutes.of(stored_rows)

    builder, minutes, parts, sides = TableBuilder(stored.stats.requests), Minutes(), {Part.WHOLE}, set()
    has_gateway = False
    for requests, dropped, counted in executor.map(scan, cut):
        has_gateway |= dropped
        minutes.update(counted)
        for kinds in map(projection.kinds_of, requests["labels"].chunks):
            parts.update(kinds["part"].to_pylist())
            sides.update(kinds["boundary"].filter(pc.invert(is_gateway(kinds))).to_pylist())
        if len(parts) == 1:
            builder.add(requests)
    both_sides = sides == set(Boundary)
    has_gateway |= Part.GATEWAY in parts
    whole = len(parts) == 1 and not both_sides and not may_hold_halves(requests := builder.table())
    if whole and not has_gateway and not attributes:
        return FirstPass(
            *_finished(requests, JoinStats(), stored.window), (), attributes, Rows().gateway_calls
        )

    slices = minutes.slices(SLICE_ROWS // JOINED_SLICES)
    wanted = _Wanted(both_sides, tuple(sorted(attributes)), has_gateway, bool(attributes) or not whole)

    def join(each: Slice) -> Joined:
        def anew() -> Joined:
            return executor.run(_joined, store.fetch(each.with_partners(scan_range)), each.arrivals, wanted)

        return kept_or_joined(stored, each, minutes, wanted, anew)

    builder, stats, failed = TableBuilder(stored.stats.requests), JoinStats(), []
    for requests, found, calls in executor.map(join, slices):
        builder.add(requests)
        stats += found
        failed.append(calls)
    derived.trim(stored.derived.home)
    finished = _finished(builder.table(), stats, stored.window)
    return FirstPass(*finished, () if whole else tuple(slices), attributes, pa.concat_tables(failed))


def _joined(fetched: Fetched, arrivals: Window, wanted: _Wanted) -> Joined:
    stored = fetched.table()
    whole, found = (
        join_requests(stored, arrivals)
        if wanted.joins
        else (arriving(stored.filter(pc.invert(is_gateway(stored))), arrivals), JoinStats())
    )
    requests, calls = project(whole), gateway_calls(stored)
    if wanted.gateway:
        whole = with_gateway_columns(whole, calls)
    for name in (*_FOR_CLIENTS * wanted.ids, *GATEWAY_COLUMNS * wanted.gateway):
        requests = requests.append_column(name, whole[name])
    for key in wanted.attributes:
        values = pc.map_lookup(whole["attributes"], pa.scalar(key), "first")
        requests = requests.append_column(f"attributes.{key}", values.dictionary_encode())
    return requests, found, arriving(unserved(calls), arrivals).select(calls.column_names)


def _finished(
    requests: pa.Table, stats: JoinStats, window: Window
) -> tuple[pa.Table, JoinStats, Checks, frozenset[str]]:
    requests = requests.drop_columns(list(projection.ID_HASHES))
    kinds = with_gateways_as_clients(projection.kinds_of(requests["labels"].chunk(0)))
    if may_share_engines(replicas := stats.unpaired(replicas_of(kinds))):
        stats += shared_engines(projection.with_labels(requests, kinds), replicas, window.replica)
    kinds = stats.under_engines(kinds)
    requests = projection.with_labels(requests, kinds)
    if "request_id" in requests.column_names:
        requests = with_server_ids(requests)
    requests, checks = checked(requests)
    return requests, stats, checks, replicas_of(kinds)
