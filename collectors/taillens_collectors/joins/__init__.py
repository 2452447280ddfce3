"""Puts together, when rows are read, what was stored in pieces."""

from dataclasses import replace

from taillens_collectors.joins.owners import with_owners
from taillens_data.tables import Rows


def assemble(rows: Rows) -> Rows:
    """One row per request and boundary, one per step, and samples under their replica."""
    return replace(rows, samples=with_owners(rows.samples, rows.requests))
