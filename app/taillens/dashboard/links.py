"""How one page points at an incident, a batch or a request on another."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st

from taillens.dashboard import browser, widgets
from taillens.dashboard.context import Context
from taillens.dashboard.url import Changes
from taillens.render.charts.style import CAUSE_COLORS
from taillens.render.table import Table
from taillens.render.tables import fleet as fleet_tables
from taillens.render.tables import requests as tables
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Incident, MixedBatch
from taillens_diagnosis.drilldown.waterfall import Lane


def to_incident(incident: Incident) -> Changes:
    middle_ns = (incident.start_ns + incident.end_ns) // 2
    return {"incident": middle_ns, "cause": incident.cause, "on": next(iter(incident.replicas), None)}


def to_batch(batch: MixedBatch) -> Changes:
    return {"batch": batch.start_ns, "on": batch.replica}


def to_lane(lane: Lane, replica: str) -> Changes:
    return {"request": lane.request_id, "at": lane.arrival_ns, "on": replica}


def to_request(frame: pd.DataFrame, row: int, replica: str | None = None) -> Changes:
    """An id can repeat, and a large store lists requests without theirs, so the arrival names it too."""
    columns = {"request": "request_id", "at": "arrival_ns", "on": "replica"}
    cells = {name: frame[column].iloc[row] for name, column in columns.items() if column in frame}
    return {"on": replica} | {name: cell for name, cell in cells.items() if not pd.isna(cell)}


def request_table(
    context: Context, frame: pd.DataFrame, name: str, replica: str | None = None, rows: int = 8
) -> None:
    widgets.table(
        _replica_if_several(context, tables.requests(frame, context.zone)),
        name,
        on_open=lambda row: context.go("request", to_request(frame, row, replica)),
        rows=rows,
    )


def batch_table(context: Context, batches: Sequence[MixedBatch], rows: int = 8) -> None:
    worst, color = round(max(batch.delay_ms for batch in batches)) or 1, CAUSE_COLORS[Cause.MIXED_BATCH]
    harm = st.column_config.ProgressColumn(
        format="localized", min_value=0, max_value=worst, color=color, width=170
    )
    widgets.table(
        _replica_if_several(context, tables.batches(batches, context.zone, most_ids=1).without("Evidence")),
        "mixed-batches",
        on_open=lambda row: context.go("batches", to_batch(batches[row])),
        rows=rows,
        columns={"Total delay, ms": harm},
    )


def incident_table(context: Context, result: Diagnosis) -> None:
    table = fleet_tables.incidents(result.incidents, context.zone)
    if browser.is_narrow():  # the incident's own page has the rest
        table = table.without(*map(str, table.header[3:]))
    widgets.table(
        table if result.fleet else _replica_if_several(context, table),
        "incidents",
        on_open=lambda row: context.go("overview", to_incident(result.incidents[row])),
    )


def on_replica(context: Context, replica: str) -> str:
    """A lone replica needs no name, and often has only a UUID."""
    return f" on {replica[:200]}" if _has_several_replicas(context) else ""


def _has_several_replicas(context: Context) -> bool:
    return len({each.replica for each in context.traffic(context.run)}) > 1


def _replica_if_several(context: Context, table: Table) -> Table:
    return table if _has_several_replicas(context) else table.without("Replica", "Replicas")
