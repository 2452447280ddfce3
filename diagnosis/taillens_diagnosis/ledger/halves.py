"""A disaggregated request has two halves, each fitted on its own replica. Its ledger row adds them up.

The row is the decoder's. What came before the decoder could take the request is its lead:

    arrival .. wait for the decoder's memory .. prefill half .. the usual pull | the decoder's own time
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import joined, with_column
from taillens_diagnosis.core.arrays import MS, Floats, floats, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import FASTEST
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.speed import pace_ms
from taillens_diagnosis.fit.timeline import SLACK_STEPS

_TIMES = ("arrival_ns", "ttft_ns", "queue_ns", "prefill_ns", "transfer_ns")
_FROM_LEDGER = ("fit", "row", "delayed_by", "computed_tokens", "alone_ms", *(f"e2e_{each}" for each in Cause))


def with_prefill_columns(requests: pa.Table, halves: pa.Table, ledger: pa.Table) -> pa.Table:
    """Each request's prefill half, and that half's `ledger` row, as the columns `prefill.NAME`."""

    def key(table: pa.Table) -> pa.Array:
        return joined(table["trace_id"], " ", table["span_id"]).combine_chunks()

    for source, names in ((halves, _TIMES), (ledger, _FROM_LEDGER)):
        place = pc.index_in(key(requests), value_set=key(source))
        for name in names:
            requests = requests.append_column(f"prefill.{name}", source[name].take(place))
    return requests


def is_split(traffic: Traffic) -> bool:
    return "prefill.fit" in traffic.table.column_names and bool(len(known(_of_half(traffic, "ttft_ns"))))


def at_decoder(traffic: Traffic) -> Traffic:
    """The requests as their decoder met them: without their lead, and with their prompt computed."""
    if not is_split(traffic):
        return traffic
    split, lead = ~np.isnan(_of_half(traffic, "ttft_ns")), np.round(sum(lead_ms(traffic).values()) * MS)
    waits = np.nansum([traffic.queue, _transfer(traffic)], axis=0) - usual_pull(traffic)
    waits -= np.nansum([_of_half(traffic, name) for name in ("queue_ns", "transfer_ns")], axis=0)
    table = traffic.table
    changed = {
        "arrival_ns": pc.add(table["arrival_ns"], lead.astype(np.int64)),
        "e2e_ns": traffic.e2e - lead,
        "ttft_ns": traffic.ttft - lead,
        "queue_ns": waits,
        "prefill_ns": traffic.prefill - _of_half(traffic, "prefill_ns"),
        "cached_tokens": traffic.prompt_tokens - 1,
    }
    for name, values in changed.items():
        if isinstance(values, np.ndarray):
            values = pa.array(np.maximum(values, 0).round(), from_pandas=True).cast(table[name].type)
        table = with_column(table, name, pc.if_else(split, values, table[name]))
    return Traffic(table, traffic.origin_ns)


def lead_ms(traffic: Traffic) -> Mapping[Cause, Floats]:
    """Zero for a request that was not split."""
    start = np.nan_to_num(traffic.moments(traffic.table["prefill.arrival_ns"]) - traffic.arrival) / MS
    parts = {cause: np.nan_to_num(_of_half(traffic, f"e2e_{cause}")) for cause in Cause}
    # A half that arrived in another partition has no ledger row here.
    parts[Cause.UNEXPLAINED] += np.nan_to_num(_of_half(traffic, "ttft_ns") / MS - sum(parts.values())).clip(0)
    memory, pull = np.nan_to_num(_of_half(traffic, "transfer_ns")) / MS, usual_pull(traffic) / MS
    # Even the quickest pull is started in one step, and seen to be done in another.
    in_steps = np.minimum(pull, SLACK_STEPS * (pace_ms(traffic) or 0))
    parts[Cause.KV_PRESSURE] += np.minimum(memory, start)
    parts[Cause.FRONTEND] += np.maximum(start - memory, 0)
    parts[Cause.BATCHING] += in_steps
    parts[Cause.KV_TRANSFER] += pull - in_steps
    return parts


def usual_pull(traffic: Traffic) -> Floats:
    """Of each transfer, the part that even the quickest took. More may be a wait for memory or a slot."""
    transfer = _transfer(traffic)
    least = np.quantile(known(transfer), FASTEST) if len(known(transfer)) else 0
    return np.nan_to_num(np.minimum(transfer, least))


def _transfer(traffic: Traffic) -> Floats:
    return floats(traffic.table["transfer_ns"]) + 0 * _of_half(traffic, "ttft_ns")


def _of_half(traffic: Traffic, name: str) -> Floats:
    return floats(traffic.table[f"prefill.{name}"])
