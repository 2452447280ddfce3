"""What a gateway's spans add to the requests below them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import codes, distinct, joined, merged_maps, text_before, with_column
from taillens_data.tables import GATEWAY_CALLS, GATEWAY_MARK, GATEWAY_SPAN_KEYS, Boundary, Outcome, is_gateway

GATEWAY_COLUMNS = ("gateway_ns", "gateway_failure")  # how long the call took, and its status if it failed


def with_inherited(requests: pa.Table) -> pa.Table:
    """The requests without the gateway's rows, and with their attributes. A request's own win."""
    above = is_gateway(requests)
    if not pc.any(above).as_py():
        return requests
    gateway, requests = _fullest(requests.filter(above)), requests.filter(pc.invert(above))
    inherited = gateway["attributes"].take(pc.index_in(_keys(requests), value_set=_keys(gateway)))
    return with_column(
        requests, "attributes", merged_maps([requests["attributes"], inherited], GATEWAY_SPAN_KEYS)
    )


def with_gateways_as_clients(requests: pa.Table) -> pa.Table:
    """A gateway's GenAI span is a client's row if it has an engine's span below it. Its others are too."""
    if requests["engine"].null_count in (0, requests.num_rows):
        return requests
    unnamed = requests.select(["replica", "boundary"]).filter(requests["engine"].is_null())
    sides = unnamed.group_by("replica").aggregate([("boundary", "count_distinct")])
    gateways = sides["replica"].filter(pc.greater(sides["boundary_count_distinct"], 1)).combine_chunks()
    theirs = pc.and_(pc.is_in(requests["replica"], gateways), requests["engine"].is_null())
    return with_column(requests, "boundary", pc.if_else(theirs, Boundary.CLIENT.value, requests["boundary"]))


def gateway_calls(requests: pa.Table) -> pa.Table:
    """A row for each request that came through a gateway, and for each failure there that has no request."""
    rows = requests.filter(is_gateway(requests))
    if not rows.num_rows:
        return GATEWAY_CALLS.empty_table()
    rows = _fullest(rows)
    span_id, start, end = (
        pc.map_lookup(rows["attributes"], pa.scalar(key), "first") for key in GATEWAY_SPAN_KEYS
    )
    has_request = pc.not_equal(span_id, rows["span_id"])
    columns = {
        **{name: rows[name] for name in ("trace_id", "outcome")},
        **{name: pc.if_else(has_request, rows[name], None) for name in ("span_id", "request_id")},
        "start_ns": start.cast(pa.int64()),
        "end_ns": end.cast(pa.int64()),
        "status": rows["finish_reason"],
        "attributes": merged_maps([rows["attributes"]], GATEWAY_SPAN_KEYS),
    }
    return _without_repeated_failures(pa.table(columns, schema=GATEWAY_CALLS).filter(span_id.is_valid()))


def with_gateway_columns(requests: pa.Table, calls: pa.Table) -> pa.Table:
    """They are null for a request that came through no gateway."""
    call = pc.index_in(_keys(requests), value_set=_keys(calls))
    took, failure = GATEWAY_COLUMNS
    requests = requests.append_column(took, pc.subtract(calls["end_ns"], calls["start_ns"]).take(call))
    return requests.append_column(failure, _failures(calls).take(call).dictionary_encode())


def unserved(calls: pa.Table) -> pa.Table:
    """The failed calls that have no engine's span, with an arrival, as requests have."""
    calls = calls.filter(calls["span_id"].is_null())
    return calls.append_column("arrival_ns", calls["start_ns"]).append_column(
        GATEWAY_COLUMNS[1], _failures(calls)
    )


def _failures(calls: pa.Table) -> pa.ChunkedArray:
    status = pc.if_else(pc.starts_with(calls["status"], "2"), None, calls["status"])  # a stream that broke
    return pc.if_else(pc.equal(calls["outcome"], Outcome.COMPLETED), None, status.fill_null("error"))


def _without_repeated_failures(calls: pa.Table) -> pa.Table:
    """A failure is stored at once, and is dropped here if a later span shows the same request."""
    alone = calls["span_id"].is_null().to_numpy()
    if not alone.any():
        return calls
    trace, start, end = codes(calls["trace_id"]), calls["start_ns"].to_numpy(), calls["end_ns"].to_numpy()
    order = np.lexsort((alone, -end, start, trace))
    # Ranks in place of times, so that one running maximum serves all traces.
    reach = (trace * len(order) + np.searchsorted(np.sort(end), end))[order]
    inside = np.zeros(len(order), np.bool_)
    inside[order[1:]] = reach[1:] <= np.maximum.accumulate(reach)[:-1]
    return calls.filter(~(alone & inside))


def _fullest(gateway: pa.Table) -> pa.Table:
    """One row for each request, under that request's span id."""
    gateway = gateway.sort_by([("span_id", "descending")])
    gateway = with_column(gateway, "span_id", text_before(gateway["span_id"], GATEWAY_MARK))
    return distinct(gateway, ["trace_id", "span_id"])


def _keys(rows: pa.Table) -> pa.Array:
    return joined(rows["trace_id"], rows["span_id"]).combine_chunks()
