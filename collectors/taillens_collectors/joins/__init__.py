"""Puts together, when rows are read, what was stored in pieces."""

from dataclasses import replace

import pyarrow.compute as pc

from taillens_collectors.joins.clients import with_server_ids
from taillens_collectors.joins.fragments import with_revisions, with_whole_steps
from taillens_collectors.joins.halves import with_halves_joined
from taillens_collectors.joins.owners import with_owners
from taillens_collectors.joins.scheduler import with_scheduler_records
from taillens_data.tables import Part, Rows


def assemble(rows: Rows) -> Rows:
    """One row per request and boundary, one per step, and samples under their replica."""
    if pc.any(pc.equal(rows.requests["part"], Part.SCHEDULER)).as_py():
        rows = with_scheduler_records(replace(rows, requests=with_revisions(rows.requests)))
    rows = with_halves_joined(rows)
    return replace(
        rows,
        requests=with_server_ids(rows.requests),
        steps=with_whole_steps(rows.steps),
        samples=with_owners(rows.samples, rows.requests),
    )
