"""Rows of a table as requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from taillens_collectors.options import COUNT_FIELDS, DURATION_FIELDS, TIME_FIELDS, AmbiguityError
from taillens_collectors.records import CLIENT_REPLICA, Request
from taillens_collectors.sink import Sink
from taillens_collectors.source import UnusableError
from taillens_collectors.spans import MAX_ATTRIBUTES
from taillens_collectors.tabular.cells import Cells, Table, is_missing
from taillens_collectors.tabular.columns import Column, mapping
from taillens_collectors.values import between, number, outcome_of, storable, text
from taillens_data.tables import Boundary, Outcome

_YEAR_2001_NS = 10**18
_NO = ("false", "no", "0", "0.0", "f", "n")
_GOOD = (
    "true",
    "yes",
    "ok",
    "success",
    "successful",
    "succeeded",
    "completed",
    "complete",
    "done",
    "finished",
)
_STOPS = (
    "stop",
    "length",
    "eos",
    "eos_token",
    "stop_sequence",
    "end_turn",
    "max_tokens",
    "tool_calls",
    "tool_use",
)
_FLAGS = ("success", "succeeded", "ok")
_TOTALS = ("total", "totals", "sum", "average", "avg", "mean", "median", "grand total")
_SERVER_FIELDS = {"queue", "prefill", "queued", "admitted"}


class UnmappedError(AmbiguityError, UnusableError):
    """A table with no column known to hold a latency. In a folder, it may be about something else."""


def add_requests(tables: Iterable[Table], usual_mark: str | None, sink: Sink) -> None:
    cells = Cells(sink, usual_mark)
    for table in tables:
        columns = mapping(list(table.columns), sink.name, sink.options)
        _require_latency(table, columns, sink)
        _add_table(table, columns, cells, sink)


def _require_latency(table: Table, columns: Mapping[str, Column], sink: Sink) -> None:
    fields = columns.keys()
    timed = "finish" in fields and fields & {"arrival", "queued"}
    if timed or "e2e" in fields or fields >= {"ttft", "decode"} or fields >= {"queue", "prefill", "decode"}:
        return
    taken = {column.name for column in columns.values()}
    free = [
        name
        for name, cells in table.columns.items()
        if name not in taken and any(str(cell)[:1].isdigit() for cell in cells[:100])
    ]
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


def _add_table(table: Table, columns: Mapping[str, Column], cells: Cells, sink: Sink) -> None:
    cells.learn_marks(
        table, [columns[field].name for field in (*DURATION_FIELDS, *TIME_FIELDS) if field in columns]
    )
    values: dict[str, Sequence[Any]] = {}
    for field, column in columns.items():
        if field in DURATION_FIELDS:
            values[field] = cells.durations(table, column)
        elif field in TIME_FIELDS:
            values[field] = cells.times(table, column)
        elif field in COUNT_FIELDS:
            values[field] = cells.counts(table, column)
        else:
            values[field] = [None if is_missing(cell) else cell for cell in table.columns[column.name]]
    labels = _label_columns(table, columns)
    on_server = bool(_SERVER_FIELDS & columns.keys())
    is_flag = "status" in columns and columns["status"].name.strip().lower() in _FLAGS
    owners = table.columns.get(sink.options.replica_from or "", values.get("replica"))
    sink.has_replica_key |= sink.options.replica_from in table.columns
    first_cells = next(iter(table.columns.values()))
    for index, place in enumerate(table.places):
        row = {field: found[index] for field, found in values.items()}
        request = _timed(row, sink)
        request.outcome, request.finish_reason = _outcome(row.get("status"), row.get("error"), is_flag)
        if str(first_cells[index]).lower().rstrip(":") in _TOTALS:
            sink.skip("row of totals", place)
            continue
        if request.e2e_ns is None and request.ttft_ns is None and request.outcome == Outcome.COMPLETED:
            sink.reject("row without a latency", place)
            continue
        request.boundary = Boundary.SERVER if on_server else Boundary.CLIENT
        request.replica = text(owners[index] if owners else None) or (
            "server" if on_server else CLIENT_REPLICA
        )
        request.failures_visible = "status" in columns or "error" in columns
        request.attributes = [
            (name, label)
            for name in labels
            if not is_missing(cell := table.columns[name][index]) and storable(name, label := str(cell))
        ]
        sink.add_request(request)


def _label_columns(table: Table, columns: Mapping[str, Column]) -> list[str]:
    """Columns such as tenant or route. Measurements and prose say nothing about who sent a request."""
    taken = {column.name for column in columns.values()}

    def is_label(cell: object) -> bool:
        whole = number(cell) is None or str(cell).lstrip("-").isdigit()
        return is_missing(cell) or (whole and str(cell).count(" ") < 4)

    names = [name for name in table.columns if name and name not in taken]
    return [name for name in names if all(map(is_label, table.columns[name]))][:MAX_ATTRIBUTES]


def _timed(row: Mapping[str, Any], sink: Sink) -> Request:
    arrival, queued, admitted, first, finish = (row.get(field) for field in TIME_FIELDS)
    # Stamps are subtracted only within one clock: an engine's are often monotonic.
    later = finish or first
    one_clock = (
        arrival is not None and later is not None and (arrival < _YEAR_2001_NS) == (later < _YEAR_2001_NS)
    )
    start = arrival if one_clock or later is None else queued
    if arrival is not None and later is not None and not one_clock:
        sink.note("arrival and the later times are on different clocks, so latencies count from queueing.")
    if arrival is None:
        arrival = queued
    if arrival is not None and arrival < _YEAR_2001_NS:
        sink.conditions["clock"] = "relative"
    measured = {
        "e2e": between(start, finish),
        "ttft": between(start, first),
        "queue": between(start if queued is None else queued, admitted),
        "prefill": between(admitted, first),
        "decode": between(first, finish),
    }
    e2e, ttft, queue, prefill, decode = (
        measured[field] if row.get(field) is None else row[field] for field in DURATION_FIELDS
    )
    if "e2e" not in row and e2e is None and decode is not None:
        if ttft is None and queue is not None and prefill is not None:
            ttft = queue + prefill
        e2e = None if ttft is None else ttft + decode
    if (ttft or 0) > 0 and (queue is not None or prefill is not None):
        prefill = between(queue, ttft) if prefill is None and (queue or 0) >= 0 else prefill
        decode = between(ttft, e2e) if decode is None else decode
    return Request(
        request_id=text(row.get("request_id")) or "",
        model=text(row.get("model")),
        arrival_ns=arrival,
        e2e_ns=e2e,
        ttft_ns=ttft,
        queue_ns=queue,
        prefill_ns=prefill,
        decode_ns=decode,
        prompt_tokens=row.get("prompt_tokens"),
        cached_tokens=row.get("cached_tokens"),
        output_tokens=row.get("output_tokens"),
        preemptions=row.get("preemptions"),
    )


def _outcome(status: object, error: object, is_flag: bool) -> tuple[Outcome, str | None]:
    """The outcome, and the status if it is a plain word. An error's text may quote the prompt."""
    erred = error is not None and str(error).lower() not in _NO
    word = str(status).lower().removesuffix(".0") if status is not None else None
    if word is None:
        return outcome_of(None, erred), None
    if word.isdigit() and not is_flag:
        good = word == "0" or (len(word) == 3 and word[0] == "2")
    else:
        good = word in (*_GOOD, *_STOPS, "1", "t", "y", "200 ok")
    shown = word if len(word) <= 32 and " " not in word and (word in _STOPS or not good) else None
    return outcome_of(word, erred or not good), shown
