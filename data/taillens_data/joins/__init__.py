"""Read-time joins: requests and steps that were stored as several rows become one row each."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.clients import with_bench_as_client, with_server_ids
from taillens_data.joins.fragments import with_revisions, with_scheduler_records, with_whole_steps
from taillens_data.joins.gateways import gateway_calls, with_gateways_as_clients, with_inherited
from taillens_data.joins.halves import with_halves_joined
from taillens_data.joins.impossible import without_impossible
from taillens_data.joins.misdated import with_dates_checked, without_misdated
from taillens_data.joins.owners import replicas_of, with_owner
from taillens_data.joins.processes import shared_engines
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import Part, Rows
from taillens_data.window import Window


def assemble(rows: Rows, asked_replica: str | None = None) -> Rows:
    """One row per request and boundary, one per step, and samples under their replica.

    If `asked_replica` is one of an engine's API-server processes, that engine gets its name.
    """
    rows, found = joined(rows, Window(), asked_replica)
    return with_dates_checked(found.noted(rows))


def joined(rows: Rows, counted: Window, asked_replica: str | None = None) -> tuple[Rows, JoinStats]:
    """`assemble` for one of several partitions, whose warnings are of the `counted` arrivals alone."""
    requests, found, halves = join_requests(rows.requests, counted)
    requests, flaws = checked_requests(requests, counted)
    found += flaws
    found += shared_engines(requests, found.unpaired(replicas_of(requests)), asked_replica)
    requests = with_server_ids(found.under_engines(requests))
    samples = with_owner(found.under_engines(rows.samples), replicas_of(requests) | replicas_of(halves))
    steps, calls = with_whole_steps(rows.steps), gateway_calls(rows.requests)
    rows = replace(rows, requests=requests, steps=steps, samples=samples, gateway_calls=calls)
    return replace(rows, prefill_halves=found.under_engines(halves)), found


def checked_requests(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats]:
    """Puts each row on the client's or the server's side, and removes impossible dates and values."""
    requests, misdated = without_misdated(with_bench_as_client(with_gateways_as_clients(requests)), counted)
    requests, impossible = without_impossible(requests, counted)
    return requests, misdated + impossible


def join_requests(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats, pa.Table]:
    """Joins each request's parts, and also returns the prefill halves. Warnings cover `counted` arrivals."""
    if pc.any(pc.equal(requests["part"], Part.SCHEDULER)).as_py():
        requests = with_revisions(requests)
    requests, of_records = with_scheduler_records(with_inherited(requests))
    requests, of_halves, halves = with_halves_joined(requests, counted)
    return requests, of_records + of_halves, halves
