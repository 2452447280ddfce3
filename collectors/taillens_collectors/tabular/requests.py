"""Rows of a table as requests."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import COUNT_FIELDS, DURATION_FIELDS, TIME_FIELDS, AmbiguityError
from taillens_collectors.core.records import CLIENT_REPLICA, table_from_columns
from taillens_collectors.core.signals import ENGINES
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import UnusableError
from taillens_collectors.core.values import MAX_TEXT
from taillens_collectors.tabular.cells import Cells
from taillens_collectors.tabular.columns import Column, mapping, recognised
from taillens_collectors.tabular.dates import unnamed_arrival, with_dates_joined
from taillens_collectors.tabular.keys import Keys
from taillens_collectors.tabular.labels import attributes_of, label_columns
from taillens_collectors.tabular.latencies import timings
from taillens_collectors.tabular.outcomes import endings, outcome_columns
from taillens_collectors.tabular.plausibility import (
    checked_latencies,
    evident_unit,
    require_plausible,
)
from taillens_collectors.tabular.summary_rows import SummaryRows
from taillens_collectors.tabular.table import TextTable, in_chunks, known, matching, only
from taillens_data.joins.arrays import Floats, floats, mask
from taillens_data.tables import Boundary, Outcome, Part, Rows

_READ_AS = (
    dict.fromkeys(DURATION_FIELDS, "a duration")
    | dict.fromkeys(TIME_FIELDS, "a date with a time")
    | dict.fromkeys(COUNT_FIELDS, "a count")
)
_Columns = dict[str, pa.Array]
_CONSTANT = ("boundary", "part", "failures_visible", "engine")  # in one table, so they tell no rows apart
_SERVER_FIELDS = {"queue", "prefill", "queued", "admitted"}


class UnmappedError(AmbiguityError, UnusableError):
    """A table with no column known to hold a latency. In a folder, it may be about something else."""


def add_requests(parts: Iterable[TextTable], usual_mark: str | None, sink: Sink) -> None:
    """`parts` are the table's rows in order, in pieces of any size."""
    cells, keys, adding = Cells(sink, usual_mark), Keys(), None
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
            adding = keying.submit(_add, *requests, keys, sink)
        if adding:
            adding.result()


def _add(fields: _Columns, labels: _Columns, keys: Keys, sink: Sink) -> None:
    if not (rows := len(ids := fields["request_id"])):
        return
    hashed = [*(values for name, values in fields.items() if name not in _CONSTANT), *labels.values()]
    trace_ids, span_ids = keys.of(hashed, known(ids) & known(fields["arrival_ns"]))
    fields |= {"trace_id": trace_ids, "span_id": span_ids, "request_id": pc.coalesce(ids, span_ids)}
    sink.add_rows(Rows(table_from_columns(fields | {"attributes": attributes_of(labels, rows)})))


def _read_chunk(
    table: TextTable, cells: Cells, summaries: SummaryRows, sink: Sink
) -> tuple[_Columns, _Columns]:
    """The columns of `REQUESTS` but the keys and attributes; and the labels."""
    columns = mapping(list(table.columns), sink.name, sink.options)
    columns |= unnamed_arrival(table, columns, sink)
    _require_latency(table, columns, sink)
    values = _parsed(table, columns, cells)
    if (left_out := summaries.find(table, columns, values)).any():
        table = table.rows(~left_out)
        values = {field: each.filter(~left_out) for field, each in values.items()}
    require_plausible(table, columns, values, sink)
    stated = {}
    for field, column in columns.items():
        if field in _READ_AS:
            cells.warn_of_unread(table, column, values[field], _READ_AS[field])
        if field in DURATION_FIELDS:
            stated[field] = checked_latencies(field, table, columns, values, sink)
    return _requests(table, columns, values, stated, sink)


def _require_latency(table: TextTable, columns: Mapping[str, Column], sink: Sink) -> None:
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
        question = f"{sink.name}: if this is a table of requests, which column holds their latency?"
        raise UnmappedError(question, "columns", free, "e2e")
    kind = "is a workload, with lengths but" if "prompt_tokens" in fields else "has"
    raise UnusableError(
        f"{sink.name} {kind} no end-to-end latencies; give the results of serving the requests."
    )


def _parsed(table: TextTable, columns: Mapping[str, Column], cells: Cells) -> dict[str, pa.Array]:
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
            if (unit := evident_unit(field, floats(amounts), values)) is None:
                raise
            values[field] = cells.durations(table, replace(columns[field], unit=unit))
    return values


def _requests(
    table: TextTable,
    columns: Mapping[str, Column],
    values: _Columns,
    stated: Mapping[str, Floats],
    sink: Sink,
) -> tuple[_Columns, _Columns]:
    outcomes, rows = outcome_columns(table, columns, sink), len(table)
    ending = endings(table, outcomes, sink)
    taken = {*filter(recognised, outcomes), *(column.name for column in columns.values())}
    labels = label_columns(table, taken, sink)
    on_server = bool(_SERVER_FIELDS & columns.keys())
    owners = table.columns.get(sink.options.replica_from or "", values.get("replica"))
    sink.has_replica_key |= sink.options.replica_from in table.columns
    engine = pc.utf8_lower(_names(table.columns.get("engine"), table))
    fields = {
        "request_id": _names(values.get("request_id"), table),
        "replica": _names(owners, table).fill_null("server" if on_server else CLIENT_REPLICA),
        "model": _names(values.get("model"), table),
        "engine": only(engine, mask(pc.is_in(engine, pa.array(ENGINES)))),
        "boundary": pa.repeat(str(Boundary.SERVER if on_server else Boundary.CLIENT), rows),
        "part": pa.repeat(Part.WHOLE.value, rows),
        "failures_visible": pa.repeat(bool(outcomes), rows),
        **ending,
        **timings(values, stated, rows, sink),
        **{field: values[field] for field in COUNT_FIELDS if field in values},
    }
    failed = mask(pc.not_equal(fields["outcome"], Outcome.COMPLETED.value))
    if not (kept := known(fields["e2e_ns"]) | known(fields["ttft_ns"]) | failed).all():
        sink.reject("row without a latency", table.place(kept.argmin()), int((~kept).sum()))
        fields, labels = (
            {name: cells.filter(kept) for name, cells in each.items()} for each in (fields, labels)
        )
    return fields, labels


def _names(cells: pa.Array | None, table: TextTable) -> pa.Array:
    """Names or ids, cut to length."""
    if cells is None:
        return pa.nulls(len(table), pa.string())
    sizes = pc.binary_length(cells)
    if mask(pc.greater(sizes, MAX_TEXT)).any():
        cells = pc.utf8_slice_codeunits(cells, 0, MAX_TEXT)
    return only(cells, mask(pc.greater(sizes, 0)))
