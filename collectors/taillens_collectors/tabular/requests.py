"""Rows of a table as requests."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import COUNT_FIELDS, DURATION_FIELDS, TIME_FIELDS, AmbiguityError
from taillens_collectors.core.records import CLIENT_REPLICA, table_from_columns
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import UnusableError
from taillens_collectors.core.values import MAX_TEXT
from taillens_collectors.tabular.cells import Cells
from taillens_collectors.tabular.columns import Column, mapping
from taillens_collectors.tabular.date_columns import unnamed_arrival, with_dates_joined
from taillens_collectors.tabular.keys import Unkeyed, derived_keys
from taillens_collectors.tabular.labels import attributes_of, label_columns
from taillens_collectors.tabular.latencies import Durations, timings
from taillens_collectors.tabular.outcomes import endings, evident_columns, outcome_columns
from taillens_collectors.tabular.plausibility import require_plausible
from taillens_collectors.tabular.stamps import Stamps
from taillens_collectors.tabular.summary_rows import SummaryRows
from taillens_collectors.tabular.table import Table, in_chunks, mask, matching, only
from taillens_data.tables import Boundary, Outcome, Part, Rows

_READ_AS = (
    dict.fromkeys(DURATION_FIELDS, "a duration")
    | dict.fromkeys(TIME_FIELDS, "a date with a time")
    | dict.fromkeys(COUNT_FIELDS, "a count")
)
_SERVER_FIELDS = {"queue", "prefill", "queued", "admitted"}


class UnmappedError(AmbiguityError, UnusableError):
    """A table with no column known to hold a latency. In a folder, it may be about something else."""


def add_requests(parts: Iterable[Table], usual_mark: str | None, sink: Sink) -> None:
    """`parts` are the table's rows in order, in pieces of any size."""
    cells, adding = Cells(sink, usual_mark), None
    # While one chunk is read, a second thread gives the one before it its keys.
    with closing(SummaryRows(sink)) as summaries, ThreadPoolExecutor(1) as keying:
        for chunk in in_chunks(parts):
            sink.column_names = list(chunk.columns)
            if sink.names_only:
                return
            sink.budget.spend("cells", len(chunk) * len(chunk.columns))
            requests = _read_chunk(with_dates_joined(chunk, sink), cells, summaries, sink)
            if adding:
                adding.result()
            adding = keying.submit(_add, requests, sink)
        if adding:
            adding.result()


def _add(requests: Unkeyed, sink: Sink) -> None:
    if not (rows := len(requests.columns["request_id"])):
        return
    trace_ids, span_ids = derived_keys(requests, sink)
    fields = {
        **requests.columns,
        **{name: pa.repeat(value, rows) for name, value in requests.constants.items()},
        **{name: each.array() for name, each in requests.durations.items()},
        **requests.unhashed,
        "trace_id": trace_ids,
        "span_id": span_ids,
        "request_id": pc.coalesce(requests.columns["request_id"], span_ids),
    }
    sink.add_rows(Rows(table_from_columns(fields)))


def _read_chunk(table: Table, cells: Cells, summaries: SummaryRows, sink: Sink) -> Unkeyed:
    columns = mapping(list(table.columns), sink.name, sink.options)
    columns |= unnamed_arrival(table, columns, sink)
    _require_latency(table, columns, sink)
    values = _parsed(table, columns, cells)
    if (left_out := summaries.find(table, columns, values)).any():
        table, values = (
            table.rows(~left_out),
            {field: each.filter(~left_out) for field, each in values.items()},
        )
    require_plausible(table, columns, values, sink)
    stated = {}
    for field, column in columns.items():
        if field in _READ_AS:
            cells.warn_of_unread(table, column, values[field], _READ_AS[field])
        if field in DURATION_FIELDS:
            stated[field] = Stamps(field, values, table).checked(Durations.of(values[field]), columns, sink)
    return _requests(table, columns, values, stated, sink)


def _require_latency(table: Table, columns: Mapping[str, Column], sink: Sink) -> None:
    fields = columns.keys()
    if len(table) == 1 and fields - {"model"} == {"arrival", "finish"} and not sink.options.columns:
        raise UnusableError(
            f"{sink.name} has one start and one end, as of a whole run; give a row per request."
        )
    timed = "finish" in fields and fields & {"arrival", "queued"}
    sums = ({"e2e"}, {"ttft", "decode"}, {"queue", "prefill", "decode"}, {"ttft", "tpot", "output_tokens"})
    if timed or any(fields >= terms for terms in sums):
        return
    taken = {column.name for column in columns.values()}
    free = [
        name
        for name, cells in table.columns.items()
        if name not in taken and matching(cells[:100], r"^\pN").any()
    ]
    if "ttft" in fields:
        how = f"; if {free[0]!r} or another column holds it, say so with --column e2e=COLUMN" if free else ""
        sink.note(f"it has no end-to-end latency, so use --metric ttft{how}.")
        return
    if free:
        raise UnmappedError(
            f"{sink.name}: if this is a table of requests, which column holds their latency?",
            "columns",
            free,
            "e2e",
        )
    kind = "is a workload, with lengths but" if "prompt_tokens" in fields else "has"
    raise UnusableError(
        f"{sink.name} {kind} no end-to-end latencies; give the results of serving the requests."
    )


def _parsed(table: Table, columns: Mapping[str, Column], cells: Cells) -> dict[str, pa.Array]:
    cells.learn_marks(
        table, [columns[field].name for field in (*DURATION_FIELDS, *TIME_FIELDS) if field in columns]
    )
    values: dict[str, pa.Array] = {}
    for field, column in columns.items():
        if field in TIME_FIELDS:
            values[field] = cells.times(table, column)
        elif field in COUNT_FIELDS:
            values[field] = cells.counts(table, column)
        elif field not in DURATION_FIELDS:
            values[field] = table.given(column.name)
    for field in (field for field in columns if field in DURATION_FIELDS):
        try:
            values[field] = cells.durations(table, columns[field])
        except AmbiguityError:  # it has no unit, which the rows' own times may show
            amounts = cells.durations(table, replace(columns[field], unit="ns"))
            if (unit := Stamps(field, values, table).unit_of(amounts)) is None:
                raise
            values[field] = cells.durations(table, replace(columns[field], unit=unit))
    return values


def _requests(
    table: Table,
    columns: Mapping[str, Column],
    values: Mapping[str, pa.Array],
    stated: Mapping[str, Durations],
    sink: Sink,
) -> Unkeyed:
    outcomes = outcome_columns(table, columns, sink)
    taken = {*outcomes, *(column.name for column in columns.values())}
    ending, unhashed = endings(table, outcomes, sink), {}
    if evident := evident_columns(table, taken, sink):
        unhashed = endings(table, outcomes | evident, sink) | {
            "failures_visible": pa.repeat(True, len(table))
        }
    labels, attributes = label_columns(table, taken, sink)
    unhashed["attributes"] = attributes_of(attributes, len(table))
    on_server = bool(_SERVER_FIELDS & columns.keys())
    owners = table.columns.get(sink.options.replica_from or "", values.get("replica"))
    sink.has_replica_key |= sink.options.replica_from in table.columns
    arrival, durations = timings(values, stated, len(table), sink)
    fields = {
        "request_id": _names(values.get("request_id"), table),
        "replica": _names(owners, table).fill_null("server" if on_server else CLIENT_REPLICA),
        "model": _names(values.get("model"), table),
        **ending,
        "arrival_ns": arrival,
        **{field: values[field] for field in COUNT_FIELDS if field in values},
    }
    boundary = Boundary.SERVER if on_server else Boundary.CLIENT
    constants = {"boundary": boundary.value, "part": Part.WHOLE.value, "failures_visible": bool(outcomes)}
    kept = durations["e2e_ns"].known | durations["ttft_ns"].known
    kept |= mask(pc.not_equal((ending | unhashed)["outcome"], Outcome.COMPLETED.value))
    if not kept.all():
        sink.reject("row without a latency", table.place(kept.argmin()), int((~kept).sum()))
        fields, labels, unhashed = (
            {name: cells.filter(kept) for name, cells in each.items()} for each in (fields, labels, unhashed)
        )
        durations = {name: each.rows(kept) for name, each in durations.items()}
    return Unkeyed(fields, constants, durations, labels, unhashed)


def _names(cells: pa.Array | None, table: Table) -> pa.Array:
    """Names or ids, cut to length."""
    if cells is None:
        return pa.nulls(len(table), pa.string())
    sizes = pc.binary_length(cells)
    if mask(pc.greater(sizes, MAX_TEXT)).any():
        cells = pc.utf8_slice_codeunits(cells, 0, MAX_TEXT)
    return only(cells, mask(pc.greater(sizes, 0)))
