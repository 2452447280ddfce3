"""A request that was prefilled on one server and decoded on another, as one row."""

from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import (
    Positions,
    arriving,
    codes,
    distinct_pairs,
    holds,
    joined,
    merged_maps,
    positions,
    unique_keys,
    with_column,
    with_entry,
    without,
)
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import PREFILL_REPLICA_KEY, Outcome, Part
from taillens_data.window import Window

_LONGEST_HANDOVER_NS = 600 * 10**9
_UNLABELLED_ENGINES = pa.array(["vllm", "trtllm"])
_SKEWED = (
    "In {} decode seems to start before prefill ends, so the prefill and decode servers' clocks disagree. "
    "The time between the halves is left out of their latency."
)
_LONE = (
    "Left out {} with a prefill half but no decode half. "
    "They may still be running; if not, collect the decode servers' spans too."
)


def with_halves_joined(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats, pa.Table]:
    """Also returns the prefill halves, each under its whole request's trace id and span id."""
    found, halves = JoinStats(), requests[:0]
    for key in ("room", "request_id", "trace_id"):
        prefill, decode = _by_room(requests) if key == "room" else _by_first_token(requests, key)
        if len(prefill):
            merged, skewed, own = _merged(requests.take(prefill), requests.take(decode), key == "room")
            halves = pa.concat_tables([halves, own])
            pairs = distinct_pairs(requests["replica"].take(prefill), merged["replica"])
            found += JoinStats(prefilling=frozenset(one for one, other in pairs if one != other))
            found += JoinStats.about(arriving(merged.filter(skewed), counted), _SKEWED)
            requests = pa.concat_tables([without(requests, np.concatenate([prefill, decode])), merged])
    if pc.all(holds(requests["part"], Part.WHOLE), min_count=0).as_py():
        return requests, found, halves
    lone = positions(
        pc.and_(holds(requests["part"], Part.PREFILL), holds(requests["outcome"], Outcome.COMPLETED))
    )
    own = arriving(requests.take(lone), counted)
    found += JoinStats.about(own, _LONE) + JoinStats(set_aside=own.num_rows)
    requests = without(requests, lone)
    return with_column(requests, "part", pa.repeat(Part.WHOLE.value, requests.num_rows)), found, halves


def _by_room(requests: pa.Table) -> tuple[Positions, Positions]:
    """SGLang names each half's role, and pairs them by a room number."""
    prefill, decode = (positions(holds(requests["part"], part)) for part in (Part.PREFILL, Part.DECODE))
    if not len(prefill) or not len(decode):
        return prefill[:0], decode[:0]
    rooms = [
        unique_keys(pc.map_lookup(requests["attributes"].take(side), pa.scalar("bootstrap_room"), "first"))
        for side in (prefill, decode)
    ]
    mates = pc.index_in(rooms[0], value_set=rooms[1], skip_nulls=True)
    return prefill[positions(mates.is_valid())], decode[mates.drop_null().to_numpy()]


def _by_first_token(requests: pa.Table, key: str) -> tuple[Positions, Positions]:
    """vLLM names no role: a proxy asks one server for a single token, then sends the same prompt on."""
    single = requests[key].filter(pc.less_equal(requests["output_tokens"], 1))
    none = np.empty(0, np.int64)
    if not len(single):
        return none, none
    unlabelled = pc.is_in(requests["engine"], _UNLABELLED_ENGINES)
    timed = pc.and_(requests["arrival_ns"].is_valid(), requests["e2e_ns"].is_valid())
    rows = positions(pc.and_(pc.is_in(requests[key], single.combine_chunks()), pc.and_(unlabelled, timed)))
    columns = [key, "prompt_tokens", "output_tokens", "arrival_ns", "e2e_ns", "replica"]
    table = requests.select(columns).take(rows)
    group = codes(joined(table[key], " ", table["prompt_tokens"].fill_null(-1)))
    arrival, e2e = table["arrival_ns"].to_numpy(), table["e2e_ns"].to_numpy()
    longer = pc.greater(table["output_tokens"], 1).fill_null(True).to_numpy()
    order = np.lexsort((arrival, longer, group))
    order = order[np.bincount(group)[group[order]] == 2]
    one, two = order[0::2], order[1::2]
    replica = codes(table["replica"])
    gap = arrival[two] - arrival[one] - e2e[one]
    # On one replica, spans that overlap are samples of n > 1, and two single tokens are a retry.
    apart = (replica[one] != replica[two]) | ((gap >= 0) & longer[two])
    paired = ~longer[one] & apart & (np.abs(gap) < _LONGEST_HANDOVER_NS)
    return rows[one[paired]], rows[two[paired]]


def _merged(prefill: pa.Table, decode: pa.Table, staged: bool) -> tuple[pa.Table, pa.ChunkedArray, pa.Table]:
    """The decode half's row, extended back to the request's start; a mask of clock skew; the prefill half.

    A proxy calls the two servers in turn, or both at once. Either way the transfer is what the decoder
    waited for after the prefill ended. vLLM counts that in its queue time. SGLang is `staged`: its queue
    comes after the transfer, and its prefill half's `transfer_ns` is a wait for the decoder's memory.
    """

    def plus(*parts: pa.ChunkedArray) -> pa.ChunkedArray:
        return reduce(pc.add, (each.fill_null(0) for each in parts[1:]), parts[0])

    own_ns = pc.coalesce(prefill["ttft_ns"], prefill["e2e_ns"])
    prefilled = pc.add(prefill["arrival_ns"], own_ns)
    after = plus(decode["prefill_ns"].fill_null(0), *([decode["queue_ns"]] if staged else []))
    admitted = pc.subtract(pc.add(decode["arrival_ns"], decode["ttft_ns"]), after)
    skewed = pc.less(admitted, prefilled).fill_null(False)
    start = pc.if_else(pc.and_(skewed, not staged), prefilled, decode["arrival_ns"])
    arrival = pc.min_element_wise(prefill["arrival_ns"], start)
    lead, waited = pc.subtract(start, arrival), pc.if_else(skewed, None, pc.subtract(admitted, prefilled))
    memory = (
        prefill["transfer_ns"].fill_null(0)
        if staged
        else pa.chunked_array([np.zeros(len(prefill), np.int64)])
    )
    columns = {
        "arrival_ns": arrival,
        "e2e_ns": pc.add(lead, decode["e2e_ns"]),
        "ttft_ns": pc.add(lead, decode["ttft_ns"]),
        "queue_ns": plus(prefill["queue_ns"], memory, *([decode["queue_ns"]] if staged else [])),
        "prefill_ns": plus(prefill["prefill_ns"], decode["prefill_ns"]),
        "transfer_ns": waited if staged else pc.min_element_wise(waited, decode["queue_ns"]),
        "cached_tokens": prefill["cached_tokens"],
        "outcome": pc.if_else(
            holds(prefill["outcome"], Outcome.COMPLETED), decode["outcome"], prefill["outcome"]
        ),
        "part": pa.repeat(Part.WHOLE.value, decode.num_rows),
        "attributes": with_entry(decode["attributes"], PREFILL_REPLICA_KEY, prefill["replica"]),
        "discarded": pc.if_else(
            pc.equal(pc.list_value_length(decode["discarded"]), 0), prefill["discarded"], decode["discarded"]
        ),
    }
    half = {name: decode[name] for name in ("trace_id", "span_id", "request_id")} | {
        "arrival_ns": pc.add(prefill["arrival_ns"], memory),
        **dict.fromkeys(("e2e_ns", "ttft_ns"), pc.subtract(own_ns, memory)),
        "transfer_ns": pc.if_else(pc.greater(memory, 0), memory, None),
        "part": pa.repeat(Part.PREFILL.value, decode.num_rows),
        "attributes": merged_maps([prefill["attributes"], decode["attributes"]]),
    }
    for name, values in columns.items():
        decode = with_column(decode, name, values)
    for name, values in half.items():
        prefill = with_column(prefill, name, values)
    return decode, skewed, prefill
